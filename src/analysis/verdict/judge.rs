//! Keeps the latest records, and from time to time turns the older ones into evidence.

use std::sync::Arc;

use super::bounds::Bounds;
use super::evidence::Evidence;
use super::history::{History, Period};
use super::intervals::{Interval, Union, clip, length};
use super::lanes::{Edge, Lanes};
use super::occupancy::{self, Occupancy};
use super::path::{Path, Side, Spot};
use super::records::{CompletedStep, Entry, Record, Utilization};
use super::tally::{Column, Tally};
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
/// Untimed spans come in floods, so those that are this close are kept as one stretch of time.
const BLIND_GAP: f64 = 1e-3;
/// The steps of one weighing are summed in up to so many parts, for the history.
const MAX_PARTS: usize = 32;

#[derive(Default)]
pub struct Judge {
    /// Until a step has begun, the program is taken for a service.
    has_steps: bool,
    entries: Vec<Entry>,
    steps: Vec<CompletedStep>,
    blind: Union,
    utilization: Vec<Utilization>,
    sums: Sums,
    /// The last unbroken stretch of the time that is in the evidence, which ends where that does.
    weighed: Option<Interval>,
    /// Since then a stream has been in work that has no record yet.
    pub unseen_since: Option<f64>,
    /// Nothing before this counts.
    began: f64,
    /// How many records were kept from the last weighing.
    kept: usize,
}

/// What a weighing adds to.
#[derive(Clone, Default)]
struct Sums {
    evidence: Evidence,
    experience: Experience,
    history: History,
}

impl Judge {
    pub fn starting_at(began: f64) -> Self {
        Self { began, ..Self::default() }
    }

    /// From now on the verdict is about steps, and any reading of a service is dropped.
    pub fn expect_steps(&mut self) {
        if !std::mem::replace(&mut self.has_steps, true) {
            let is_partial = self.sums.evidence.is_partial;
            self.sums.evidence = Evidence { is_partial, ..Evidence::default() };
            self.weighed = None;
        }
    }

    /// The program has a CUDA stream, so it may be using a GPU even if no span says so.
    pub fn note_stream(&mut self) {
        self.sums.evidence.has_stream = true;
    }

    pub fn add(&mut self, record: Record) {
        match record {
            Record::Entry(entry) => self.entries.push(entry),
            Record::Step(step) if step.is_unfinished => {
                self.sums.evidence.steps_unfinished += 1;
                self.sums.evidence.seconds_left_out += step.seconds();
            }
            Record::Step(step) => self.steps.push(step),
            Record::Blind(time) => self.blind.add(time, BLIND_GAP),
            Record::Partial(time) => {
                self.sums.evidence.is_partial = true;
                self.add(Record::Blind(time));
            }
            Record::Utilization(sample) => self.utilization.push(sample),
        }
    }

    fn records(&self) -> usize {
        let blind = self.blind.intervals().len();
        self.entries.len() + self.steps.len() + blind + self.utilization.len()
    }

    /// Weighs the older records for good, if there are enough. `names` is by name id.
    pub fn weigh_if_due(&mut self, now: f64, paused: &Union, names: &[Arc<str>]) {
        let is_full = self.records() > MAX_ENTRIES;
        if self.records() < self.kept + WEIGHED_TOGETHER.max(self.kept) && !is_full {
            return;
        }
        let has_gpu_work = self.entries.iter().any(|entry| entry.device.is_some());
        let horizon = if has_gpu_work && !is_full { now - LATENESS } else { now };
        let mut sums = std::mem::take(&mut self.sums);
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
            if is_full {
                self.blind.add(unseen, 0.0);
            }
            let ends = self.entries.iter().map(Entry::end).filter(|&end| end <= horizon);
            let until = ends.reduce(f64::max).unwrap_or(horizon - LATENESS);
            let until = until.max(self.weighed.as_ref().map_or(0.0, |weighed| weighed.end));
            let judged = self.weigh_service(until, paused, names, &mut sums);
            self.forget(&judged, until, until);
        }
        self.sums = sums;
        if self.records() > MAX_ENTRIES / 4 * 3 && is_full {
            let since = self.entries.iter().map(|entry| entry.host.start).fold(now, f64::min);
            (self.entries, self.utilization) = Default::default();
            let since = self.blind.extent().map_or(since, |blind| blind.start.min(since));
            self.blind = std::iter::once(since..now).collect();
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
        self.blind = self.blind.intervals().filter(|blind| blind.end > entries_before).collect();
        self.utilization.retain(|sample| sample.period.end > until);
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
        let mut sums = self.sums.clone();
        if self.has_steps {
            self.steps.sort_by(|a, b| a.completed.total_cmp(&b.completed));
            self.weigh_steps(&self.steps, self.steps.len(), names, &mut sums);
        } else if let Some(end) =
            self.entries.iter().map(Entry::end).chain(quiet_at).reduce(f64::max)
        {
            self.weigh_service(end.min(self.unseen_since.unwrap_or(end)), paused, names, &mut sums);
        }
        Evidence { shift: sums.history.shift(), ..sums.evidence }
    }

