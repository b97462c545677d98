//! The owner of every measurement that waits for the device.
//!
//! It passes each entry's marks to the poller of their context, and adds the answers to their spans.
//! It never calls the driver, the application's code or any I/O, so timeouts, a flush and shutdown
//! work whatever else hangs. That also makes it safe for a flush to run a round on its own thread.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::message::Message;
use super::output::Output;
use super::pending_entry::{Entries, PendingEntry};
use super::recorder::Recorder;
use super::stalls::Stalls;
use super::status::StreamStatus;
use super::usage::Usage;
use super::waiting_spans::WaitingSpans;
use crate::base::{Deadline, Error, JobThread, UniqueId, Untimed, lock};
use crate::device::{
    Answer, Command, DeviceStream, Fault, Measurement, hurry_pollers, hurry_reads,
};

/// Each round disturbs the caches of the threads that make spans, and a flush does not wait for one.
const ROUND_EVERY: Duration = Duration::from_millis(20);
/// With nothing to do for this long, it sleeps until a message wakes it.
const DOZE_AFTER: Duration = Duration::from_millis(100);
/// This keeps a round short, and so a flush within its deadline.
const ANSWERS_PER_ROUND: usize = 2048;
const LOOK_FOR_OVERDUE_EVERY: Duration = Duration::from_millis(50);
/// Rounds that are further apart than this mean that the whole process was stopped. The pollers
/// then get as long again to read what has finished meanwhile.
const STOPPED_AFTER: Duration = Duration::from_secs(1);
/// What shutdown keeps back from the wait for the device, to export what it gives up.
const GIVE_UP_RESERVE: Duration = Duration::from_secs(2);

pub struct Aggregator {
    pub inbox: Arc<Inbox>,
    pub recorder: Arc<Recorder>,
    pub output: Arc<Output>,
    thread: Arc<JobThread>,
    state: Mutex<State>,
}

struct State {
    entries: Entries,
    /// How many of the entries have exited.
    awaited: usize,
    spans: WaitingSpans,
    stalls: Stalls,
    usage: Usage,
    /// This round's requests for each poller, with one of that poller's streams.
    requests: Vec<(Arc<DeviceStream>, Vec<Command>)>,
    reply: Sender<Answer>,
    answers: Receiver<Answer>,
    timeout: Duration,
    recorder: Arc<Recorder>,
    last_busy: Instant,
    next_look_for_overdue: Instant,
    has_had_an_entry: bool,
}

impl Aggregator {
    pub fn new(
        recorder: Recorder,
        max_pending: usize,
        timeout: Duration,
        stall_after: Duration,
    ) -> Arc<Self> {
        let (thread, recorder) = (Arc::<JobThread>::default(), Arc::new(recorder));
        let output = Arc::new(Output::new(recorder.notices.clone()));
        let (reply, answers) = mpsc::channel();
        let state = Mutex::new(State {
            entries: Entries::default(),
            awaited: 0,
            spans: WaitingSpans::new(max_pending, recorder.clone(), output.clone()),
            stalls: Stalls::new(stall_after, recorder.clone()),
            usage: Usage::new(recorder.usage.clone()),
            requests: Vec::new(),
            reply,
            answers,
            timeout: timeout.min(Deadline::LONGEST),
            recorder: recorder.clone(),
            last_busy: Instant::now(),
            next_look_for_overdue: Instant::now(),
            has_had_an_entry: false,
        });
        let inbox = Arc::new(Inbox::new(max_pending, thread.clone()));
        Arc::new(Self { inbox, recorder, output, thread, state })
    }

    pub fn start(self: &Arc<Self>) -> Result<(), Error> {
        let own = self.clone();
        self.thread.start("tgpu-aggregator", move || {
            let mut state = lock(&own.state);
            let may_doze = state.last_busy.elapsed() > DOZE_AFTER;
            own.inbox.set_dozing(may_doze);
            let answers = state.round(&own.inbox);
            if may_doze && state.last_busy.elapsed() > DOZE_AFTER {
                state.entries.shrink_to(1024);
                state.spans.shrink();
                let has_streams = state.stalls.is_watching() || !state.entries.is_empty();
                return has_streams.then_some(state.stalls.look_every);
            }
            own.inbox.set_dozing(false);
            Some(if answers == ANSWERS_PER_ROUND { Duration::ZERO } else { ROUND_EVERY })
        })
    }

