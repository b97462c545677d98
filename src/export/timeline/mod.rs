//! A file that Perfetto opens, written by a thread of its own while the program runs.

mod events;
mod file;
mod nesting;
mod path;
mod slice;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::base::{Deadline, Error, Loss, Notices, Queue, Setting, lock};
use crate::gauges::Gauges;
use crate::records::{Consumer, FinishedEntry};
use crate::stats::Statistics;
use events::Events;
use file::TimelineFile;
use slice::Slice;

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
    queue: Queue<Slice>,
    origin: Instant,
    /// It is here until the writer starts.
    file: Mutex<Option<TimelineFile>>,
    offered: AtomicU64,
    written: AtomicU64,
}

impl Consumer for Timeline {
    fn take_entry(&self, entry: &FinishedEntry) {
        if let Some(slice) = Slice::of(entry) {
            self.offered.fetch_add(1, Ordering::Relaxed);
            self.queue.push(slice);
        }
    }

    fn wants_details(&self) -> bool {
        true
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
    pub fn open(options: &Options, rank: u32) -> Result<Option<Arc<Self>>, Error> {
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
        let (queue, (offered, written)) =
            (Queue::new(MAX_QUEUED, MAX_QUEUED_FIELD_BYTES, usize::MAX), Default::default());
        Ok(Some(Arc::new(Self {
            queue,
            origin: Instant::now(),
            file: Mutex::new(Some(file)),
            offered,
            written,
        })))
    }

    pub fn start(
        self: &Arc<Self>,
        gauges: Arc<Gauges>,
        statistics: Arc<Statistics>,
        notices: Arc<Notices>,
    ) -> Result<(), Error> {
        let (file, events) = (lock(&self.file).take(), Events::new(self.origin));
        let mut writer =
            file.map(|file| Writer { file, events, has_begun: false, gauges, statistics, notices });
        let own = self.clone();
        self.queue.start("tgpu-timeline", move || {
            let Err(cause) = writer.as_mut()?.write_waiting(&own) else { return Some(WRITE_EVERY) };
            let message = format_args!("the timeline ends here: {cause}");
            writer.take()?.notices.once("timeline", "ended", message);
            own.queue.close();
            own.queue.discard();
            None
        })
    }

    /// Waits until the slices so far are written. Returns whether that was in time.
    pub fn write_now(&self, deadline: Deadline) -> bool {
        self.queue.flush(deadline)
    }

    /// Asks for what is left to be written.
    pub fn close(&self) {
        self.queue.close();
        self.queue.wake();
    }

    /// Returns how many slices are not in the file.
    pub fn join(&self, deadline: Deadline) -> u64 {
        self.queue.stop(deadline);
        self.offered.load(Ordering::Relaxed) - self.written.load(Ordering::Relaxed)
    }
}

/// What the timeline's thread owns.
struct Writer {
    file: TimelineFile,
    events: Events,
    has_begun: bool,
    gauges: Arc<Gauges>,
    statistics: Arc<Statistics>,
    notices: Arc<Notices>,
}

impl Writer {
    fn write_waiting(&mut self, timeline: &Timeline) -> io::Result<()> {
        let Self { file, events, has_begun, gauges, statistics, notices } = self;
        if !std::mem::replace(has_begun, true) {
            if let Err(error) = file.keep_previous() {
                notices.once(
                    "timeline",
                    "previous",
                    format!("the last run's timeline is lost: {error}"),
                );
            }
            file.begin()?;
        }
        if timeline.queue.lost().of(Loss::QueueFull) > 0 {
            notices.once("timeline", "slow", "the timeline has gaps: its disk is not keeping up");
        }
        let (mut added, mut has_room) = (0, true);
        timeline.queue.take_all(|slice| {
            has_room = has_room && file.add(&events.of_slice(&slice));
            added += u64::from(has_room);
        });
        for (card, period, fraction) in statistics.active.take_periods() {
            file.add(&events.of_active_period(card, period, fraction));
        }
        events.of_gauges(gauges.resources("", None).values, |event| _ = file.add(event));
        file.write()?;
        timeline.written.fetch_add(added, Ordering::Relaxed);
        file.check_room()
    }
}