    /// Adds the first `count` of `steps` to the evidence, and returns the time that was judged.
    fn weigh_steps(
        &self,
        steps: &[CompletedStep],
        count: usize,
        names: &[Arc<str>],
        Sums { evidence, experience, history }: &mut Sums,
    ) -> Union {
        let Some(last) = steps.last() else { return Union::default() };
        let per_part = (history.steps_per_period() as usize).max(count.div_ceil(MAX_PARTS));
        let per_part = per_part.next_multiple_of(STEPS_PER_WALK);
        let mut parts = self.judged_parts(&steps[..count], per_part, evidence);
        let judged = Union::from_iter(parts.iter().flat_map(|(time, _)| time.intervals()));
        let Some(whole) = judged.extent() else { return judged };

        let mut loop_threads = Vec::from_iter(steps.iter().filter_map(|step| step.thread));
        loop_threads.sort_unstable();
        loop_threads.dedup();
        let entries =
            Vec::from_iter(self.entries.iter().filter(|e| e.host.start <= last.completed));
        let lanes = Lanes::new(&entries, &loop_threads);
        let occupancy = Occupancy::new(&entries, &lanes);
        let waits = waits::find(&lanes, |_| true, experience);
        let part_at = |moment: f64| {
            steps[..count - 1].partition_point(|step| step.completed < moment) / per_part
        };
        let mut tallies = Vec::from_iter(parts.iter().map(|_| Tally::default()));
        for path in 0..2 {
            let walker = Path { lanes: &lanes, waits: &waits, follows_doubtful_waits: path == 1 };
            let mut from = whole.start;
            for first in (0..count).step_by(STEPS_PER_WALK) {
                let (next, tally) = (first + STEPS_PER_WALK, &mut tallies[first / per_part]);
                let until = if next < count { steps[next - 1].completed } else { whole.end };
                let (own, lead) =
                    (from..until, &steps[(next + STEPS_OF_LEAD).min(steps.len()) - 1]);
                let visit = |piece, spot, side| {
                    for time in judged.within(clip(&piece, &own)) {
                        let (all, hidden) = (length(&time), occupancy.hidden(time, side));
                        tally.add(spot, Column { path, side, is_hidden: true }, hidden);
                        tally.add(spot, Column { path, side, is_hidden: false }, all - hidden);
                    }
                };
                walker.walk(lead.last_lane, from..lead.completed.max(until), visit);
                from = from.max(until);
            }
            if path == 0 {
                walker.synchronisations(|waited, spot| {
                    tallies[part_at(waited.end)].add_waiting(spot, judged.seconds_within(waited));
                });
            }
        }
        Tally::scale_samples(&mut tallies);

        for sample in self.samples_of(&judged) {
            add_sample(&mut parts[part_at(sample.period.start)].1.evidence, sample);
        }
        for entry in entries.iter().filter(|entry| entry.end() > whole.start) {
            let first = &mut parts[part_at(entry.end())].1.first_step;
            *first = first.iter().chain(&entry.step).min().copied();
        }
        for ((time, mut period), tally) in parts.into_iter().zip(tallies) {
            occupancy.add_cards(&time, &mut period.evidence);
            occupancy.add_figures(&time, &mut period.evidence);
            tally.add_to(&mut period.evidence, names);
            period.evidence.has_stream = evidence.has_stream;
            evidence.append(&period.evidence);
            history.push(period);
        }
        judged
    }

