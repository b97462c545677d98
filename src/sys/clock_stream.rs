//! A stream that another clock times, and the thread that reads that clock.
//!
//! The thread does for its one stream what a poller does for a CUDA context. Its reads may block for
//! as long as they like, since nothing else waits on it.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Once};
use std::time::Instant;

use foldhash::HashMap;

use super::device_clock::{ClockError, DeviceClock};
use super::driver::{drop_device_resources, relax_capture_mode};
use super::ending::register_exit_handler;
use super::events::Mark;
use super::fault::Fault;
use super::origin::Origin;
use super::pending::{LaneKey, Question, Request, Sign};
use super::poller::BLOCKED_AFTER;
use super::read_pacing::ReadPacing;
use super::reader::Measurement;
use super::teardown::unless_exiting;
use super::window_places::{HostTimes, WindowPlaces};
use super::windows::{AnyWindows, Windows};
use crate::base::{UniqueId, Untimed, Worker, lock};

pub struct ClockStream {
    // This is dropped first, so that the thread is the last holder and drops the clock.
    shared: Arc<Shared>,
    jobs: Sender<Job>,
    origin: Origin,
    has_thread: bool,
    pub is_per_thread: bool,
}

struct Shared {
    windows: Box<dyn AnyWindows>,
    busy_since: Mutex<Option<Instant>>,
    /// The first words that the clock had for each reason.
    explanations: Mutex<HashMap<&'static str, String>>,
}

enum Job {
    Request(Request),
    Discard(usize),
}

impl ClockStream {
    pub fn new<C: DeviceClock>(clock: C) -> Self {
        let ((jobs, queue), (busy_since, explanations)) = (mpsc::channel(), Default::default());
        let pacing = clock.read_spins().then(ReadPacing::new);
        let windows = Box::new(Windows::new(clock));
        let shared = Arc::new(Shared { windows, busy_since, explanations });
        let (own, places) = (shared.clone(), WindowPlaces::new());
        let serve = move || {
            own.serve(queue, places, pacing);
            drop_device_resources(own);
        };
        let has_thread = Worker::spawn("tgpu-clock", serve).is_ok();
        register_exit_handler();
        Self { shared, jobs, origin: Origin::here(), has_thread, is_per_thread: C::IS_PER_THREAD }
    }

    /// Returns the new window, and the time just before it.
    pub fn begin_window(&self) -> Result<(usize, Instant), Fault> {
        if self.origin.is_inherited() {
            return Err(Fault::Forked);
        }
        let (shared, recorded) = (&self.shared, Instant::now());
        let begun = match self.has_thread {
            true => shared.windows.begin(),
            false => Err(ClockError::Failed("no thread could be started for its clock".into())),
        };
        Ok((begun.map_err(|error| shared.fault_of(error))?, recorded))
    }

    pub fn end_window(&self, window: usize) -> Result<(), Fault> {
        self.shared.windows.end(window).map_err(|error| self.shared.fault_of(error))
    }

    pub fn discard(&self, window: usize) {
        _ = self.jobs.send(Job::Discard(window));
    }

    pub fn submit(&self, requests: &mut Vec<Request>) {
        Request::sort(requests);
        requests.drain(..).for_each(|request| _ = self.jobs.send(Job::Request(request)));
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
    fn serve(&self, jobs: Receiver<Job>, mut places: WindowPlaces, mut pacing: Option<ReadPacing>) {
        let mut starts = HashMap::<UniqueId, Mark>::default();
        let first_reading = Once::new();
        for job in jobs {
            if let (Some(pacing), Job::Request(Request::End { end, .. })) = (&pacing, &job) {
                pacing.await_turn(end.recorded);
            }
            let Some(_before_exit) = unless_exiting() else { continue };
            let _relaxed = relax_capture_mode();
            *lock(&self.busy_since) = Some(Instant::now());
            match job {
                Job::Discard(window) => self.windows.discard(window),
                Job::Request(Request::Begin { entry, start }) => _ = starts.insert(entry, start),
                Job::Request(Request::Cancel { entry }) => {
                    if let Some(start) = starts.remove(&entry) {
                        self.windows.discard(start.window());
                    }
                }
                Job::Request(Request::End { entry, lane, end, reply, .. }) => {
                    if let Some(start) = starts.remove(&entry) {
                        let outcome = self.measure(&start, &end, lane, &mut places, &mut pacing);
                        // A framework may start its driver only when it is first used.
                        first_reading.call_once(register_exit_handler);
                        _ = reply.send((entry, outcome));
                    }
                }
                Job::Request(Request::Probe(question)) => {
                    // Every earlier end has been read, so nothing known is ahead of these starts.
                    let Question { lane, starts: entries, asked, reply } = *question;
                    let open = entries.iter().filter_map(|entry| starts.get(entry));
                    let reached = open.map(|start| start.recorded).max();
                    _ = reply.send(Sign { lane, asked, outcome: Ok((reached, None)) });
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
        let reading = self.windows.read(end.window()).map_err(|error| self.fault_of(error))?;
        let (entered, exited, seen) = (start.recorded, end.recorded, Instant::now());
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
