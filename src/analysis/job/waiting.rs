//! How long the ranks wait for each other, and how much of that stragglers and varying work explain.

use serde::Serialize;

use super::Straggler;
use super::lineup::Lineup;
use super::phases::{Phase, SMALLEST_SHARE};
use crate::analysis::collectives::WaitHint;

/// A rank's longest wait is often that for the others to start, so it counts only from this
/// fraction of the job's time.
const ONE_LONG_WAIT: f64 = 0.25;

/// The time that a [`Job`](crate::Job)'s ranks spend waiting for each other. Times are seconds for
/// each step, or for the whole run if it has no steps. In a pipeline it is the waiting among the ranks of one
/// stage: that of the worst straggler, or else the one that waits most.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Waiting {
    /// The timers that they wait in. It is empty if they wait outside any timer.
    pub phases: Vec<String>,
    /// The longest that a rank waits, beyond what the quickest span of those timers takes.
    pub seconds: f64,
    /// The part of that which comes from work that varies by step, so that a different rank is last each
    /// time. It is 0 if that is under 5% of a step, or if there is a straggler.
    pub varying: f64,
    /// The timers that vary so, the most first.
    pub varying_phases: Vec<String>,
    /// The part which neither that nor a straggler's delay accounts for.
    pub unexplained: f64,
    /// The length of a step.
    pub step: f64,
    /// The rank that waits least, if that is by more than noise. It is the last to arrive.
    pub last_rank: Option<u32>,
}

impl Waiting {
    /// Returns `None` if ranks wait for too little of a step to matter.
    pub(super) fn of(lineup: &Lineup<'_>, stragglers: &[Straggler]) -> Option<Self> {
        let (step, ranks) = (lineup.step, 0..lineup.ranks.len());
        let explained = stragglers.first().map_or(0.0, |worst| worst.cost * step);
        let worst =
            stragglers.first().and_then(|s| lineup.ranks.iter().position(|r| r.rank == s.rank));
        let phases = waiting_phases(lineup, worst, explained);

        let longest = |index: usize| phases.iter().map(|p| p.longest[index]).fold(0.0, f64::max);
        let counts_longest = ranks.clone().any(|index| longest(index) >= ONE_LONG_WAIT * step);
        let waited = |index: usize| -> f64 {
            let beyond_floor = |phase: &&Phase<'_>| Some(phase.times[index]?.seconds - phase.floor);
            let usual: f64 = phases.iter().filter_map(beyond_floor).map(|s| s.max(0.0)).sum();
            usual + if counts_longest { longest(index) } else { 0.0 }
        };
        let mut by_wait = Vec::from_iter(ranks.map(|index| (waited(index), index)));
        by_wait.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (&(least, last), &(most, _)) = (by_wait.first()?, by_wait.last()?);
        let seconds = if phases.is_empty() { explained } else { most.min(step) };
        let usual = by_wait[(by_wait.len() - 1) / 2].0.min(step);
        let (varying, varying_phases) = varying_work(lineup, usual, least)
            .filter(|_| stragglers.is_empty())
            .unwrap_or_default();
        let is_alone = by_wait.get(1).is_some_and(|next| next.0 - least - varying >= seconds / 2.0);
        (seconds >= SMALLEST_SHARE * step && lineup.ranks.len() > 1).then(|| Self {
            phases: phases.iter().map(|phase| phase.name.into()).collect(),
            seconds,
            varying,
            varying_phases,
            unexplained: (seconds - explained - varying).max(0.0),
            step,
            last_rank: is_alone.then(|| lineup.ranks[last].rank),
        })
    }
}

/// How much of the median rank's `usual` waiting is for work that varies by step, and in which phases.
/// `least` is the waiting of the rank that waits least.
fn varying_work(lineup: &Lineup<'_>, usual: f64, least: f64) -> Option<(f64, Vec<String>)> {
    let run = &lineup.ranks.first()?.summary;
    let work = lineup.phases.iter().filter(|phase| phase.is_work());
    let mut varying = Vec::from_iter(work.map(|phase| (phase.variation(run), phase)));
    varying.sort_by(|a, b| b.0.total_cmp(&a.0));
    // On average, the largest of n normal values is at most √(2 ln n) standard deviations above their mean.
    let deviation: f64 = varying.iter().map(|(deviation, _)| deviation).sum();
    let seconds = usual.min(deviation * (2.0 * (lineup.ranks.len() as f64).ln()).sqrt());
    // If work varies on all ranks together, nobody waits for that, and a slow rank never waits at all.
    let all_wait = least >= seconds / 10.0;
    let most = varying.first()?.0;
    let names = varying.iter().filter(|(own, _)| *own >= most / 4.0).map(|(_, p)| p.name.into());
    (seconds >= (SMALLEST_SHARE * lineup.step).max(usual / 2.0) && all_wait)
        .then(|| (seconds, names.collect()))
}

/// The collectives, unless the waiting is elsewhere: where the `worst` rank makes up its delay, or in
/// timers whose names suggest it.
fn waiting_phases<'a>(
    lineup: &'a Lineup<'a>,
    worst: Option<usize>,
    delay: f64,
) -> Vec<&'a Phase<'a>> {
    let has_waiting = |phase: &&Phase<'_>| {
        let mut times = phase.times.iter().zip(&phase.longest);
        times.any(|(time, longest)| {
            time.is_some_and(|t| t.seconds + longest - phase.floor >= lineup.step / 100.0)
        })
    };
    let mut collectives: Vec<&Phase<'_>> = Vec::new();
    for phase in lineup.with_hint(WaitHint::Collective).filter(has_waiting) {
        if !collectives.iter().any(|other| hold_the_same_wait(phase, other, lineup.step)) {
            collectives.push(phase);
        }
    }
    if let Some(worst) = worst {
        let is_mirrored = |shortfall: f64| shortfall >= delay / 2.0;
        let shortfall = |phase: &Phase<'_>| phase.most() - phase.seconds(worst);
        if is_mirrored(collectives.iter().map(|phase| shortfall(phase)).sum()) {
            return collectives;
        }
        let mirrors = lineup.phases.iter().filter(|phase| is_mirrored(phase.shortfall(worst)));
        return Vec::from_iter(mirrors.max_by_key(|phase| phase.hint));
    }
    if !collectives.is_empty() {
        return collectives;
    }
    let beyond_floor = |phase: &Phase<'_>| phase.upper_median - phase.floor;
    Vec::from_iter(
        lineup
            .phases
            .iter()
            .filter(|phase| phase.is_wait())
            .max_by(|a, b| beyond_floor(a).total_cmp(&beyond_floor(b))),
    )
}

/// One phase is inside the other if, on every rank, they are as far above their floors.
fn hold_the_same_wait(one: &Phase<'_>, other: &Phase<'_>, step: f64) -> bool {
    one.times.iter().zip(&other.times).all(|(own, theirs)| {
        let difference =
            own.zip(*theirs).map(|(a, b)| (a.seconds - one.floor) - (b.seconds - other.floor));
        difference.is_none_or(|difference| difference.abs() < step / 200.0)
    })
}
