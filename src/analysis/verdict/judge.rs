//! Keeps the latest records, and from time to time turns the older ones into evidence.

use std::sync::Arc;

use foldhash::HashMap;

use super::evidence::{Evidence, Spent};
use super::intervals::{Interval, Union, clip, length};
use super::lanes::{Edge, Lanes};
use super::occupancy;
use super::path::{Path, Side, Spot};
use super::records::{CompletedStep, Entry, Record};
use super::waits::{self, Experience, Wait};

/// Records are weighed once there are this many new ones. Waits show only across many steps.
const WEIGHED_TOGETHER: usize = 4096;
const FEWEST_STEPS: usize = 16;
/// With more entries than this, whatever cannot be weighed yet is left out.
const MAX_ENTRIES: usize = 1 << 17;
/// The path is picked up afresh for every few steps, so that one mistaken wait does not send all of
/// it along a background thread. It starts some steps later, because the last work of a step is
/// often hidden behind the next.
const STEPS_PER_WALK: usize = 4;
const STEPS_OF_LEAD: usize = 2;
/// Another thread's entries may come this much later than a step that they ended before.
const LATENESS: f64 = 0.1;
/// NVML's utilisation is over a period of up to a second, which may have ended a second ago.
const UTILIZATION_LAG: f64 = 2.0;

#[derive(Default)]
pub struct Judge {
    /// Until a step has begun, the program is taken for a service.
    has_steps: bool,
    entries: Vec<Entry>,
    steps: Vec<CompletedStep>,
    blind: Vec<Interval>,
    utilization: Vec<(f64, f64)>,
    evidence: Evidence,
    experience: Experience,
    /// The last unbroken stretch of the time that is in the evidence, which ends where that does.
    weighed: Option<Interval>,
    /// Since then a stream has been in work that has no record yet.
    pub unseen_since: Option<f64>,
    /// Nothing before this counts.
    began: f64,
    /// How many records were kept from the last weighing.
    kept: usize,
}

/// The time of each spot in one weighing.
#[derive(Default)]
struct SpotTimes(HashMap<Spot, Spent>);

impl Judge {
    pub fn starting_at(began: f64) -> Self {
        Self { began, ..Self::default() }
    }

    /// From now on the verdict is about steps, and any reading of a service is dropped.
    pub fn expect_steps(&mut self) {
        if !std::mem::replace(&mut self.has_steps, true) {
            let is_partial = self.evidence.is_partial;
            (self.evidence, self.weighed) = (Evidence { is_partial, ..Evidence::default() }, None);
        }
    }

    pub fn add(&mut self, record: Record) {
        match record {
            Record::Entry(entry) => self.entries.push(entry),
            Record::Step(step) if step.is_unfinished => {
                self.evidence.steps_unfinished += 1;
                self.evidence.seconds_left_out += step.windows.iter().map(length).sum::<f64>();
            }
            Record::Step(step) => self.steps.push(step),
            // Untimed spans come in floods.
            Record::Blind(blind) => match self.blind.last_mut() {
                Some(last)
                    if blind.start.max(last.start) < blind.end.min(last.end) + LATENESS / 100.0 =>
                {
                    *last = last.start.min(blind.start)..last.end.max(blind.end);
                }
                _ => self.blind.push(blind),
            },
            Record::Partial(time) => {
                self.evidence.is_partial = true;
                self.add(Record::Blind(time));
            }
            Record::Utilization { at, fraction } => self.utilization.push((at, fraction)),
        }
    }

    fn records(&self) -> usize {
        self.entries.len() + self.steps.len() + self.blind.len() + self.utilization.len()
    }

