//! The marks of one context that wait for the device, and how its poller reads them.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::distances::LaneMarks;
use super::overdue::Overdue;
use super::reader::{EndMark, MarkReader, StartMark};
use crate::command::{Answer, Command, LaneKey, Mark, ProgressQuery, StreamProgress, Timeout};
use crate::cuda::context::Context;
use crate::cuda::events::{Event, EventMark};
use crate::fault::Fault;
use crate::measurement::{Distances, Measurement};
use crate::process::UniqueId;

/// Results carry the device's own times, so polling slowly costs no accuracy.
const POLL: Duration = Duration::from_millis(10);
/// This is short enough to keep the clock anchored under a span that stays open.
const POLL_WHILE_OPEN: Duration = Duration::from_millis(500);
/// This keeps one busy stream from starving the others, and the clock.
const PER_LANE_AND_PASS: usize = 256;
/// How long a known duration waits for an anchor. Meanwhile later marks narrow its bracket.
const ANCHOR_PATIENCE: Duration = Duration::from_millis(500);
const ANCHOR_PATIENCE_WHEN_HURRIED: Duration = Duration::from_millis(100);
/// A start that has waited this long is placed without its end, while its anchors are still kept.
const PLACE_STARTS_AFTER: Duration = Duration::from_secs(5);
/// The events that a burst leaves behind are destroyed a few at a time, down to this many.
const IDLE_EVENTS_KEPT: usize = 2048;
const SHED_AT_ONCE: usize = 1024;
/// The table of starts gives back the memory of a larger burst.
const STARTS_KEPT: usize = 4096;

struct End {
    entry: UniqueId,
    end: EndMark,
    timeout: Timeout,
    reply: Sender<Answer>,
}

/// Only the front is polled, since nothing behind it can have finished first.
#[derive(Default)]
struct LaneQueue {
    ends: VecDeque<End>,
    unanchored_since: Option<Instant>,
    /// When one of its ends was last found to have happened.
    progress: Option<Instant>,
}

type Reading = Result<(Measurement, Distances), Fault>;

pub struct PendingQueue<'a> {
    context: &'a Context,
    reader: MarkReader<'a>,
    starts: HashMap<UniqueId, StartMark>,
    lanes: HashMap<LaneKey, LaneQueue>,
    marks: HashMap<(UniqueId, LaneKey), LaneMarks>,
    overdue: HashMap<LaneKey, Overdue>,
    queries: Vec<ProgressQuery>,
    starts_placed_at: Instant,
}

