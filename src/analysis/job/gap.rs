//! What was missing from a merge, or did not fit.

use std::fmt;
use std::ops::RangeInclusive;

use serde::Serialize;

use crate::base::printable;

const RANGES_SHOWN: usize = 8;

/// Something that a [`Job`](crate::Job) lacks. A `source` is a file's path, or `state N` for the
/// Nth that was added, from 0.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Gap {
    /// A state was left out.
    #[non_exhaustive]
    Unreadable {
        /// Which.
        source: String,
        /// Why.
        cause: String,
    },
    /// A state had no rank, so it got the last number in its file's name, or else its position.
    #[non_exhaustive]
    NoRank {
        /// Which.
        source: String,
        /// The rank that it got.
        rank: u32,
    },
    /// A state was left out, since an earlier one had its rank.
    #[non_exhaustive]
    DuplicateRank {
        /// Which.
        source: String,
        /// The rank.
        rank: u32,
    },
    /// The states have these different world sizes, so they may be from different jobs.
    WorldSizes(Vec<u32>),
    /// These ranks have no state.
    MissingRanks(Vec<RangeInclusive<u32>>),
    /// Only some of the ranks that are there have a timer, and those are not whole pipeline stages.
    #[non_exhaustive]
    PartialTimer {
        /// Its name.
        name: String,
        /// The ranks that have it.
        ranks: Vec<RangeInclusive<u32>>,
    },
    /// Some ranks spend longer in one of these phases and the rest in another, and nothing says which
    /// is the [wait](crate::Merger::waiting_phase), so none is named. Or they do different work.
    Ambiguous(Vec<String>),
    /// Some ranks have loaded another rank's state, so their totals begin with that rank's figures.
    /// Stragglers and waiting are then found from what each rank has measured since it resumed.
    SharedHistory,
}

/// From ranks in order.
pub fn ranges(ranks: impl Iterator<Item = u32>) -> Vec<RangeInclusive<u32>> {
    let mut ranges: Vec<RangeInclusive<u32>> = Vec::new();
    for rank in ranks {
        match ranges.last_mut().filter(|last| rank.checked_sub(1) == Some(*last.end())) {
            Some(last) => *last = *last.start()..=rank,
            None => ranges.push(rank..=rank),
        }
    }
    ranges
}

pub fn listed(ranges: &[RangeInclusive<u32>]) -> String {
    let part = |range: &RangeInclusive<u32>| match (range.start(), range.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    let mut parts: Vec<_> = ranges.iter().take(RANGES_SHOWN).map(part).collect();
    parts.extend((ranges.len() > RANGES_SHOWN).then(|| "…".into()));
    let is_one = matches!(ranges, [only] if only.start() == only.end());
    format!("{} {}", if is_one { "rank" } else { "ranks" }, parts.join(", "))
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&match self {
            Self::Unreadable { source, cause } => format!("{source} is left out: {cause}"),
            Self::NoRank { source, rank } => {
                format!("{source} has no rank, and is taken as {rank}")
            }
            Self::DuplicateRank { source, rank } => {
                format!("{source} is left out: there is a rank {rank} already")
            }
            Self::WorldSizes(sizes) => format!("the states have different world sizes: {sizes:?}"),
            Self::MissingRanks(ranks) => format!("there is no state of {}", listed(ranks)),
            Self::PartialTimer { name, ranks } => format!("`{name}` is only on {}", listed(ranks)),
            Self::SharedHistory => "some totals begin with another rank's, so ranks are judged on \
                                    the steps since they resumed"
                .into(),
            Self::Ambiguous(phases) => format!(
                "ranks differ in `{}`, and nothing says which of them are slow and which wait, or \
                 whether they do different work; give the wait a timer and declare it a waiting phase",
                phases.join("`, `")
            ),
        }))
    }
}
