//! A process's place in a job, and choices among the ranks.

use opentelemetry::KeyValue;
use serde::{Deserialize, Serialize};

use super::{Error, Setting};

/// A range in a setting is spelt out as a list.
const MAX_LISTED: usize = 1 << 20;

/// A process's place in a job; from [`Handle::rank`](crate::Handle::rank).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rank {
    /// Its number in the job, from 0.
    pub rank: u32,
    /// Its number on its machine, if the launcher says.
    pub local_rank: Option<u32>,
    /// How many ranks the job has, if the launcher says.
    pub world_size: Option<u32>,
}

impl Rank {
    /// What a process that is in no job counts as.
    pub(crate) const ALONE: Self = Self { rank: 0, local_rank: Some(0), world_size: None };

    pub(crate) fn attributes(self) -> impl Iterator<Item = KeyValue> {
        let names = ["dl.rank", "dl.local_rank", "dl.world_size"];
        let numbers = names.into_iter().zip([Some(self.rank), self.local_rank, self.world_size]);
        numbers.filter_map(|(name, number)| Some(KeyValue::new(name, i64::from(number?))))
    }

    /// `names` are what its source calls the three.
    pub(crate) fn checked(self, names: [&str; 3]) -> Result<Self, Error> {
        let Some(size) = self.world_size else { return Ok(self) };
        for (name, number) in names.into_iter().zip([Some(self.rank), self.local_rank]) {
            if let Some(number) = number.filter(|&number| number >= size) {
                let remedy = format!("ranks count from 0, so it must be below {}={size}", names[2]);
                return Err(Error::setting(name, number.to_string(), remedy));
            }
        }
        Ok(self)
    }
}

/// Some of a job's ranks. A process that is in no job counts as rank 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ranks {
    /// Every rank. In a variable, `all`.
    All,
    /// Rank 0. In a variable, `0`.
    Zero,
    /// Local rank 0 of each machine. In a variable, `node`.
    OnePerNode,
    /// These. In a variable, as in `0,4,8-11`.
    List(Vec<u32>),
    /// No rank. In a variable, `none`.
    None,
}

impl Ranks {
    pub(crate) fn parse(setting: &Setting) -> Result<Self, Error> {
        let words = [("all", &Self::All), ("node", &Self::OnePerNode)];
        if let Ok(ranks) = setting.one_of(&words) {
            return Ok(ranks.clone());
        }
        // Here 0 and 1 are ranks, and not switches.
        let is_word = !setting.value.starts_with(|c: char| c.is_ascii_digit());
        if is_word && let Ok(is_on) = setting.switch() {
            return Ok(if is_on { Self::All } else { Self::None });
        }
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse::<u32>().ok()?..=last.trim().parse().ok()?)
                .filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = setting.items().map(range).collect();
        let list = ranges.map(|all| Vec::from_iter(all.into_iter().flatten().take(MAX_LISTED + 1)));
        list.filter(|list| list.len() <= MAX_LISTED).map(Self::List).ok_or_else(|| {
            setting.reject(format!(
                "write all, node, none, or up to {MAX_LISTED} ranks, as in 0,4,8-11"
            ))
        })
    }

    /// The error is why that cannot be told, or why no rank would be included.
    pub(crate) fn include(&self, rank: Rank) -> Result<bool, &'static str> {
        let is_beyond = |lowest| rank.world_size.is_some_and(|size| lowest >= size);
        if matches!(self, Self::List(_)) && self.lowest().is_none_or(is_beyond) {
            return Err("none of these ranks is in the job; list one that is");
        }
        Ok(match self {
            Self::All => true,
            Self::None => false,
            Self::Zero => rank.rank == 0,
            Self::OnePerNode => {
                rank.local_rank.ok_or("the launcher gives no local rank; list the ranks instead")?
                    == 0
            }
            Self::List(ranks) => ranks.contains(&rank.rank),
        })
    }

    pub(crate) fn lowest(&self) -> Option<u32> {
        match self {
            Self::All | Self::Zero | Self::OnePerNode => Some(0),
            Self::List(ranks) => ranks.iter().copied().min(),
            Self::None => None,
        }
    }
}