    /// Waits until every entry that has exited so far is settled. Returns whether that was in time.
    pub fn settle(&self, deadline: Deadline) -> bool {
        let began = Instant::now();
        let is_settled = deadline.poll(|| {
            let mut state = lock(&self.state);
            if state.awaited == 0 {
                // No request can be about to get its share, so one that is overdue goes now.
                state.next_look_for_overdue = began;
            }
            while state.round(&self.inbox) == ANSWERS_PER_ROUND && !deadline.remaining().is_zero() {
            }
            hurry_pollers();
            hurry_reads();
            state.exited_by(began).next().is_none()
        });
        // These rounds may have taken messages that its own thread has to follow up.
        self.thread.wake();
        is_settled
    }

    pub fn is_quiet(&self) -> bool {
        let state = lock(&self.state);
        state.awaited == 0 && !state.stalls.has_stall()
    }

    /// The streams as they were when last looked at.
    pub fn streams(&self) -> Vec<StreamStatus> {
        lock(&self.state).stalls.streams()
    }

    /// The streams as they are now, as far as their pollers have said by the deadline.
    pub fn fresh_streams(&self, deadline: Deadline) -> Vec<StreamStatus> {
        // An earlier question may still be open, and be about other entries.
        for _ in 0..2 {
            let mut state = lock(&self.state);
            state.round(&self.inbox);
            state.look();
            drop(state);
            hurry_pollers();
            deadline.poll(|| {
                let mut state = lock(&self.state);
                state.round(&self.inbox);
                !state.stalls.has_open_questions()
            });
        }
        self.thread.wake();
        let mut state = lock(&self.state);
        state.look();
        state.stalls.streams()
    }

    /// Settles every entry, with or without its result, early enough for it to be exported.
    pub fn give_up_by(&self, deadline: Deadline) {
        self.settle(deadline.leaving(GIVE_UP_RESERVE));
        self.give_up_now();
    }

    fn give_up_now(&self) {
        let mut state = lock(&self.state);
        while state.round(&self.inbox) == ANSWERS_PER_ROUND {}
        let all = state.exited_by(Instant::now()).map(|(id, _)| id).collect();
        state.give_up(all);
        state.spans.give_up_requests(Instant::now());
        self.inbox.free(std::mem::take(&mut state.spans.freed));
    }

    /// Like [`Self::give_up_by`], and then lets go of every stream and stops for good.
    pub fn close(&self, deadline: Deadline) {
        if self.inbox.is_closed() {
            return;
        }
        self.settle(deadline.leaving(GIVE_UP_RESERVE));
        self.inbox.close();
        self.give_up_now();
        let mut state = lock(&self.state);
        for entry in Vec::from_iter(state.entries.keys().copied()) {
            state.take(Message::Cancelled { entry });
        }
        state.submit_requests();
        state.spans.give_up_all();
        state.stalls.stop();
        drop(state);
        self.thread.stop(deadline);
    }
}

impl State {
    /// Takes in all that has happened since the last round. Returns how many answers there were.
    fn round(&mut self, inbox: &Inbox) -> usize {
        let (now, mut has_news) = (Instant::now(), false);
        if self.awaited > 0 && now - self.last_busy > STOPPED_AFTER {
            self.next_look_for_overdue = now + STOPPED_AFTER;
        }
        inbox.collect_messages(|message| {
            has_news = true;
            self.take(message);
        });
        self.submit_requests();
        self.stalls.hear_signs(&self.entries);
        let mut answers = 0;
        while answers < ANSWERS_PER_ROUND
            && let Ok((entry, outcome)) = self.answers.try_recv()
        {
            answers += 1;
            self.settle(entry, outcome.map_err(|fault| self.explain(fault, entry)));
        }
        inbox.collect_ended(|ended| {
            has_news = true;
            self.spans.hold(ended);
        });
        // An answer that is still on its way must not be overtaken by a timeout.
        if answers < ANSWERS_PER_ROUND && now >= self.next_look_for_overdue {
            self.next_look_for_overdue = now + LOOK_FOR_OVERDUE_EVERY;
            self.give_up_overdue(now);
        }
        self.usage.compact_if_due(&self.entries);
        self.stalls.look_if_due(&self.entries, now);
        inbox.free(std::mem::take(&mut self.spans.freed));
        if has_news || self.awaited > 0 || self.spans.has_waiting_requests() {
            self.last_busy = now;
        }
        answers
    }

    fn look(&mut self) {
        self.stalls.look(&self.entries, Instant::now());
    }

