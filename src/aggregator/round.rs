//! One round of the aggregator: messages in, commands to the pollers, answers in, and timeouts.
//!
//! A poller times an entry out only after one more look at the device, so work that finished while
//! the process was stopped keeps its duration. We do it here only for a poller that is blocked.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use super::entries::{Entries, PendingEntry};
use super::inbox::{Inbox, Message};
use super::outputs::Outputs;
use super::spans::WaitingSpans;
use super::stalls::Stalls;
use crate::base::{Deadline, UniqueId, Untimed};
use crate::device::{Answer, Command, DeviceStream, Fault, Measurement};
use crate::usage::StreamTime;

/// With nothing to do for this long, the thread sleeps until a message wakes it.
const IDLE_AFTER: Duration = Duration::from_millis(100);
/// This keeps a round short, and so a flush within its deadline.
const ANSWERS_PER_ROUND: usize = 2048;
const LOOK_FOR_OVERDUE_EVERY: Duration = Duration::from_millis(50);
/// Rounds that are further apart than this mean that the whole process was stopped. The pollers
/// then get as long again to read what has finished meanwhile.
const STOPPED_AFTER: Duration = Duration::from_secs(1);

pub struct Rounds {
    entries: Entries,
    /// How many of the entries have exited.
    awaited: usize,
    spans: WaitingSpans,
    pub stalls: Stalls,
    stream_time: StreamTime,
    /// This round's commands for each poller, with one of that poller's streams.
    commands: Vec<(Arc<DeviceStream>, Vec<Command>)>,
    reply: Sender<Answer>,
    answers: Receiver<Answer>,
    timeout: Duration,
    last_busy: Instant,
    next_look_for_overdue: Instant,
    inbox: Arc<Inbox>,
    outputs: Arc<Outputs>,
}

impl Rounds {
    pub fn new(
        inbox: Arc<Inbox>,
        outputs: Arc<Outputs>,
        timeout: Duration,
        stall_after: Duration,
    ) -> Self {
        let (reply, answers) = mpsc::channel();
        Self {
            entries: Entries::default(),
            awaited: 0,
            spans: WaitingSpans::new(inbox.clone(), outputs.clone()),
            stalls: Stalls::new(stall_after, outputs.clone()),
            stream_time: StreamTime::default(),
            commands: Vec::new(),
            reply,
            answers,
            timeout: timeout.min(Deadline::LONGEST),
            last_busy: Instant::now(),
            next_look_for_overdue: Instant::now(),
            inbox,
            outputs,
        }
    }

    /// Takes in what has happened since the last round. Returns whether more answers may be waiting.
    pub fn run(&mut self, now: Instant) -> bool {
        if self.awaited > 0 && now - self.last_busy > STOPPED_AFTER {
            self.next_look_for_overdue = now + STOPPED_AFTER;
        }
        let has_news = self.inbox.clone().messages.take_all(|message| self.take(message, now)) > 0;
        self.submit_commands();
        self.stalls.take_progress(&self.entries);
        let answers = Vec::from_iter(self.answers.try_iter().take(ANSWERS_PER_ROUND));
        let has_more = answers.len() == ANSWERS_PER_ROUND;
        for (entry, answer) in answers {
            self.settle(entry, answer.map_err(|fault| self.explain(fault, entry)));
        }
        // An answer that is still on its way must not be overtaken by a timeout.
        if !has_more && now >= self.next_look_for_overdue {
            self.next_look_for_overdue = now + LOOK_FOR_OVERDUE_EVERY;
            self.give_up_overdue(now);
        }
        self.stream_time
            .compact_if_due(self.entries.values().map(|entry| (entry.lane, entry.entered)));
        self.stalls.look_if_due(&self.entries, now);
        if has_news || self.awaited > 0 || self.spans.has_waiting_requests() {
            self.last_busy = now;
        }
        has_more
    }

    fn take(&mut self, message: Message, now: Instant) {
        match message {
            Message::Entered { entry, stream, start, position } => {
                let (lane, entered) = (stream.lane(position.thread), start.recorded());
                self.command(&stream, Command::Begin { entry, start });
                self.entries
                    .insert(entry, PendingEntry { stream, lane, position, entered, exit: None });
            }
            Message::Exited { entry, end, exit } => {
                let Some(pending) = self.entries.get_mut(&entry) else { return };
                pending.position.name = exit.name;
                pending.exit = Some((end.recorded(), exit));
                self.awaited += 1;
                let (stream, lane) = (pending.stream.clone(), pending.lane);
                let (give_up_at, reply) = (end.recorded() + self.timeout, self.reply.clone());
                self.command(&stream, Command::End { entry, lane, end, give_up_at, reply });
            }
            Message::Cancelled { entry } => self.cancel(entry),
            Message::Failed { stream, fault } => {
                self.stalls.report_failure(fault, &stream, &self.entries)
            }
            Message::Closed(span) => self.spans.add_closed(span, now),
            Message::InnerCost(cost) => self.spans.add_inner_cost(*cost),
        }
    }

