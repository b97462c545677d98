//! One round of the aggregator: messages in, commands to the pollers, answers in, and timeouts.
//!
//! A poller times an entry out only after one more look at the device, so work that finished while
//! the process was stopped keeps its duration. We do it here only for a poller that is blocked.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::entries::{Entries, PendingEntry};
use super::inbox::{ClosedSpan, Inbox, Message};
use super::outputs::Outputs;
use super::polls::Polls;
use super::spans::WaitingSpans;
use super::stalls::Stalls;
use crate::base::{Deadline, UniqueId, Untimed};
use crate::device::{
    Answer, Command, DeviceStream, Distances, Fault, LaneKey, Measurement, Timeout,
};
use crate::records::Position;
use crate::usage::{Holder, Ledger, RequestCost};

/// With nothing to do for this long, the thread sleeps until a message wakes it.
const IDLE_AFTER: Duration = Duration::from_millis(100);
/// This keeps a round short, and so a flush within its deadline.
const ANSWERS_PER_ROUND: usize = 2048;
const LOOK_FOR_OVERDUE_EVERY: Duration = Duration::from_millis(50);
/// Rounds that are further apart than this mean that the whole process was stopped. The pollers
/// then get as long again to read what has finished meanwhile.
const STOPPED_AFTER: Duration = Duration::from_secs(1);

pub struct Rounds {
    /// The pollers know our marks from another telemetry's by this.
    id: UniqueId,
    entries: Entries,
    /// How many of the entries have exited.
    awaited: usize,
    pub spans: WaitingSpans,
    pub stalls: Stalls,
    ledger: Ledger,
    /// This round's commands for each poller, with one of that poller's streams.
    commands: Vec<(Arc<DeviceStream>, Vec<Command>)>,
    reply: Sender<Answer>,
    answers: Receiver<Answer>,
    timeout: Timeout,
    /// When each lane last had an entry measured, if that was lately.
    progress: HashMap<LaneKey, Instant>,
    last_busy: Instant,
    next_look_for_overdue: Instant,
    inbox: Arc<Inbox>,
    polls: Arc<Polls>,
    outputs: Arc<Outputs>,
}

impl Rounds {
    pub fn new(
        inbox: Arc<Inbox>,
        polls: Arc<Polls>,
        outputs: Arc<Outputs>,
        timeout: Timeout,
        stall_after: Duration,
    ) -> Self {
        let (reply, answers) = mpsc::channel();
        Self {
            id: UniqueId::next(),
            entries: Entries::default(),
            awaited: 0,
            spans: WaitingSpans::new(inbox.clone(), outputs.clone()),
            stalls: Stalls::new(stall_after, outputs.clone()),
            ledger: Ledger::default(),
            commands: Vec::new(),
            reply,
            answers,
            timeout: Timeout { after: timeout.after.min(Deadline::LONGEST), ..timeout },
            progress: HashMap::default(),
            last_busy: Instant::now(),
            next_look_for_overdue: Instant::now(),
            inbox,
            polls,
            outputs,
        }
    }

    /// Takes in what has happened since the last round. Returns whether more answers may be waiting.
    pub fn run(&mut self, now: Instant) -> bool {
        if self.awaited > 0 && now - self.last_busy > STOPPED_AFTER {
            self.next_look_for_overdue = now + STOPPED_AFTER;
        }
        self.polls.send_all();
        let has_news = self.inbox.clone().messages.take_all(|message| self.take(message, now)) > 0;
        self.submit_commands();
        self.stalls.take_progress(&self.entries);
        let answers = Vec::from_iter(self.answers.try_iter().take(ANSWERS_PER_ROUND));
        let has_more = answers.len() == ANSWERS_PER_ROUND;
        for Answer { entry, outcome, distances } in answers {
            let outcome = outcome.map_err(|fault| self.explain(fault, entry));
            self.settle(entry, outcome.map(|measurement| (measurement, distances)), now);
        }
        self.spans.finish_newly_estimated();
        // An answer that is still on its way must not be overtaken by a timeout.
        if !has_more && now >= self.next_look_for_overdue {
            self.next_look_for_overdue = now + LOOK_FOR_OVERDUE_EVERY;
            self.give_up_overdue(now);
            self.report_unanswered();
        }
        self.ledger.compact_if_due(self.entries.len());
        self.stalls.look_if_due(&self.entries, now);
        if has_news || self.awaited > 0 || self.spans.has_waiting_requests() {
            self.last_busy = now;
        }
        has_more
    }

