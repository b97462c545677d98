//! Which ranks are in which stage of a pipeline.

use std::collections::{BTreeMap, BTreeSet};

use super::RankSummary;
use super::phases::columns;
use crate::analysis::collectives::is_transfer;

/// Each stage's ranks, in order. A job that is no pipeline has one stage.
pub type Stages<'a> = Vec<Vec<&'a RankSummary>>;

/// What the user has said of a job's stages.
#[derive(Default)]
pub struct Layout {
    /// The stage of each rank that was listed.
    pub listed: BTreeMap<u32, usize>,
    pub lists: usize,
    pub count: Option<u32>,
}

impl Layout {
    pub fn stages<'a>(&self, ranks: &[&'a RankSummary], world_size: u64) -> Stages<'a> {
        if self.lists > 0 {
            grouped(ranks, |rank| self.listed.get(&rank).copied().unwrap_or(self.lists))
        } else if let Some(count) = self.count {
            grouped(ranks, |rank| u64::from(rank) * u64::from(count) / world_size)
        } else {
            inferred(ranks).unwrap_or_else(|| vec![ranks.to_vec()])
        }
    }
}

fn grouped<'a, K: Ord>(ranks: &[&'a RankSummary], stage_of: impl Fn(u32) -> K) -> Stages<'a> {
    let mut stages = BTreeMap::<K, Vec<_>>::new();
    ranks.iter().for_each(|&rank| stages.entry(stage_of(rank.rank)).or_default().push(rank));
    stages.into_values().collect()
}

/// The first stage receives no activations and the last sends none, so they have other timers than the
/// stages between them.
fn inferred<'a>(ranks: &[&'a RankSummary]) -> Option<Stages<'a>> {
    let columns = columns(ranks);
    // For each rank, which of the chosen timers it has.
    let kinds = |is_chosen: &dyn Fn(&str, usize) -> bool| {
        let mut kinds = BTreeMap::from_iter(ranks.iter().map(|rank| (rank.rank, Vec::new())));
        for (&name, column) in columns.iter().filter(|(name, own)| is_chosen(name, own.len())) {
            column.iter().for_each(|&(i, _)| kinds.entry(ranks[i].rank).or_default().push(name));
        }
        kinds
    };
    let by_transfers = kinds(&|name, _| is_transfer(name));
    let distinct = BTreeSet::from_iter(by_transfers.values());
    if distinct.len() > 1 && distinct.iter().all(|kind| !kind.is_empty()) {
        return regular(ranks, &by_transfers).or_else(|| {
            let mut stages = grouped(ranks, |rank| &by_transfers[&rank]);
            stages.sort_by_key(|stage| stage[0].rank);
            Some(stages)
        });
    }
    // A timer of one rank alone is more likely a fault, or its logging, than a stage.
    let by_work = kinds(&|_, holders| 1 < holders && holders < ranks.len());
    let has_its_own = |stage: &Vec<&RankSummary>| !by_work[&stage[0].rank].is_empty();
    regular(ranks, &by_work)
        .filter(|all| has_its_own(&all[0]) && all.last().is_some_and(has_its_own))
}

/// The middle stages usually have the same timers as each other. But launchers give each stage a block of
/// consecutive ranks, in a pattern that may repeat, and the first stage shows how wide a block is.
fn regular<'a>(ranks: &[&'a RankSummary], kinds: &BTreeMap<u32, Vec<&str>>) -> Option<Stages<'a>> {
    let first = kinds.values().next()?;
    let mut rest = kinds.iter().skip_while(|(_, kind)| *kind == first);
    let width = *rest.next()?.0;
    let period = rest.find(|(_, kind)| *kind == first).map_or(u32::MAX, |(&rank, _)| rank);
    let stages = grouped(ranks, |rank| rank % period / width);
    let kind = |stage: &[&RankSummary]| &kinds[&stage[0].rank];
    let is_uniform =
        |stage: &Vec<&RankSummary>| stage.iter().all(|r| kinds[&r.rank] == *kind(stage));
    let (last, others) = stages.split_last()?;
    (stages.iter().all(is_uniform) && others.iter().all(|other| kind(other) != kind(last)))
        .then_some(stages)
}
