//! Keeps the evidence of a run in a few periods, to find when its bottleneck last changed.

use super::bounds::Bounds;
use super::evidence::{Bound, Evidence, Shift, Spent};
use super::finding::{self, Place};

/// With more periods than this, each two become one.
const MAX_PERIODS: usize = 32;
/// No period has fewer steps, and a stretch of fewer periods is taken for a hiccup.
const SHORTEST_PERIOD: u64 = 4;
const FEWEST_PERIODS: usize = 2;
/// One of the two bottlenecks must have gained or lost so much of the time.
const LEAST_CHANGE: f64 = 0.25;
/// The steps must have become so many times slower or faster, and more so if their old cause was unclear.
/// Two causes that are level take turns by chance, and that changes no step's time.
const LEAST_RATIO: f64 = 1.2;
const LEAST_RATIO_IF_UNCLEAR: f64 = 1.5;

#[derive(Clone)]
pub struct Period {
    /// The user's number for its first step.
    pub first_step: Option<i64>,
    pub evidence: Evidence,
}

#[derive(Clone, Default)]
pub struct History {
    periods: Vec<Period>,
    halvings: u32,
}

/// A period's largest place, and whether most of that was certainly on the GPU.
type Leader<'a> = (Place<'a>, bool);

impl History {
    pub fn steps_per_period(&self) -> u64 {
        SHORTEST_PERIOD << self.halvings
    }

    pub fn push(&mut self, period: Period) {
        let length = self.steps_per_period();
        match self.periods.last_mut() {
            _ if period.evidence.seconds <= 0.0 => {}
            Some(last) if last.evidence.steps < length => last.evidence.append(&period.evidence),
            _ => self.periods.push(period),
        }
        if self.periods.len() > MAX_PERIODS {
            self.periods = self.periods.chunks(2).map(joined).collect();
            self.halvings += 1;
        }
    }

    /// The last time that one lasting bottleneck gave way to another.
    pub fn shift(&self) -> Option<Shift> {
        let leaders = Vec::from_iter(self.periods.iter().map(|period| leader(&period.evidence)));
        let (mut stretches, mut next) = (Vec::<(Leader<'_>, std::ops::Range<usize>)>::new(), 0);
        for alike in leaders.chunk_by(|a, b| a == b) {
            let own = next..next + alike.len();
            next = own.end;
            match stretches.last_mut() {
                Some((leader, range)) if *leader == alike[0] => range.end = own.end,
                _ if own.len() >= FEWEST_PERIODS => stretches.push((alike[0], own)),
                _ => {}
            }
        }
        let [.., (_, before), (_, after)] = &stretches[..] else { return None };
        // Leaders that take turns, as a checkpoint does with the steps between, are no change.
        let is_pure = |range: &std::ops::Range<usize>| {
            let own = leaders[range.clone()].iter().filter(|&&own| own == leaders[range.start]);
            own.count() * 5 >= range.len() * 4
        };
        let (before, after) = (before.start..after.start, after.start..leaders.len());
        let [old, new] = [&before, &after].map(|range| leaders[range.start]);
        let is_new = !leaders[before.start.saturating_sub(FEWEST_PERIODS)..after.start]
            .contains(&new)
            || after.len() > 2 * FEWEST_PERIODS;
        if !(is_pure(&before) && is_pure(&after) && is_new) {
            return None;
        }

        let seconds = self.periods[..after.start].iter().map(|p| p.evidence.seconds).sum();
        let (before, Period { first_step: step, evidence: after }) =
            (joined(&self.periods[before]).evidence, joined(&self.periods[after]));
        let change = |leader| (share(&before, leader) - share(&after, leader)).abs();
        let [(bound_before, span_before), (bound, span)] = [&before, &after].map(named);
        let [step_time_before, step_time] = [&before, &after].map(|e| e.seconds / e.steps as f64);
        let ratio =
            if bound_before == Bound::Unclear { LEAST_RATIO_IF_UNCLEAR } else { LEAST_RATIO };
        let is_real = bound != Bound::Unclear
            && (bound_before, &span_before) != (bound, &span)
            && change(old).max(change(new)) >= LEAST_CHANGE
            && step_time.max(step_time_before) >= ratio * step_time.min(step_time_before);
        is_real.then_some(Shift {
            step,
            seconds,
            bound,
            span,
            step_time,
            bound_before,
            span_before,
            step_time_before,
        })
    }
}

fn joined(periods: &[Period]) -> Period {
    let mut all = periods[0].clone();
    periods[1..].iter().for_each(|later| all.evidence.append(&later.evidence));
    all
}

fn on_side(spent: &Spent, is_on_gpu: bool) -> f64 {
    if is_on_gpu { spent.path[0].gpu } else { spent.path[0].host + spent.path[0].paced }
}

fn leader(evidence: &Evidence) -> Leader<'_> {
    let [host, gpu] = [false, true].map(|side| finding::most(evidence, |s| on_side(s, side)));
    if gpu.1 > host.1 { (gpu.0, true) } else { (host.0, false) }
}

fn share(evidence: &Evidence, (place, is_on_gpu): Leader<'_>) -> f64 {
    finding::spent_in(evidence, place).map_or(0.0, |s| on_side(s, is_on_gpu)) / evidence.seconds
}

fn named(evidence: &Evidence) -> (Bound, Option<String>) {
    let finding = finding::find(&Bounds::new(evidence));
    let place = finding.place().filter(|_| finding.bound() != Bound::Unclear);
    (finding.bound(), place.and_then(Place::timer))
}