    fn take(&mut self, message: Message, now: Instant) {
        match message {
            Message::Entered { entry, stream, start, position, labels, account, is_counted } => {
                let Position { thread, name, .. } = position;
                let (lane, entered) = (stream.lane(thread), start.recorded());
                self.command(&stream, Command::Begin { entry, lane, telemetry: self.id, start });
                let holder = Holder { thread, entered, name, labels, account, is_counted };
                self.ledger.enter(lane, entry, holder);
                self.entries.insert(
                    entry,
                    Box::new(PendingEntry { stream, lane, position, entered, exit: None }),
                );
            }
            Message::Exited { entry, end, exit } => {
                let Some(pending) = self.entries.get_mut(&entry) else { return };
                if std::mem::replace(&mut pending.position.name, exit.name) != exit.name {
                    self.ledger.rename(pending.lane, entry, exit.name);
                }
                pending.exit = Some((end.recorded(), exit));
                self.awaited += 1;
                let (stream, lane) = (pending.stream.clone(), pending.lane);
                let (timeout, reply) = (self.timeout, self.reply.clone());
                self.command(&stream, Command::End { entry, lane, end, timeout, reply });
            }
            Message::Cancelled { entry } => self.cancel(entry),
            Message::Failed { stream, fault } => {
                self.stalls.report_failure(fault, &stream, &self.entries)
            }
            Message::Closed(span) => self.spans.add_closed(span, now),
            Message::Settled(sums) => self.spans.add_settled(sums),
        }
    }

    fn cancel(&mut self, entry: UniqueId) {
        if let Some(pending) = self.entries.remove(&entry) {
            self.outputs
                .publish_abandoned(&pending.stream, self.ledger.abandon(pending.lane, entry));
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
        let Some(PendingEntry { stream, .. }) = self.entries.get(&entry).map(Box::as_ref) else {
            return fault.reason();
        };
        let report = || self.stalls.report_failure(fault, &stream.label, &self.entries);
        self.outputs.explain_fault(fault, stream, report)
    }

    /// Finishes an entry, and adds it to its span.
    fn settle(
        &mut self,
        id: UniqueId,
        answer: Result<(Measurement, Option<Distances>), Untimed>,
        now: Instant,
    ) {
        // An entry that was given up may still be answered for.
        let Some(entry) = self.entries.remove(&id) else { return };
        self.stalls.note_outcome(&entry, answer.as_ref().err().copied());
        if answer.is_ok() {
            self.progress.insert(entry.lane, now);
        }
        let finished = entry.finish(id, answer, &mut self.ledger, &self.outputs);
        let Some((account, record)) = finished else { return };
        self.awaited -= 1;
        self.inbox.entries.give_back(1);
        self.outputs.publish_entry(&record);
        self.spans.add_work(&account, &record);
        self.spans.add_entry(account.span, &record.outcome);
    }

    fn exited_by(&self, moment: Instant) -> impl Iterator<Item = (UniqueId, &PendingEntry)> {
        let all = self.entries.iter().map(|(&id, entry)| (id, &**entry));
        all.filter(move |(_, entry)| entry.exited().is_some_and(|at| at <= moment))
    }

    pub fn awaits_any_exited_by(&self, moment: Instant) -> bool {
        self.exited_by(moment).next().is_some()
    }

    fn give_up_overdue(&mut self, now: Instant) {
        let (Timeout { after, restarts_on_progress }, mut overdue) = (self.timeout, Vec::new());
        let Some(cutoff) = now.checked_sub(after) else { return };
        self.progress.retain(|_, &mut at| restarts_on_progress && at > cutoff);
        let mut requests_cutoff = cutoff;
        for (id, entry) in self.exited_by(cutoff) {
            if self.progress.contains_key(&entry.lane) || !entry.stream.is_poller_blocked() {
                // A request that closed later may be waiting for this entry.
                if restarts_on_progress {
                    requests_cutoff = requests_cutoff.min(entry.entered);
                }
                continue;
            }
            let silent = match entry.stream.is_cuda() {
                true => "the CUDA driver has not answered for their context",
                false => "their stream's clock has not answered",
            };
            let detail = format_args!("{silent} in {after:?}");
            self.outputs.explain_as(silent, Untimed::Timeout, detail);
            overdue.push(id);
        }
        self.give_up(overdue, now);
        self.spans.export_requests_waiting_since(requests_cutoff);
    }

    /// Tells the estimate of active time since when each card has had work that is not measured yet.
    fn report_unanswered(&self) {
        let since = self.entries.values().filter_map(|own| {
            Some((
                own.stream.label.device()?.card(),
                self.ledger.awaited_since(own.lane, own.entered),
            ))
        });
        self.outputs.statistics.active.set_unanswered(since);
    }

    fn give_up(&mut self, mut entries: Vec<UniqueId>, now: Instant) {
        entries.sort_unstable();
        entries.into_iter().for_each(|entry| self.settle(entry, Err(Untimed::Timeout), now));
    }

    fn give_up_entries(&mut self) {
        while self.run(Instant::now()) {}
        let now = Instant::now();
        self.give_up(self.exited_by(now).map(|(id, _)| id).collect(), now);
        self.report_unanswered();
    }

    /// Settles every entry that has exited, and exports every request, with what they have now.
    pub fn give_up_all(&mut self) {
        self.give_up_entries();
        self.spans.export_requests_waiting_since(Instant::now());
    }

    /// Call this once the inbox is closed. Returns the costs of the requests among the `open` spans.
    pub fn close(&mut self, open: Vec<ClosedSpan>) -> HashMap<UniqueId, RequestCost> {
        self.give_up_entries();
        for entry in Vec::from_iter(self.entries.keys().copied()) {
            self.cancel(entry);
        }
        self.submit_commands();
        let costs = self.spans.finish_all(open);
        self.stalls.stop();
        costs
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
