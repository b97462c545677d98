//! Compares the stages of a pipeline with each other.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Straggler;
use super::lineup::Lineup;
use super::phases::{NOTABLE_SHARE, Phase, SEVERAL_CALLS, SMALLEST_SHARE};
use crate::analysis::collectives::WaitHint;
use crate::analysis::noise::SIGNIFICANCE;

/// The stages of a pipeline that have more work than the others, and so set its pace. Times are seconds for
/// each step, on a stage's median rank.
///
/// A stage's work is the self time of its timers that are no waits. Where most of that is in timers that
/// run for each microbatch, only those count: one that runs once a step, such as the optimizer's, often
/// holds a wait for the pipeline to drain. A stage is slow if it exceeds the mean of the stages by 5% of a
/// step and by 4 standard errors, and also waits less than the usual stage.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Imbalance {
    /// The slow stages, as indices into [`Job::stages`](crate::Job::stages).
    pub stages: Vec<usize>,
    /// The timers in which the slowest has its extra work, the most first.
    pub phases: Vec<String>,
    /// The slowest stage's work.
    pub seconds: f64,
    /// That of the median of the stages that are not slow.
    pub typical: f64,
    /// The slowest stage's work beyond the mean of all, as a fraction of a step. An even split of the work
    /// would gain about that.
    pub score: f64,
}

/// The figures of one stage's median rank.
struct Load<'a> {
    by_phase: BTreeMap<&'a str, f64>,
    work: f64,
    error: f64,
    waiting: f64,
}

impl<'a> Load<'a> {
    fn of(stage: &Lineup<'a>, slow: &BTreeSet<u32>, counts: impl Fn(&Phase<'_>) -> bool) -> Self {
        let phases = || stage.phases.iter().filter(|phase| phase.is_work() && counts(phase));
        let own = |phase: &Phase<'_>, index: usize| phase.self_seconds(index, stage.ranks[index]);
        let healthy = (0..stage.ranks.len()).filter(|&i| !slow.contains(&stage.ranks[i].rank));
        let mut by_work = Vec::from_iter(healthy.map(|i| (phases().map(|p| own(p, i)).sum(), i)));
        by_work.sort_by(|a, b| f64::total_cmp(&a.0, &b.0));
        let (work, index) =
            by_work.get(by_work.len().saturating_sub(1) / 2).copied().unwrap_or_default();
        Self {
            by_phase: phases().map(|phase| (phase.name, own(phase, index))).collect(),
            work,
            error: phases().map(|phase| phase.usual_error).sum(),
            waiting: stage.with_hint(WaitHint::Collective).map(|wait| wait.seconds(index)).sum(),
        }
    }

    /// The phases that have a good part of its work beyond that of `usual`, the most first.
    fn phases_beyond(&self, usual: &Self) -> Vec<String> {
        let excess = |name: &str| self.by_phase[name] - usual.by_phase.get(name).unwrap_or(&0.0);
        let mut names = Vec::from_iter(self.by_phase.keys().copied());
        names.sort_by(|a, b| excess(b).total_cmp(&excess(a)));
        let least = names.first().map_or(0.0, |most| excess(most) / 4.0);
        names.into_iter().filter(|name| excess(name) >= least).map(String::from).collect()
    }
}

impl Imbalance {
    /// The error has the phases in which stages differ, if those may as well be waits.
    pub(super) fn of(
        stages: &[Lineup<'_>],
        stragglers: &[Straggler],
    ) -> Result<Option<Self>, Vec<String>> {
        let [Lineup { step, .. }, _, ..] = stages else { return Ok(None) };
        let slow_ranks = BTreeSet::from_iter(stragglers.iter().map(|slow| slow.rank));
        let loads = |counts: &dyn Fn(&Phase<'_>) -> bool| {
            Vec::from_iter(stages.iter().map(|stage| Load::of(stage, &slow_ranks, counts)))
        };
        let mean =
            |loads: &[Load<'_>]| loads.iter().map(|l| l.work).sum::<f64>() / stages.len() as f64;
        let mut counted = loads(&|phase| phase.calls >= SEVERAL_CALLS);
        let mut left_out = loads(&|phase| phase.calls < SEVERAL_CALLS);
        if left_out.iter().all(|once| once.work > mean(&counted)) {
            (counted, left_out) = (loads(&|_| true), Vec::new());
        }

        let mean = mean(&counted);
        let is_slow = |load: &Load<'_>| {
            load.work - mean > (SMALLEST_SHARE * step).max(SIGNIFICANCE * load.error)
        };
        let (slow, rest): (Vec<_>, Vec<_>) =
            by_work(&counted).into_iter().partition(|l| is_slow(l));
        if let Some((slowest, usual)) = slow.last().zip(rest.get(rest.len().saturating_sub(1) / 2))
        {
            let phases = slowest.phases_beyond(usual);
            // Work that overlaps other work, on the host or on another stream, holds nobody up.
            if usual.waiting > 0.0
                && usual.waiting - slowest.waiting < (slowest.work - usual.work) / 4.0
            {
                return Err(phases);
            }
            return Ok(Some(Self {
                stages: (0..stages.len()).filter(|&stage| is_slow(&counted[stage])).collect(),
                phases,
                seconds: slowest.work,
                typical: usual.work,
                score: (slowest.work - mean) / step,
            }));
        }
        match by_work(&left_out)[..] {
            [least, .., most] if most.work - least.work >= NOTABLE_SHARE * step => {
                Err(most.phases_beyond(least))
            }
            _ => Ok(None),
        }
    }
}

fn by_work<'a, 'b>(loads: &'b [Load<'a>]) -> Vec<&'b Load<'a>> {
    let mut sorted = Vec::from_iter(loads);
    sorted.sort_by(|a, b| a.work.total_cmp(&b.work));
    sorted
}
