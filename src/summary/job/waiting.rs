//! How long the ranks wait for each other, and how much of that the stragglers explain.

use serde::Serialize;

use super::phases::{Phase, SMALLEST_SHARE};
use super::stragglers::{Lineup, Straggler};
use crate::base::WaitHint;

/// The time that a [`Job`](crate::Job)'s ranks spend waiting for each other. Times are seconds for
/// each step, or for the whole run if it has no steps.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Waiting {
    /// The timers that they wait in. It is empty if they wait outside any timer.
    pub phases: Vec<String>,
    /// The longest that a rank waits, beyond what the quickest span of those timers takes.
    pub seconds: f64,
    /// The part of that which no straggler's delay accounts for.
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
        let explained = stragglers.first().map_or(0.0, |worst| worst.seconds - worst.typical);
        let worst =
            stragglers.first().and_then(|s| lineup.ranks.iter().position(|r| r.rank == s.rank));
        let phases = waiting_phases(lineup, worst, explained);

        let waited = |index: usize| -> f64 {
            let beyond_floor = |phase: &&Phase<'_>| Some(phase.times[index]?.seconds - phase.floor);
            phases.iter().filter_map(beyond_floor).map(|seconds| seconds.max(0.0)).sum()
        };
        let mut by_wait = Vec::from_iter(ranks.map(|index| (waited(index), index)));
        by_wait.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (&(least, last), &(most, _)) = (by_wait.first()?, by_wait.last()?);
        let seconds = if phases.is_empty() { explained } else { most.min(step) };
        let is_alone = by_wait.get(1).is_some_and(|next| next.0 - least >= seconds / 2.0);
        (seconds >= SMALLEST_SHARE * step && lineup.ranks.len() > 1).then(|| Self {
            phases: phases.iter().map(|phase| phase.name.into()).collect(),
            seconds,
            unexplained: (seconds - explained).max(0.0),
            step,
            last_rank: is_alone.then(|| lineup.ranks[last].rank),
        })
    }
}

/// The collectives, unless the waiting is elsewhere: where the `worst` rank makes up its delay, or in
/// timers whose names suggest it.
fn waiting_phases<'a>(lineup: &Lineup<'a>, worst: Option<usize>, delay: f64) -> Vec<&'a Phase<'a>> {
    let named = |hint| lineup.phases.iter().filter(move |phase| phase.hint == hint);
    let collectives = Vec::from_iter(named(WaitHint::Collective).filter(|phase| {
        phase.times.iter().flatten().any(|time| time.seconds - phase.floor >= lineup.step / 100.0)
    }));
    if let Some(worst) = worst {
        let is_mirrored = |shortfall: f64| shortfall >= delay / 2.0;
        let most_of =
            |phase: &Phase<'_>| phase.times.iter().flatten().map(|t| t.seconds).fold(0.0, f64::max);
        let shortfall =
            |phase: &Phase<'_>| most_of(phase) - phase.times[worst].map_or(0.0, |t| t.seconds);
        if is_mirrored(collectives.iter().map(|phase| shortfall(phase)).sum()) {
            return collectives;
        }
        let mirrors = lineup.phases.iter().filter(|phase| is_mirrored(phase.shortfall(worst)));
        return Vec::from_iter(mirrors.max_by_key(|phase| phase.hint));
    }
    if !collectives.is_empty() {
        return collectives;
    }
    // A wait for this rank's own GPU is as long in every step, and so is all floor.
    let beyond_floor = |phase: &Phase<'_>| phase.upper_median - phase.floor;
    Vec::from_iter(named(WaitHint::Weak).max_by(|a, b| beyond_floor(a).total_cmp(&beyond_floor(b))))
}
