//! A JSON array that is complete after every write, so that it outlives a killed process.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::path::tagged;

/// The first event, which also marks the file as ours.
const HEAD: &str = r#"[{"ph":"M","name":"process_name","pid":1,"args":{"name":"Host"}}"#;
const TAIL: &str = "\n]\n";

pub struct TimelineFile {
    file: File,
    path: PathBuf,
    limit: u64,
    /// Where the tail starts, which the next write goes over.
    length: u64,
    unwritten: String,
    is_full: bool,
}

impl TimelineFile {
    /// An earlier timeline stays until [`Self::begin`], in case the start fails for another reason.
    pub fn open(path: &Path, limit: u64) -> io::Result<Self> {
        let (file, path) = match claim(path) {
            // A child process inherits the variable, and so do ranks whose launcher we do not know.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                let own = tagged(path, &format!("pid{}", std::process::id()));
                (claim(&own)?, own)
            }
            claimed => (claimed?, path.into()),
        };
        Ok(Self { file, path, limit, length: 0, unwritten: HEAD.into(), is_full: false })
    }

    /// Keeps the earlier timeline, which may be that of the crash before this restart. It is copied
    /// and not renamed, so that our lock stays on the path.
    pub fn keep_previous(&mut self) -> io::Result<()> {
        if self.file.metadata()?.len() <= (HEAD.len() + TAIL.len()) as u64 {
            return Ok(());
        }
        let previous = tagged(&self.path, "previous");
        self.copy_to(&previous).map_err(|cause| io::Error::other(format!("{previous:?}: {cause}")))
    }

    pub fn begin(&mut self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.write()
    }

    fn copy_to(&mut self, path: &Path) -> io::Result<()> {
        let mut copy = claim(path)?;
        copy.set_len(0)?;
        copy.set_permissions(self.file.metadata()?.permissions()).ok();
        io::copy(&mut self.file, &mut copy).map(drop)
    }

    /// Takes events that each start with a comma. Returns false from the first that do not fit.
    pub fn add(&mut self, events: &str) -> bool {
        let more = self.unwritten.len() + events.len() + TAIL.len();
        self.is_full |= self.length + more as u64 > self.limit;
        if !self.is_full {
            self.unwritten += events;
        }
        !self.is_full
    }

    pub fn check_room(&self) -> io::Result<()> {
        if !self.is_full {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "it has reached its limit of {} bytes; raise TRACING_GPU_TIMELINE_LIMIT or \
             Builder::timeline_limit",
            self.limit
        )))
    }

    pub fn write(&mut self) -> io::Result<()> {
        let events = std::mem::take(&mut self.unwritten);
        if events.is_empty() {
            return Ok(());
        }
        let added = events.len() as u64;
        // On a full disk, the part that was written would end in the middle of an event.
        self.write_over_tail(events).inspect_err(|_| {
            _ = self.file.set_len(self.length).and_then(|()| self.write_over_tail(String::new()));
        })?;
        self.length += added;
        Ok(())
    }

    fn write_over_tail(&mut self, events: String) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(self.length))?;
        self.file.write_all((events + TAIL).as_bytes())
    }
}

/// Opens and locks a file that is new, empty or a timeline.
fn claim(path: &Path) -> io::Result<File> {
    // Opening a pipe could block for ever.
    if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file; name one, as in timeline.json"));
    }
    let open = |()| File::options().read(true).write(true).create(true).truncate(false).open(path);
    let mut file =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(open).map_err(|cause| {
            io::Error::other(format!("{cause}; name a file in a folder that can be written to"))
        })?;
    // Some network file systems have no locks, which is no reason to fail.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        let remedy = "it is being written already; put {pid} or {rank} in its name";
        return Err(io::Error::new(ErrorKind::ResourceBusy, remedy));
    }
    let mut start = Vec::new();
    (&file).take(HEAD.len() as u64).read_to_end(&mut start)?;
    if !HEAD.as_bytes().starts_with(&start) {
        return Err(io::Error::other("it exists and is not a timeline; name another file"));
    }
    file.rewind()?;
    Ok(file)
}
