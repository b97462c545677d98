//! Explains a finished request's length: when it waited, behind what, and which batches ran between.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use opentelemetry::trace::{SpanId, TraceId};

use super::holds::Holds;
use super::work::{Runs, Stretch, Work, seconds};
use crate::stats::Rows;

/// Anything shorter would only clutter the trace of an ordinary request.
const LONG: Duration = Duration::from_millis(10);
const MAX_LONG_WAITS: usize = 8;
/// A figure is given if its doubt is within this part of it, or within these seconds.
const RELATIVE_DOUBT: f64 = 0.05;
const ABSOLUTE_DOUBT: f64 = 1e-3;

/// What is unknown is absent.
#[derive(Clone, Default)]
pub struct Waits {
    /// The seconds for which the request was open and none of its work was on a GPU.
    pub total: Option<f64>,
    pub longest: Option<Wait>,
    /// The waits that are worth a span each, and the runs of batches between them.
    pub long: Vec<Wait>,
    pub runs: Vec<BatchRun>,
}

#[derive(Clone)]
pub struct Wait {
    pub time: Range<Instant>,
    /// The timer that held the GPU for most of it, and the ids of that span if it is sampled.
    pub behind: Option<Arc<str>>,
    pub link: Option<(TraceId, SpanId)>,
    /// The request had no more GPU work, so it may have been waiting for anything.
    pub is_after_last_work: bool,
}

#[derive(Clone)]
pub struct BatchRun {
    pub name: Arc<str>,
    pub time: Range<Instant>,
    pub batches: u64,
}

fn is_certain(figure: f64, doubt: f64) -> bool {
    doubt <= ABSOLUTE_DOUBT.max(figure * RELATIVE_DOUBT)
}

impl Waits {
    /// For a request that had this `work`, and was `open` for this time.
    pub(super) fn of(mut work: Work, open: Range<Instant>, holds: &Holds, rows: &Rows) -> Self {
        let Some(extent) = work.extent().filter(|_| !work.is_incomplete) else {
            return Self::default();
        };
        // With the time before and after the request filled in, the gaps that are left are its waits.
        work.insert(Stretch::of(extent.start.min(open.start)..open.start));
        work.insert(Stretch::of(open.end..extent.end.max(open.end)));
        let (all, error) = (&work.stretches, work.placement_error);
        let mut gaps = Vec::from_iter(work.gaps());
        gaps.sort_by_key(|gap| Reverse(gap.end - gap.start));

        let least = gaps.iter().map(seconds).chain(all.iter().map(|own| own.least_idle)).sum();
        let doubt = all.iter().map(|own| own.most_idle - own.least_idle).sum::<f64>();
        let total = is_certain(least, doubt + error).then_some(least);

        let explain = |time: &Range<Instant>| {
            let holder = holds.holder_during(time, &work.locations);
            Wait {
                time: time.clone(),
                behind: holder.map(|(name, _)| rows.name(name)),
                link: holder.and_then(|(_, ids)| ids),
                is_after_last_work: time.start >= extent.end,
            }
        };
        let longest = gaps.first().cloned().unwrap_or(open.start..open.start);
        let forgotten = all.iter().map(|own| own.longest_idle).fold(0.0, f64::max);
        let doubt = error + (forgotten - seconds(&longest)).max(0.0);
        let longest = is_certain(seconds(&longest), doubt).then(|| explain(&longest));

        // With no batches, a gap is ordinary work on the host unless something was in the way.
        let has_batches = all.iter().any(|own| !own.runs.0.is_empty());
        let long = (gaps.iter().take(MAX_LONG_WAITS))
            .filter(|gap| gap.end - gap.start >= LONG && is_certain(seconds(gap), error))
            .map(explain)
            .filter(|wait| has_batches || wait.behind.is_some() && !wait.is_after_last_work);
        let long = Vec::from_iter(long);
        Self { total, longest, runs: runs_between(&long, all, rows), long }
    }
}

/// One run for each name of batch, from each of the `waits` to the next.
fn runs_between(waits: &[Wait], stretches: &[Stretch], rows: &Rows) -> Vec<BatchRun> {
    let mut all = Vec::new();
    let is_before_a_wait = |own: &Stretch| waits.iter().any(|wait| wait.time.start == own.time.end);
    for between in stretches.split_inclusive(is_before_a_wait) {
        let mut runs = Runs::default();
        between.iter().flat_map(|own| &own.runs.0).for_each(|run| runs.add(run));
        let is_shown = |time: &Range<Instant>| !waits.is_empty() || time.end - time.start >= LONG;
        all.extend(runs.0.into_iter().filter(|run| is_shown(&run.time)).map(|run| BatchRun {
            name: rows.name(run.name),
            time: run.time,
            batches: run.batches,
        }));
    }
    all
}