    /// Weighs the older records for good, if there are enough. `names` is by name id.
    pub fn weigh_if_due(&mut self, now: f64, paused: &Union, names: &[Arc<str>]) {
        let is_full = self.records() > MAX_ENTRIES;
        if self.records() < self.kept + WEIGHED_TOGETHER.max(self.kept) && !is_full {
            return;
        }
        let has_gpu_work = self.entries.iter().any(|entry| entry.device.is_some());
        let horizon = if has_gpu_work && !is_full { now - LATENESS } else { now };
        let mut sums = (std::mem::take(&mut self.evidence), std::mem::take(&mut self.experience));
        if self.has_steps {
            self.steps.sort_by(|a, b| a.completed.total_cmp(&b.completed));
            let known = self.steps.partition_point(|step| step.completed <= horizon);
            let count = if is_full { known } else { known.saturating_sub(STEPS_OF_LEAD) };
            if count >= if is_full { 1 } else { FEWEST_STEPS } {
                let judged = self.weigh_steps(&self.steps[..known], count, names, &mut sums);
                // The step before is kept in sight, since the next one's first pieces begin in it.
                let (kept_from, until) = (
                    self.steps[count.saturating_sub(2)].completed,
                    self.steps[count - 1].completed,
                );
                self.steps.drain(..count);
                self.forget(&judged, if is_full { until } else { kept_from }, until);
            }
        } else {
            let unseen = self.unseen_since.unwrap_or(now)..now;
            let horizon = if is_full { horizon } else { horizon.min(unseen.start) };
            self.blind.extend((is_full && !unseen.is_empty()).then_some(unseen));
            let ends = self.entries.iter().map(Entry::end).filter(|&end| end <= horizon);
            let until = ends.reduce(f64::max).unwrap_or(horizon - LATENESS);
            let until = until.max(self.weighed.as_ref().map_or(0.0, |weighed| weighed.end));
            let judged = self.weigh_service(until, paused, names, &mut sums);
            self.forget(&judged, until, until);
        }
        (self.evidence, self.experience) = sums;
        if self.records() > MAX_ENTRIES / 4 * 3 && is_full {
            let since = self.entries.iter().map(|entry| entry.host.start).fold(now, f64::min);
            (self.entries, self.utilization) = Default::default();
            let since = self.blind.drain(..).map(|blind| blind.start).fold(since, f64::min);
            self.blind.push(since..now);
        }
        self.kept = self.records();
        self.entries.shrink_to(2 * (self.kept + WEIGHED_TOGETHER));
    }

    fn forget(&mut self, judged: &Union, entries_before: f64, until: f64) {
        self.weighed = match self.with_earlier(judged).intervals().next_back() {
            Some(last) if last.end >= until => Some(last),
            last => last.map(|_| until..until).or(self.weighed.take().map(|_| until..until)),
        };
        self.entries.retain(|entry| entry.end() > entries_before);
        self.blind.retain(|blind| blind.end > entries_before);
        self.utilization.retain(|&(at, _)| at > until);
    }

    fn with_earlier(&self, judged: &Union) -> Union {
        self.weighed.clone().into_iter().chain(judged.intervals()).collect()
    }

    /// All that is known. A service's GPU is known to have had no other timed work before `quiet_at`.
    pub fn evidence(
        &mut self,
        quiet_at: Option<f64>,
        paused: &Union,
        names: &[Arc<str>],
    ) -> Evidence {
        let mut sums = (self.evidence.clone(), self.experience.clone());
        if self.has_steps {
            self.steps.sort_by(|a, b| a.completed.total_cmp(&b.completed));
            self.weigh_steps(&self.steps, self.steps.len(), names, &mut sums);
        } else if let Some(end) =
            self.entries.iter().map(Entry::end).chain(quiet_at).reduce(f64::max)
        {
            self.weigh_service(end.min(self.unseen_since.unwrap_or(end)), paused, names, &mut sums);
        }
        sums.0
    }

    /// Adds the first `count` of `steps` to the evidence, and returns the time that was judged.
    fn weigh_steps(
        &self,
        steps: &[CompletedStep],
        count: usize,
        names: &[Arc<str>],
        (evidence, experience): &mut (Evidence, Experience),
    ) -> Union {
        let Some(last) = steps.last() else { return Union::default() };
        let (blind, mut windows) = (Union::from_iter(self.blind.iter().cloned()), Vec::new());
        let mut follows_blind_step = false;
        for step in &steps[..count] {
            let is_blind = step.windows.iter().any(|w| blind.within(w.clone()).next().is_some());
            // Work that was queued in one step may still be running in the next.
            if std::mem::replace(&mut follows_blind_step, is_blind) || is_blind || step.overlaps {
                evidence.steps_left_out += 1;
                evidence.seconds_left_out += step.windows.iter().map(length).sum::<f64>();
            } else {
                evidence.steps += 1;
                windows.extend(step.windows.iter().cloned());
            }
        }
        let judged = Union::from_iter(windows);
        let (Some(start), Some(end)) = (judged.intervals().next(), judged.intervals().next_back())
        else {
            return judged;
        };

        let mut loop_threads = Vec::from_iter(steps.iter().filter_map(|step| step.thread));
        loop_threads.sort_unstable();
        loop_threads.dedup();
        let entries =
            Vec::from_iter(self.entries.iter().filter(|e| e.host.start <= last.completed));
        let lanes = Lanes::new(&entries, &loop_threads);
        let (waits, mut times) = (waits::find(&lanes, |_| true, experience), SpotTimes::default());
        for reading in 0..2 {
            let path = Path { lanes: &lanes, waits: &waits, follows_doubtful_waits: reading == 1 };
            let mut from = start.start;
            for next in (STEPS_PER_WALK..count + STEPS_PER_WALK).step_by(STEPS_PER_WALK) {
                let until = if next < count { steps[next - 1].completed } else { end.end };
                let (own, lead) =
                    (from..until, &steps[(next + STEPS_OF_LEAD).min(steps.len()) - 1]);
                path.walk(lead.last_lane, from..lead.completed.max(until), |piece, spot, side| {
                    times.add(reading, judged.seconds_within(clip(&piece, &own)), spot, side);
                });
                from = from.max(until);
            }
            if reading == 0 {
                path.synchronisations(|waited, spot| {
                    times.0.entry(spot).or_default().waiting += judged.seconds_within(waited);
                });
            }
        }
        self.add_rest(&entries, &lanes, &judged, evidence);
        times.add_to(evidence, names);
        judged
    }

