//! A stream that another clock times, and the thread that reads that clock.
//!
//! The thread does for its one stream what a poller does for a CUDA context. Its reads may block for
//! as long as they like, since nothing else waits on it.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::Instant;

use foldhash::HashMap;

use super::cpu::CallingThread;
use super::device_clock::{ClockError, DeviceClock};
use super::read_pacing::ReadPacing;
use super::window_places::{HostTimes, WindowPlaces};
use super::windows::{AnyWindows, Windows};
use crate::command::{Answer, Command, LaneKey, Mark, ProgressQuery, StreamProgress, WindowId};
use crate::cuda::driver::{drop_device_resources, relax_capture_mode};
use crate::fault::Fault;
use crate::measurement::Measurement;
use crate::poller::thread::BLOCKED_AFTER;
use crate::process::{Origin, UniqueId, Worker, lock, register_exit_handler, unless_exiting};
use crate::untimed::Untimed;

pub struct ClockStream {
    // This is dropped first, so that the thread is the last holder and drops the clock.
    shared: Arc<Shared>,
    /// It leads to the thread, unless that could not be started.
    jobs: OnceLock<Option<Sender<ClockTask>>>,
    origin: Origin,
    read_spins: bool,
    pub is_per_thread: bool,
}

struct Shared {
    windows: Box<dyn AnyWindows>,
    is_cpu: bool,
    busy_since: Mutex<Option<Instant>>,
    /// The first error message that the clock gave for each reason.
    explanations: Mutex<HashMap<&'static str, String>>,
}

enum ClockTask {
    Command(Command),
    Discard(WindowId),
}

impl ClockStream {
    pub fn new(clock: impl DeviceClock) -> Self {
        Self::of(clock, false)
    }

    pub fn cpu() -> Self {
        Self::of(CallingThread, true)
    }

    fn of<C: DeviceClock>(clock: C, is_cpu: bool) -> Self {
        let (read_spins, (busy_since, explanations)) = (clock.read_spins(), Default::default());
        let windows = Box::new(Windows::new(clock));
        Self {
            shared: Arc::new(Shared { windows, is_cpu, busy_since, explanations }),
            jobs: OnceLock::new(),
            origin: Origin::here(),
            read_spins,
            is_per_thread: C::IS_PER_THREAD,
        }
    }

    /// Starts the thread, unless an earlier call has.
    pub fn start_thread(&self) -> Result<(), Fault> {
        if self.origin.is_inherited() {
            return Err(Fault::Forked);
        }
        let start = || {
            let ((jobs, queue), shared) = (mpsc::channel(), self.shared.clone());
            let (places, pacing) = (WindowPlaces::new(), self.read_spins.then(ReadPacing::new));
            let serve = move || {
                shared.serve(queue, places, pacing);
                drop_device_resources(shared);
            };
            register_exit_handler();
            Worker::spawn("tgpu-clock", serve).is_ok().then_some(jobs)
        };
        match self.jobs.get_or_init(start) {
            Some(_) => Ok(()),
            None => Err(self
                .shared
                .fault(Untimed::DeviceError, "no thread could be started for its clock")),
        }
    }

    pub fn begin_window(&self) -> Result<Mark, Fault> {
        self.start_thread()?;
        let recorded = Instant::now();
        let window = self.shared.windows.begin().map_err(|error| self.shared.fault_of(error))?;
        Ok(Mark::Window { window, recorded })
    }

    pub fn end_window(&self, window: WindowId) -> Result<Mark, Fault> {
        self.shared.windows.end(window).map_err(|error| self.shared.fault_of(error))?;
        Ok(Mark::Window { window, recorded: Instant::now() })
    }

    pub fn discard(&self, window: WindowId) {
        self.send(ClockTask::Discard(window));
    }

    pub fn submit(&self, commands: &mut Vec<Command>) {
        Command::sort(commands);
        commands.drain(..).for_each(|command| self.send(ClockTask::Command(command)));
    }

    fn send(&self, job: ClockTask) {
        if let Some(Some(jobs)) = self.jobs.get() {
            _ = jobs.send(job);
        }
    }