    /// The time that can be judged of each `per_part` steps, with a period that counts them. The other
    /// steps are counted in `evidence`.
    fn judged_parts(
        &self,
        steps: &[CompletedStep],
        per_part: usize,
        evidence: &mut Evidence,
    ) -> Vec<(Union, Period)> {
        let mut follows_blind_step = false;
        let part = |steps: &[CompletedStep]| {
            let (mut windows, mut own) = (Vec::new(), Evidence::default());
            for step in steps {
                let is_blind = step.windows.iter().any(|time| self.blind.overlaps(time.clone()));
                // Work that was queued in one step may still be running in the next.
                if std::mem::replace(&mut follows_blind_step, is_blind) || is_blind || step.overlaps
                {
                    evidence.steps_left_out += 1;
                    evidence.seconds_left_out += step.seconds();
                } else {
                    own.steps += 1;
                    windows.extend(step.windows.iter().cloned());
                }
            }
            let time = Union::from_iter(windows);
            own.seconds = time.seconds();
            (time, Period { first_step: None, evidence: own })
        };
        steps.chunks(per_part).map(part).collect()
    }

    /// Adds the busiest GPU's time up to `until` to the evidence, and returns the time that was judged.
    fn weigh_service(
        &self,
        until: f64,
        paused: &Union,
        names: &[Arc<str>],
        Sums { evidence, experience, .. }: &mut Sums,
    ) -> Union {
        let mut entries = Vec::from_iter(self.entries.iter().filter(|e| e.host.start <= until));
        let first = entries.iter().map(|entry| entry.host.start).reduce(f64::min);
        let Some(from) = self.weighed.as_ref().map(|weighed| weighed.end).or(first) else {
            return Union::default();
        };
        let counted = Union::from_iter(paused.gaps(from.max(self.began)..until));
        let judged = counted.without(&self.blind);
        evidence.seconds_left_out += self.blind.seconds_shared_with(&counted);
        evidence.seconds += judged.seconds();
        self.samples_of(&judged).for_each(|sample| add_sample(evidence, sample));

        entries.retain(|entry| entry.device.is_some());
        let mut lanes = Lanes::new(&entries, &[]);
        let mut occupancy = Occupancy::new(&entries, &lanes);
        occupancy.add_cards(&judged, evidence);
        if evidence.cards.len() > 1 {
            let busiest = Bounds::new(evidence).busiest().map(|card| card.number);
            entries.retain(|entry| entry.device.as_ref().map(|d| d.ordinal) == busiest);
            lanes = Lanes::new(&entries, &[]);
            occupancy = Occupancy::new(&entries, &lanes);
        }
        occupancy.add_figures(&judged, evidence);

        let waits = waits::find(&lanes, Edge::is_on_stream, experience);
        let mut tally = Tally::default();
        for path in 0..2 {
            let wait = |index: usize| waits[index].filter(|w: &Wait| w.is_certain || path == 1);
            let mut add = |seconds, spot, side| {
                tally.add(spot, Column { path, side, is_hidden: false }, seconds);
            };
            let idle = occupancy::divide(&lanes, wait, &judged, &mut add);
            add(idle, Spot::BetweenSteps, Side::Host);
        }
        Tally::scale_samples(std::slice::from_mut(&mut tally));
        tally.add_to(evidence, names);
        judged
    }

    /// NVML's samples that can only be of judged time, whatever their lag.
    fn samples_of(&self, judged: &Union) -> impl Iterator<Item = &Utilization> {
        let so_far = self.with_earlier(judged);
        self.utilization.iter().filter(move |Utilization { period, .. }| {
            so_far.gaps(period.start - Utilization::LAG..period.end).next().is_none()
        })
    }
}

fn add_sample(evidence: &mut Evidence, sample: &Utilization) {
    let card = evidence.cards.entry(sample.ordinal).or_default();
    let work = sample.fraction * length(&sample.period);
    card.sampled += length(&sample.period);
    card.work += work;
    card.shared_work += if sample.has_other_process { work } else { 0.0 };
}
