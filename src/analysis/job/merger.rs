//! Takes the ranks' states one at a time, so that only their summaries are ever all in memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::{fmt, io};

use super::findings::Findings;
use super::gap::{Gap, ranges};
use super::phases::{Column, columns};
use super::stages::Layout;
use super::{Job, JobTimer, RankSummary, Spread};
use crate::analysis::saved::State;
use crate::analysis::totals::TimerTotals;
use crate::analysis::{Distribution, Summary, TimerSummary};

/// Merges the states of a job's ranks into a [`Job`].
///
/// It never fails and waits for nobody: what is missing or unreadable becomes a [`Gap`].
///
/// ```
/// # let telemetry = tracing_gpu::init()?;
/// # let all_gather = |own: Vec<u8>| vec![own];
/// let mut merger = tracing_gpu::Merger::new();
/// for state in all_gather(telemetry.state_bytes()) {
///     merger.add_bytes(&state);
/// }
/// println!("{}", merger.finish());
/// # Ok::<(), tracing_gpu::Error>(())
/// ```
///
/// Timers merge by name. A figure across ranks has its sum, mean, standard deviation, quantiles,
/// verl's tail share, and min and max with their ranks. Missing and duplicate ranks, unreadable
/// states and timers that only some ranks have are listed in `gaps`, and the rest is merged.
#[derive(Default)]
pub struct Merger {
    added: u32,
    ranks: BTreeMap<u32, Summary>,
    /// For each rank that has loaded a state, what it has measured since.
    since_resuming: HashMap<u32, RankSummary>,
    has_foreign_totals: bool,
    pooled: HashMap<String, TimerTotals>,
    world_sizes: BTreeSet<u32>,
    waiting_phases: Vec<String>,
    layout: Layout,
    gaps: Vec<Gap>,
}

fn last_number(path: &Path) -> Option<u32> {
    path.file_stem()?.to_str()?.rsplit(|c: char| !c.is_ascii_digit()).find_map(|s| s.parse().ok())
}

impl Merger {
    /// With no state yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares that ranks wait for each other in the timer `name`, so that nobody is blamed for a
    /// long time there. A collective's name, such as `grad_all_reduce`, need not be declared.
    #[must_use]
    pub fn waiting_phase(mut self, name: &str) -> Self {
        self.waiting_phases.push(name.into());
        self
    }

    /// Declares that the job is a pipeline of `count` stages, each an equal block of consecutive ranks.
    /// With 1 or 0, all ranks are compared with each other.
    ///
    /// By default the [stages](Job::stages) are found from the timers that ranks have.
    #[must_use]
    pub fn stages(mut self, count: u32) -> Self {
        self.layout.count = Some(count);
        self
    }

    /// Declares the ranks of the next pipeline stage, or of any group that does work of its own. This
    /// overrides [`stages`](Self::stages). A rank is in the last stage that lists it, and the ranks that
    /// none lists make one more stage.
    #[must_use]
    pub fn stage(mut self, ranks: impl IntoIterator<Item = u32>) -> Self {
        let Layout { listed, lists, .. } = &mut self.layout;
        listed.extend(ranks.into_iter().map(|rank| (rank, *lists)));
        *lists += 1;
        self
    }

    /// Adds files from [`Handle::save_state`](crate::Handle::save_state).
    pub fn add_files(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) {
        for path in paths {
            let path = path.as_ref();
            self.add(State::read(path), path.display(), last_number(path).unwrap_or(self.added));
        }
    }