    fn cancel(&mut self, entry: UniqueId) {
        if let Some(pending) = self.entries.remove(&entry) {
            self.command(&pending.stream, Command::Cancel { entry });
            self.inbox.entries.give_back(1);
        }
    }

    /// Adds `command` to those for the poller of `stream`.
    fn command(&mut self, stream: &Arc<DeviceStream>, command: Command) {
        match self.commands.iter_mut().find(|(other, _)| other.shares_poller_with(stream)) {
            Some((_, commands)) => commands.push(command),
            None => self.commands.push((stream.clone(), vec![command])),
        }
    }

    fn submit_commands(&mut self) {
        for (stream, mut commands) in self.commands.drain(..) {
            stream.submit(&mut commands);
        }
    }

    fn explain(&self, fault: Fault, entry: UniqueId) -> Untimed {
        // An entry that has been given up has had its warning.
        let Some(PendingEntry { stream, .. }) = self.entries.get(&entry) else {
            return fault.reason();
        };
        if !fault.is_sticky() {
            return self.outputs.explain_fault(fault, stream);
        }
        if self.outputs.is_first_failure() {
            self.stalls.report_failure(fault, &stream.label, &self.entries);
        }
        fault.reason()
    }

    /// Finishes an entry, and adds it to its span.
    fn settle(&mut self, id: UniqueId, answer: Result<Measurement, Untimed>) {
        // An entry that was given up may still be answered for.
        let Some(entry) = self.entries.remove(&id) else { return };
        self.stalls.note_outcome(&entry, answer.err());
        let finished = entry.finish(answer, &mut self.stream_time, &self.outputs.statistics);
        let Some((span, record)) = finished else { return };
        self.awaited -= 1;
        self.inbox.entries.give_back(1);
        self.outputs.publish_entry(&record);
        self.spans.add_entry(span, &record.outcome);
    }

    fn exited_by(&self, moment: Instant) -> impl Iterator<Item = (UniqueId, &PendingEntry)> {
        let all = self.entries.iter().map(|(&id, entry)| (id, entry));
        all.filter(move |(_, entry)| entry.exited().is_some_and(|at| at <= moment))
    }

    pub fn awaits_any_exited_by(&self, moment: Instant) -> bool {
        self.exited_by(moment).next().is_some()
    }

    fn give_up_overdue(&mut self, now: Instant) {
        let Some(cutoff) = now.checked_sub(self.timeout) else { return };
        let mut overdue = Vec::new();
        for (id, entry) in
            self.exited_by(cutoff).filter(|(_, entry)| entry.stream.is_poller_blocked())
        {
            let silent = match entry.stream.has_another_clock() {
                true => "their stream's clock has not answered",
                false => "the CUDA driver has not answered for their context",
            };
            let detail = format_args!("{silent} in {:?}", self.timeout);
            self.outputs.explain_as(silent, Untimed::Timeout, detail);
            overdue.push(id);
        }
        self.give_up(overdue);
        self.spans.export_requests_waiting_since(cutoff);
    }

    fn give_up(&mut self, mut entries: Vec<UniqueId>) {
        entries.sort_unstable();
        entries.into_iter().for_each(|entry| self.settle(entry, Err(Untimed::Timeout)));
    }

    /// Settles every entry that has exited, and exports every request, with what they have now.
    pub fn give_up_all(&mut self) {
        while self.run(Instant::now()) {}
        self.give_up(self.exited_by(Instant::now()).map(|(id, _)| id).collect());
        self.spans.export_requests_waiting_since(Instant::now());
    }

    /// Call this once the inbox is closed.
    pub fn close(&mut self) {
        self.give_up_all();
        Vec::from_iter(self.entries.keys().copied())
            .into_iter()
            .for_each(|entry| self.cancel(entry));
        self.submit_commands();
        self.spans.finish_all();
        self.stalls.stop();
    }

    /// If no request can be about to get its share, one that is overdue goes in the next round.
    pub fn hurry_overdue_requests(&mut self, now: Instant) {
        if self.awaited == 0 {
            self.next_look_for_overdue = now;
        }
    }

    pub fn look_at_streams(&mut self) {
        self.stalls.look(&self.entries, Instant::now());
    }

    pub fn is_gpu_quiet(&self) -> bool {
        self.awaited == 0 && !self.stalls.has_stall()
    }

    pub fn is_idle(&self) -> bool {
        self.last_busy.elapsed() > IDLE_AFTER
    }

    /// Gives back the memory of a burst. Returns when to look at the streams again, if any has an
    /// entry open.
    pub fn prepare_to_sleep(&mut self) -> Option<Duration> {
        self.entries.shrink_to_fit();
        self.spans.shrink();
        (self.stalls.is_watching() || !self.entries.is_empty()).then_some(self.stalls.look_every)
    }
}