    /// A clock never takes more than half of `limit`, and far less while its reading is blocked, so
    /// that there is room for the other streams.
    pub fn has_room_within(&self, limit: usize) -> bool {
        // In a forked child, which may have inherited a lock, `begin_window` refuses.
        let backlog = if self.origin.is_inherited() { 0 } else { self.shared.windows.count() };
        backlog <= limit / 16 || backlog < limit / 2 && !self.is_blocked()
    }

    pub fn is_blocked(&self) -> bool {
        !self.origin.is_inherited()
            && lock(&self.shared.busy_since).is_some_and(|since| since.elapsed() > BLOCKED_AFTER)
    }

    pub fn explanation(&self, reason: Untimed) -> Option<String> {
        lock(&self.shared.explanations).get(reason.as_str()).cloned()
    }
}

impl Shared {
    /// Runs until the stream is dropped.
    fn serve(
        &self,
        jobs: Receiver<ClockTask>,
        mut places: WindowPlaces,
        mut pacing: Option<ReadPacing>,
    ) {
        let mut starts = HashMap::<UniqueId, Mark>::default();
        let first_reading = Once::new();
        for job in jobs {
            if let (Some(pacing), ClockTask::Command(Command::End { end, .. })) = (&pacing, &job) {
                pacing.await_turn(end.recorded());
            }
            let Some(_before_exit) = unless_exiting() else { continue };
            let _relaxed = relax_capture_mode();
            *lock(&self.busy_since) = Some(Instant::now());
            match job {
                ClockTask::Discard(window) => self.windows.discard(window),
                ClockTask::Command(Command::Begin { entry, start, .. }) => {
                    _ = starts.insert(entry, start)
                }
                ClockTask::Command(Command::Cancel { entry }) => {
                    if let Some(window) = starts.remove(&entry).and_then(|start| start.window()) {
                        self.windows.discard(window);
                    }
                }
                ClockTask::Command(Command::End { entry, lane, end, reply, .. }) => {
                    if let Some(start) = starts.remove(&entry) {
                        let outcome = self.measure(&start, &end, lane, &mut places, &mut pacing);
                        // A framework may start its driver only when it is first used.
                        first_reading.call_once(register_exit_handler);
                        _ = reply.send(Answer { entry, outcome, distances: None });
                    }
                }
                ClockTask::Command(Command::Query(query)) => {
                    // Every earlier end has been read, so nothing known is ahead of these starts.
                    let ProgressQuery { lane, starts: entries, asked, reply } = *query;
                    let open = entries.iter().filter_map(|entry| starts.get(entry));
                    let reached = open.map(|start| start.recorded()).max();
                    _ = reply.send(StreamProgress { lane, asked, outcome: Ok((reached, None)) });
                }
            }
            *lock(&self.busy_since) = None;
        }
    }

    fn measure(
        &self,
        start: &Mark,
        end: &Mark,
        lane: LaneKey,
        places: &mut WindowPlaces,
        pacing: &mut Option<ReadPacing>,
    ) -> Result<Measurement, Fault> {
        let window = end.window().ok_or(Fault::Released)?;
        let reading = self.windows.read(window).map_err(|error| self.fault_of(error))?;
        let (entered, exited, seen) = (start.recorded(), end.recorded(), Instant::now());
        if self.is_cpu {
            return Ok(CallingThread::measure(entered, exited));
        }
        if let (Some(pacing), Some(finished)) = (pacing, reading.finished_by) {
            pacing.note(exited, finished.min(seen));
        }
        places.place(lane, HostTimes { entered, exited, seen }, reading).ok_or_else(|| {
            let (given, possible) = (reading.duration, seen - entered);
            let words = format!("its clock gave {given:?} for work that took at most {possible:?}");
            self.fault(Untimed::Unreliable, words)
        })
    }

    fn fault_of(&self, error: ClockError) -> Fault {
        let reason = match error {
            ClockError::Empty => Untimed::Empty,
            ClockError::Unsupported(_) => Untimed::Unsupported,
            ClockError::Capturing => Untimed::Capturing,
            ClockError::Failed(_) => Untimed::DeviceError,
        };
        self.fault(reason, error)
    }

    fn fault(&self, reason: Untimed, words: impl ToString) -> Fault {
        lock(&self.explanations).entry(reason.as_str()).or_insert_with(|| words.to_string());
        Fault::OfClock(reason)
    }
}