    fn explain(&self, fault: Fault, entry: UniqueId) -> Untimed {
        // An entry that has been given up has had its warning.
        let Some(PendingEntry { stream, .. }) = self.entries.get(&entry).map(Box::as_ref) else {
            return fault.reason();
        };
        if !fault.is_sticky() {
            return self.recorder.explain_fault(fault, stream);
        }
        if self.recorder.is_first_failure() {
            self.stalls.report_failure(fault, &stream.label, &self.entries);
        }
        fault.reason()
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Entered { entry, stream, start, position } => {
                if !std::mem::replace(&mut self.has_had_an_entry, true) {
                    self.recorder.dial.warn_of_one_queue(&self.recorder.notices);
                }
                let (lane, entered) = (stream.lane(position.thread), start.recorded());
                request(&mut self.requests, &stream, Command::Begin { entry, start });
                let pending = PendingEntry { stream, lane, position, entered, exit: None };
                self.entries.insert(entry, Box::new(pending));
            }
            Message::Exited { entry, end, exit } => {
                let Some(pending) = self.entries.get_mut(&entry) else { return };
                pending.position.name = exit.name;
                pending.exit = Some((end.recorded(), exit));
                self.awaited += 1;
                let (lane, give_up_at) = (pending.lane, end.recorded() + self.timeout);
                let end = Command::End { entry, lane, end, give_up_at, reply: self.reply.clone() };
                request(&mut self.requests, &pending.stream, end);
            }
            Message::Cancelled { entry } => {
                let Some(pending) = self.entries.remove(&entry) else { return };
                request(&mut self.requests, &pending.stream, Command::Cancel { entry });
                self.spans.freed.entries += 1;
            }
            Message::Failed { stream, fault } => {
                self.stalls.report_failure(fault, &stream, &self.entries)
            }
            Message::Closed { span, closed } => self.spans.close(span, closed),
            Message::Theirs { span, theirs } => self.spans.hold_theirs(span, theirs),
            Message::NotExported { span } => self.spans.skip_export(span),
        }
    }

    fn submit_requests(&mut self) {
        for (stream, mut requests) in self.requests.drain(..) {
            stream.submit(&mut requests);
        }
    }

    fn settle(&mut self, id: UniqueId, outcome: Result<Measurement, Untimed>) {
        // An entry that was given up may still be answered for.
        let Some(entry) = self.entries.remove(&id) else { return };
        self.stalls.note_outcome(&entry, outcome.err());
        let own_seconds = outcome.ok().and_then(|measured| self.usage.add(&entry, measured));
        let Some((span, throttle)) = entry.record(outcome, &self.recorder) else { return };
        self.awaited -= 1;
        self.spans.freed.entries += 1;
        self.spans.add_entry(span, outcome, own_seconds.unwrap_or(0.0), throttle);
    }

    fn exited_by(&self, moment: Instant) -> impl Iterator<Item = (UniqueId, &PendingEntry)> {
        let has_exited = move |entry: &PendingEntry| entry.exited().is_some_and(|at| at <= moment);
        self.entries.iter().map(|(&id, entry)| (id, &**entry)).filter(move |(_, e)| has_exited(e))
    }

    /// A poller times its entries out by itself, after one last look at the device. So this is only
    /// for the entries of a poller that is blocked, and for requests.
    fn give_up_overdue(&mut self, now: Instant) {
        if let Some(cutoff) = now.checked_sub(self.timeout) {
            let overdue =
                self.exited_by(cutoff).filter(|(_, entry)| entry.stream.is_poller_blocked());
            let with_clock =
                |(id, entry): (_, &PendingEntry)| (id, entry.stream.has_another_clock());
            let (overdue, clocks): (Vec<_>, Vec<_>) = overdue.map(with_clock).unzip();
            for (is_other, silent) in [
                (false, "the CUDA driver has not answered for their context"),
                (true, "their stream's clock has not answered"),
            ] {
                if clocks.contains(&is_other) {
                    let detail = format_args!("{silent} in {:?}", self.timeout);
                    self.recorder.explain_as(silent, Untimed::Timeout, detail);
                }
            }
            self.give_up(overdue);
            // The round's own time counts, since the process may have been stopped within it.
            self.spans.give_up_requests(cutoff);
        }
    }

    fn give_up(&mut self, mut entries: Vec<UniqueId>) {
        entries.sort_unstable();
        entries.into_iter().for_each(|entry| self.settle(entry, Err(Untimed::Timeout)));
    }
}

/// Adds `request` to those for the poller of `stream`.
fn request(
    all: &mut Vec<(Arc<DeviceStream>, Vec<Command>)>,
    stream: &Arc<DeviceStream>,
    request: Command,
) {
    match all.iter_mut().find(|(other, _)| other.shares_poller_with(stream)) {
        Some((_, requests)) => requests.push(request),
        None => all.push((stream.clone(), vec![request])),
    }
}