impl<'a> PendingQueue<'a> {
    pub fn new(context: &'a Context) -> Self {
        let (starts, lanes, marks, overdue, queries) = Default::default();
        let reader = MarkReader::new(context.driver, &context.events);
        Self {
            context,
            reader,
            starts,
            lanes,
            marks,
            overdue,
            queries,
            starts_placed_at: Instant::now(),
        }
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn add_all(&mut self, mut commands: Vec<Command>) {
        Command::sort(&mut commands);
        commands.into_iter().for_each(|command| self.add(command));
    }

    fn add(&mut self, command: Command) {
        match command {
            Command::Begin { entry, lane, telemetry, start: Mark::Event(start) } => {
                self.marks.entry((telemetry, lane)).or_default().add_start(entry, start.recorded);
                self.starts.insert(entry, StartMark::new(start, (telemetry, lane)));
            }
            Command::End { entry, lane, end: Mark::Event(end), timeout, reply } => {
                let end = End { entry, end: EndMark::new(end), timeout, reply };
                self.lanes.entry(lane).or_default().ends.push_back(end);
            }
            Command::Cancel { entry } => {
                let start = self.remove_start(entry, false);
                self.context.events.give_back(start.map(|mark| mark.event));
            }
            Command::Query(query) => self.queries.push(*query),
            // A window's marks go to the thread of its own clock.
            Command::Begin { .. } | Command::End { .. } => {}
        }
    }

    /// If the entry `was_measured`, `LaneMarks::measure` has already forgotten it.
    fn remove_start(&mut self, entry: UniqueId, was_measured: bool) -> Option<EventMark> {
        let StartMark { mark, owner, .. } = self.starts.remove(&entry)?;
        if let Some(marks) = self.marks.get_mut(&owner) {
            if !was_measured {
                marks.forget(&self.context.events, entry);
            }
            if marks.is_empty() {
                self.marks.remove(&owner);
            }
        }
        Some(mark)
    }

    /// Answers for what has finished. Returns when to do that again, if nothing is added before.
    pub fn poll(&mut self, is_hurried: bool) -> Option<Duration> {
        let pause = self.read_lanes(is_hurried);
        // These come second, so that news of progress never overtakes an answer.
        for ProgressQuery { lane, starts, asked, reply } in std::mem::take(&mut self.queries) {
            _ = reply.send(StreamProgress {
                lane,
                asked,
                outcome: self.progress_of(lane, &starts),
            });
        }
        pause
    }

    fn progress_of(
        &mut self,
        lane: LaneKey,
        starts: &[UniqueId],
    ) -> Result<(Option<Instant>, Option<Instant>), Fault> {
        let (context, mut overdue) = (self.context, self.overdue.remove(&lane).unwrap_or_default());
        let reached = context.run_relaxed(|| {
            let mut reached = overdue.drop_reached(&context.events)?;
            for StartMark { mark, .. } in starts.iter().filter_map(|entry| self.starts.get(entry)) {
                if reached < Some(mark.recorded) && context.events.has_happened(&mark.event)? {
                    reached = Some(mark.recorded);
                }
            }
            Ok(reached)
        });
        let first_end = self.lanes.get(&lane).and_then(|lane| lane.ends.front());
        let first_held =
            overdue.first().into_iter().chain(first_end.map(|own| own.end.mark.recorded)).min();
        if overdue.first().is_some() && reached.is_ok() {
            self.overdue.insert(lane, overdue);
        } else {
            context.events.give_back(overdue.into_events());
        }
        Ok((reached?, first_held))
    }

    fn read_lanes(&mut self, is_hurried: bool) -> Option<Duration> {
        let context = self.context;
        if self.starts.is_empty() {
            // With no anchors taken, an idle program's GPU stays idle.
            return self.shed_events();
        }
        // A failure here shows up, with its reason, in the next reading.
        _ = context.run_relaxed(|| {
            self.reader.tick()?;
            self.place_old_starts()
        });
        let patience = if is_hurried { ANCHOR_PATIENCE_WHEN_HURRIED } else { ANCHOR_PATIENCE };
        let (mut lanes, mut has_more) = (std::mem::take(&mut self.lanes), false);
        lanes.retain(|&key, lane| {
            let outcomes = self.read_front(lane, patience);
            has_more |=
                outcomes.len() == PER_LANE_AND_PASS || outcomes.last().is_some_and(Result::is_err);
            self.answer(key, lane.ends.drain(..outcomes.len()), outcomes);
            !lane.ends.is_empty()
        });
        self.lanes = lanes;
        Some(match (has_more, self.lanes.is_empty()) {
            (true, _) => Duration::ZERO,
            (false, false) => POLL,
            (false, true) => POLL_WHILE_OPEN,
        })
    }

    /// The outcomes of a lane's first entries, up to one that has to wait.
    fn read_front(&mut self, lane: &mut LaneQueue, patience: Duration) -> Vec<Reading> {
        // The clock is read before the device is, so that only work which was unfinished after its
        // time was up is given up, however long this process has been stopped.
        let (now, mut outcomes) = (Instant::now(), Vec::new());
        let read = self.context.run_relaxed(|| {
            for end in lane.ends.iter_mut().take(PER_LANE_AND_PASS) {
                let outcome = match self.measure(end, now)? {
                    None if now < self.deadline(end, lane.progress) => break,
                    None => Err(Fault::Unfinished),
                    Some(anchored @ Measurement { placement_error: None, .. }) => {
                        lane.unanchored_since = None;
                        Ok(anchored)
                    }
                    Some(_) if now - *lane.unanchored_since.get_or_insert(now) < patience => {
                        self.look_ahead(&mut lane.ends);
                        break;
                    }
                    Some(bracketed) => Ok(bracketed),
                };
                lane.progress = if outcome.is_ok() { Some(now) } else { lane.progress };
                outcomes.push(outcome.map(|measurement| (measurement, self.distances(end))));
            }
            Ok(())
        });
        outcomes.extend(read.err().map(Err));
        outcomes
    }

    fn deadline(&self, own: &End, progress: Option<Instant>) -> Instant {
        let began = self.starts.get(&own.entry).and_then(StartMark::reached);
        own.timeout.deadline(own.end.mark.recorded, progress.max(began))
    }

    fn distances(&mut self, own: &End) -> Distances {
        let start_of = |entry| self.starts.get(&entry).map(|start| &start.mark);
        let marks = self.starts.get(&own.entry).and_then(|start| self.marks.get_mut(&start.owner));
        let events = &self.context.events;
        marks.map(|all| all.measure(events, own.entry, &own.end.mark, start_of)).unwrap_or_default()
    }

    fn measure(&mut self, own: &mut End, now: Instant) -> Result<Option<Measurement>, Fault> {
        let start = self.starts.get(&own.entry).ok_or(Fault::Released)?;
        self.reader.measure(start, &mut own.end, now)
    }

    /// Polls the entries behind one that waits for an anchor, so that their brackets stay narrow. A
    /// failure here happens again, and is reported, when its entry reaches the front.
    fn look_ahead(&mut self, ends: &mut VecDeque<End>) {
        let unseen = ends.iter_mut().filter(|own| !own.end.is_bracketed());
        for end in unseen.take(PER_LANE_AND_PASS) {
            if let Ok(None) = self.measure(end, Instant::now()) {
                break;
            }
        }
    }

    /// The events go back first, since an answer makes room for a new entry that will want them.
    fn answer(&mut self, lane: LaneKey, ends: impl Iterator<Item = End>, outcomes: Vec<Reading>) {
        let (mut used, mut replies) = (Vec::<Event>::new(), Vec::new());
        for (End { entry, end, reply, .. }, outcome) in ends.zip(&outcomes) {
            let start = self.remove_start(entry, outcome.is_ok());
            for mark in start.into_iter().chain(Rc::into_inner(end.mark)) {
                match outcome {
                    Err(Fault::Unfinished) => {
                        self.overdue.entry(lane).or_default().add(mark, &mut used)
                    }
                    _ => used.push(mark.event),
                }
            }
            replies.push((reply, entry));
        }
        self.context.events.give_back(used);
        for ((reply, entry), outcome) in replies.into_iter().zip(outcomes) {
            let (outcome, distances) = match outcome {
                Ok((measurement, distances)) => (Ok(measurement), Some(distances)),
                Err(fault) => (Err(fault), None),
            };
            // Whoever asked may have shut down since.
            _ = reply.send(Answer { entry, outcome, distances });
        }
    }

    fn place_old_starts(&mut self) -> Result<(), Fault> {
        let before = self.starts_placed_at;
        if before.elapsed() < PLACE_STARTS_AFTER {
            return Ok(());
        }
        self.starts_placed_at = Instant::now();
        let mut old = self.starts.values_mut().filter(|start| start.mark.recorded < before);
        old.try_for_each(|start| self.reader.place_early(start))
    }

    fn shed_events(&mut self) -> Option<Duration> {
        let events = &self.context.events;
        self.starts.shrink_to(STARTS_KEPT);
        if events.idle_count() < IDLE_EVENTS_KEPT + SHED_AT_ONCE {
            return None;
        }
        self.context.run_relaxed(|| events.destroy_idle(SHED_AT_ONCE)).ok()?;
        Some(POLL_WHILE_OPEN)
    }

    /// Gives up every entry, and destroys all that we made in the context.
    pub fn clear(&mut self) {
        let Context { driver, events, .. } = self.context;
        for (key, lane) in std::mem::take(&mut self.lanes) {
            let outcomes = vec![Err(Fault::Released); lane.ends.len()];
            self.answer(key, lane.ends.into_iter(), outcomes);
        }
        events.give_back(self.overdue.drain().flat_map(|(_, overdue)| overdue.into_events()));
        self.queries.clear();
        self.marks.drain().for_each(|(_, mut marks)| marks.release_last_end(events));
        events.give_back(self.starts.drain().map(|(_, start)| start.mark.event));
        let anchors = self.reader.take_anchors();
        if anchors.is_running() || events.idle_count() > 0 {
            // A context that has ended takes our events with it.
            _ = self.context.run_relaxed(|| {
                anchors.stop(driver, events);
                events.destroy_idle(usize::MAX)
            });
        }
    }
}