    /// Adds the busiest GPU's time up to `until` to the evidence, and returns the time that was judged.
    fn weigh_service(
        &self,
        until: f64,
        paused: &Union,
        names: &[Arc<str>],
        (evidence, experience): &mut (Evidence, Experience),
    ) -> Union {
        let mut entries = Vec::from_iter(self.entries.iter().filter(|e| e.host.start <= until));
        let first = entries.iter().map(|entry| entry.host.start).reduce(f64::min);
        let Some(from) = self.weighed.as_ref().map(|weighed| weighed.end).or(first) else {
            return Union::default();
        };
        let window = from.max(self.began)..until;
        let busiest = occupancy::busiest_device(&entries, &window);
        entries.retain(|entry| entry.device.as_ref().is_some_and(|d| Some(d.ordinal) == busiest));

        let counted = Union::from_iter(paused.gaps(window));
        let blind = Union::from_iter(self.blind.iter().cloned());
        let judged = Union::from_iter(counted.intervals().flat_map(|part| blind.gaps(part)));
        evidence.seconds_left_out += blind.seconds_shared_with(&counted);

        let lanes = Lanes::new(&entries, &[]);
        let (waits, mut times) =
            (waits::find(&lanes, Edge::is_on_stream, experience), SpotTimes::default());
        for reading in 0..2 {
            let wait = |index: usize| waits[index].filter(|w: &Wait| w.is_certain || reading == 1);
            let idle = occupancy::divide(&lanes, wait, &judged, |seconds, spot, side| {
                times.add(reading, seconds, spot, side);
            });
            times.add(reading, idle, Spot::BetweenSteps, Side::Host);
        }
        self.add_rest(&entries, &lanes, &judged, evidence);
        times.add_to(evidence, names);
        judged
    }

    /// Adds the figures that steps and services have in common.
    fn add_rest(&self, entries: &[&Entry], lanes: &Lanes, judged: &Union, evidence: &mut Evidence) {
        evidence.seconds += judged.seconds();
        occupancy::add_figures(entries, lanes, judged, evidence);
        let so_far = self.with_earlier(judged);
        for &(at, fraction) in &self.utilization {
            if so_far.gaps(at - UTILIZATION_LAG..at).next().is_none() {
                evidence.utilization.add(fraction);
            }
        }
    }
}

impl SpotTimes {
    fn add(&mut self, reading: usize, seconds: f64, spot: Spot, side: Side) {
        if seconds > 0.0 {
            let sides = &mut self.0.entry(spot).or_default().path[reading];
            match side {
                Side::Gpu => sides.gpu += seconds,
                Side::Host => sides.host += seconds,
                Side::Paced => sides.paced += seconds,
            }
        }
    }

    fn add_to(self, evidence: &mut Evidence, names: &[Arc<str>]) {
        for (spot, spent) in self.0 {
            let sum = match spot {
                Spot::Timer(id) => {
                    evidence.timers.entry(names[id.index()].to_string()).or_default()
                }
                Spot::BetweenSteps => &mut evidence.between_steps,
                Spot::OutsideSpans => &mut evidence.outside_spans,
            };
            sum.merge(&spent);
        }
    }
}