    /// Adds the result of [`Handle::state_bytes`](crate::Handle::state_bytes), which may have been
    /// padded with zeros to a common length.
    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.add_from(self.added, bytes);
    }

    pub(crate) fn add_from(&mut self, position: u32, bytes: &[u8]) {
        let length = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        self.add(State::from_bytes(&bytes[..length]), format_args!("state {position}"), position);
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn expect(&mut self, world_size: u32) {
        self.world_sizes.insert(world_size);
    }

    fn add(&mut self, state: io::Result<State>, source: impl fmt::Display, fallback_rank: u32) {
        self.added += 1;
        let source = || source.to_string();
        let State { rank: place, host_name, totals, resumed, .. } = match state {
            Ok(state) => state,
            Err(cause) => {
                return self
                    .gaps
                    .push(Gap::Unreadable { source: source(), cause: cause.to_string() });
            }
        };
        let rank = place.map_or(fallback_rank, |place| place.rank);
        if self.ranks.contains_key(&rank) {
            return self.gaps.push(Gap::DuplicateRank { source: source(), rank });
        }
        self.gaps.extend(place.is_none().then(|| Gap::NoRank { source: source(), rank }));
        self.world_sizes.extend(place.and_then(|place| place.world_size));
        let summary = |totals| Summary::of(host_name.clone(), totals, |_| Default::default());
        self.ranks.insert(rank, summary(&totals));
        if let Some(resumed) = &resumed {
            self.has_foreign_totals |= resumed.has_foreign_totals;
            self.since_resuming
                .insert(rank, RankSummary { rank, summary: summary(&resumed.own_totals) });
        }
        for (name, timer) in totals.timers {
            self.pooled.entry(name).or_default().merge(&timer);
        }
    }

    /// Compares the ranks that have been added.
    pub fn finish(mut self) -> Job {
        if self.world_sizes.len() > 1 {
            self.gaps.push(Gap::WorldSizes(self.world_sizes.iter().copied().collect()));
        }
        self.gaps.extend(self.missing_ranks());
        let as_rank = |(rank, summary)| RankSummary { rank, summary };
        let ranks = Vec::from_iter(std::mem::take(&mut self.ranks).into_iter().map(as_rank));
        let all = Vec::from_iter(&ranks);
        let world_size = (ranks.last().map_or(1, |last| u64::from(last.rank) + 1))
            .max(self.world_sizes.last().map_or(0, |&size| size.into()));
        let mut stages = self.layout.stages(&all, world_size);
        let mut timers = Vec::new();
        for (name, column) in columns(&all) {
            let holders = BTreeSet::from_iter(column.iter().map(|&(index, _)| ranks[index].rank));
            let has_it = |rank: &RankSummary| holders.contains(&rank.rank);
            if stages.iter().any(|own| own.iter().any(|rank| has_it(rank) != has_it(own[0]))) {
                let ranks = ranges(holders.into_iter());
                self.gaps.push(Gap::PartialTimer { name: name.into(), ranks });
            }
            timers.push(job_timer(name, &column, &ranks, self.pooled.get(name)));
        }
        let longest = |t: &JobTimer| t.host.iter().chain(&t.gpu).map(|s| s.sum).fold(0.0, f64::max);
        timers.sort_by(|a, b| longest(b).total_cmp(&longest(a)));
        if self.has_foreign_totals {
            // All ranks alike, so that they are compared over the same steps.
            self.gaps.push(Gap::SharedHistory);
            for rank in stages.iter_mut().flatten() {
                *rank = self.since_resuming.get(&rank.rank).unwrap_or(rank);
            }
        }
        let numbers = |stage: &Vec<&RankSummary>| stage.iter().map(|rank| rank.rank).collect();
        let pipeline = stages.iter().filter(|_| stages.len() > 1).map(numbers).collect();
        let Findings { stragglers, imbalance, waiting, blind_spot, ambiguity } =
            Findings::of(stages, &self.waiting_phases);
        self.gaps.extend(ambiguity);
        let rates = ranks.iter().filter_map(|rank| rank.summary.throughput?.items_per_second);
        let items_per_second = rates.reduce(|a, b| a + b);
        let (stages, gaps) = (pipeline, self.gaps);
        Job {
            ranks,
            stages,
            timers,
            items_per_second,
            stragglers,
            imbalance,
            waiting,
            blind_spot,
            gaps,
        }
    }

    fn missing_ranks(&self) -> Option<Gap> {
        let (mut missing, mut next) = (Vec::new(), 0);
        for &bound in self.ranks.keys().chain(self.world_sizes.last()) {
            missing.extend((bound > next).then(|| next..=bound - 1));
            next = next.max(bound.saturating_add(1));
        }
        (!missing.is_empty()).then_some(Gap::MissingRanks(missing))
    }
}

fn job_timer(
    name: &str,
    column: &Column<'_>,
    ranks: &[RankSummary],
    pooled: Option<&TimerTotals>,
) -> JobTimer {
    let totals = |clock: fn(&TimerSummary) -> Option<Distribution>| {
        Spread::of(
            column.iter().filter_map(|&(i, timer)| Some((ranks[i].rank, clock(timer)?.total))),
        )
    };
    JobTimer {
        name: name.into(),
        host: totals(|timer| timer.host),
        // A total of some of the spans cannot stand beside another rank's of all.
        gpu: totals(|timer| timer.gpu.filter(|_| timer.skipped == 0)),
        host_spans: pooled.and_then(|pooled| pooled.host.distribution()),
        gpu_spans: pooled.and_then(|pooled| pooled.gpu.distribution()),
    }
}

impl fmt::Debug for Merger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Merger").field("ranks", &self.ranks.len()).finish_non_exhaustive()
    }
}
