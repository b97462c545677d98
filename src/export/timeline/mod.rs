//! A file that Perfetto opens, written by a thread of its own while the program runs.

mod events;
mod file;
mod nesting;
mod path;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::base::{Alarm, Deadline, Error, Notices, Setting, Worker, lock};
use crate::gauges::Gauges;
use crate::timing::{Slice, SliceSink};
use events::Events;
use file::TimelineFile;

const MIB: u64 = 1 << 20;
/// Over a million slices, which a browser tab still loads.
const DEFAULT_LIMIT: u64 = 256 * MIB;
const SMALLEST_LIMIT: u64 = 1024;
/// As much as a killed process loses.
const WRITE_EVERY: Duration = Duration::from_millis(200);
/// Both slices of every entry that may be pending, twice over.
const MAX_QUEUED: usize = 262_144;
/// A full queue of slices with five short fields each stays below this.
const MAX_QUEUED_FIELD_BYTES: usize = 64 << 20;

#[derive(Debug, Default)]
pub struct Options {
    pub path: Option<PathBuf>,
    pub limit: Option<u64>,
}

pub struct Timeline {
    queue: Arc<Queue>,
    origin: Instant,
    /// Until the writer starts.
    file: Mutex<Option<TimelineFile>>,
    writer: Mutex<Option<Worker>>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    wake: Alarm,
    round_ended: Condvar,
    written: AtomicU64,
}

#[derive(Default)]
struct State {
    slices: Vec<Slice>,
    field_bytes: usize,
    offered: u64,
    has_overflowed: bool,
    flushes_asked: u64,
    flushes_done: u64,
    is_closed: bool,
}

impl SliceSink for Queue {
    fn add(&self, slice: Slice) {
        let mut state = lock(&self.state);
        state.offered += 1;
        if state.slices.len() == MAX_QUEUED || state.field_bytes > MAX_QUEUED_FIELD_BYTES {
            state.has_overflowed = true;
        } else if !state.is_closed {
            state.field_bytes += slice.label.fields.bytes();
            state.slices.push(slice);
        }
    }
}

impl Options {
    fn limit(&self) -> Result<u64, Error> {
        match (self.limit, Setting::read("TRACING_GPU_TIMELINE_LIMIT")?) {
            (Some(bytes), _) if bytes < SMALLEST_LIMIT => {
                let remedy = format!("write a number of bytes, at least {SMALLEST_LIMIT}");
                Err(Error::setting("Builder::timeline_limit", bytes.to_string(), remedy))
            }
            (Some(bytes), _) => Ok(bytes),
            (None, Some(setting)) => {
                let too_small = || setting.reject("write a size of at least 1KiB, such as 256MiB");
                Some(setting.size()?).filter(|&bytes| bytes >= SMALLEST_LIMIT).ok_or_else(too_small)
            }
            (None, None) => Ok(DEFAULT_LIMIT),
        }
    }
}

impl Timeline {
    /// `None` if none is asked for.
    pub fn open(options: &Options, rank: u32) -> Result<Option<Self>, Error> {
        let (name, given) = match (&options.path, Setting::read("TRACING_GPU_TIMELINE")?) {
            (Some(given), _) => ("Builder::timeline", Some(given.clone())),
            (None, Some(setting)) => ("TRACING_GPU_TIMELINE", path::from_setting(&setting)),
            (None, None) => return Ok(None),
        };
        let Some(given) = given else { return Ok(None) };
        let limit = options.limit()?;
        let file = path::for_this_process(&given, rank)
            .and_then(|path| TimelineFile::open(&path, limit))
            .map_err(|cause| Error::setting(name, given.to_string_lossy(), cause.to_string()))?;
        let (queue, writer) = Default::default();
        Ok(Some(Self { queue, origin: Instant::now(), file: Mutex::new(Some(file)), writer }))
    }

    pub fn sink(&self) -> Arc<dyn SliceSink> {
        self.queue.clone()
    }

    pub fn start(&self, gauges: Arc<Gauges>, notices: Arc<Notices>) -> Result<(), Error> {
        let Some(file) = lock(&self.file).take() else { return Ok(()) };
        let (queue, events) = (self.queue.clone(), Events::new(self.origin));
        let write = move || queue.write_until_closed(file, events, &gauges, &notices);
        *lock(&self.writer) = Some(Worker::spawn("tgpu-timeline", write).map_err(Error::Thread)?);
        Ok(())
    }

    pub fn flush(&self, deadline: Deadline) -> bool {
        let mut state = lock(&self.queue.state);
        state.flushes_asked += 1;
        let asked = state.flushes_asked;
        self.queue.wake.ring();
        deadline.wait(&self.queue.round_ended, state, |state| state.flushes_done >= asked).1
    }

    /// Asks for what is left to be written.
    pub fn close(&self) {
        lock(&self.queue.state).is_closed = true;
        self.queue.wake.ring();
    }

    /// Returns how many slices are not in the file.
    pub fn join(&self, deadline: Deadline) -> u64 {
        let writer = lock(&self.writer).take();
        writer.and_then(|writer| writer.join(deadline));
        lock(&self.queue.state).offered - self.queue.written.load(Ordering::Relaxed)
    }
}

impl Queue {
    fn write_until_closed(
        &self,
        mut file: TimelineFile,
        mut events: Events,
        gauges: &Gauges,
        notices: &Notices,
    ) {
        if let Err(error) = file.keep_previous() {
            notices.once(
                "timeline",
                "previous",
                format!("the last run's timeline is lost: {error}"),
            );
        }
        let mut outcome = file.begin();
        while outcome.is_ok() {
            let mut state = lock(&self.state);
            let State { flushes_asked, is_closed, has_overflowed, .. } = *state;
            let slices = std::mem::take(&mut state.slices);
            state.field_bytes = 0;
            drop(state);
            if has_overflowed {
                notices.once(
                    "timeline",
                    "slow",
                    "the timeline has gaps: its disk is not keeping up",
                );
            }
            let added = slices.iter().take_while(|slice| file.add(events.of_slice(slice))).count();
            events.of_gauges(gauges.resources("", None).values, |event| _ = file.add(event));
            let written = file.write();
            self.written
                .fetch_add(if written.is_ok() { added as u64 } else { 0 }, Ordering::Relaxed);
            outcome = written.and_then(|()| file.check_room());
            if is_closed || outcome.is_err() {
                break;
            }
            lock(&self.state).flushes_done = flushes_asked;
            self.round_ended.notify_all();
            self.wake.sleep(WRITE_EVERY);
        }
        if let Err(cause) = outcome {
            notices.once("timeline", "ended", format_args!("the timeline ends here: {cause}"));
        }
        let mut state = lock(&self.state);
        (state.is_closed, state.flushes_done, state.slices) = (true, u64::MAX, Vec::new());
        self.round_ended.notify_all();
    }
}
