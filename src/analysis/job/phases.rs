//! Each timer's time for each step on every rank, and the ranks that stand out in it.

use std::collections::BTreeMap;

use super::RankSummary;
use crate::analysis::collectives::{WaitHint, mentions_input};
use crate::analysis::noise::{Estimate, SIGNIFICANCE, steps};
use crate::analysis::{Summary, TimerSummary};

/// A smaller delay, as a fraction of a step, is within what healthy cards and hosts differ by.
pub const SMALLEST_SHARE: f64 = 0.05;
/// Less waiting than this, as a fraction of a step, is what any job's noise gives.
pub const NOTABLE_SHARE: f64 = 0.1;
/// A timer with this many spans in a step runs for each microbatch, bucket or layer.
pub const SEVERAL_CALLS: f64 = 1.5;
/// The standard deviation of a normal distribution whose median absolute deviation is 1.
const SIGMA_PER_MAD: f64 = 1.4826;
/// Stalls are one rank's own if the odds that they all fell to it by chance are below e to the minus this.
const RARE_STALLS: f64 = 9.0;

/// The ranks that have one timer, each by its index among those that are compared, in order.
pub type Column<'a> = Vec<(usize, &'a TimerSummary)>;

/// The ranks' timers, by name.
pub fn columns<'a>(ranks: &[&'a RankSummary]) -> BTreeMap<&'a str, Column<'a>> {
    let mut columns: BTreeMap<&str, Column<'_>> = BTreeMap::new();
    for (index, rank) in ranks.iter().enumerate() {
        for timer in &rank.summary.timers {
            columns.entry(&timer.name).or_default().push((index, timer));
        }
    }
    columns
}

/// Which of a timer's figures is compared.
#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    /// GPU time if most ranks have that, and otherwise host time.
    Whole,
    /// The same, without the timers inside it.
    SelfTime,
    /// The host time of a timer that is on the GPU.
    Launches,
}

pub struct Phase<'a> {
    pub name: &'a str,
    /// A declared wait counts as a collective.
    pub hint: WaitHint,
    pub is_declared: bool,
    pub measure: Measure,
    pub is_gpu_time: bool,
    /// It is on the host, and mostly runs while the rank's GPU timers do, as a wait for them would.
    pub overlaps_gpu: bool,
    /// The most spans that a rank has in a step.
    pub calls: f64,
    /// Most ranks do not have it.
    pub is_partial: bool,
    /// By rank index. A rank with no such timer spends nothing in it, and one whose spans all lack
    /// their GPU time has no figure.
    pub times: Vec<Option<Estimate>>,
    /// The two middle ranks' figures.
    pub lower_median: f64,
    pub upper_median: f64,
    /// By rank index, the time for each step that its longest span adds to that.
    pub longest: Vec<f64>,
    /// The least time that a step can spend in it: its shortest span on any rank or, if a step has
    /// several, which may differ in size, the least time of any rank.
    pub floor: f64,
    /// The standard deviation among the ranks, and the root mean square of their errors.
    scatter: f64,
    pub usual_error: f64,
}

/// The lower and the upper of the two middle values.
pub fn medians(values: impl Iterator<Item = f64>) -> Option<[f64; 2]> {
    let mut values: Vec<_> = values.collect();
    let middle = [values.len().checked_sub(1)? / 2, values.len() / 2];
    Some(middle.map(|index| *values.select_nth_unstable_by(index, f64::total_cmp).1))
}

/// The part of a timer's total that is in no timer inside it. It is 1 for a state that does not say.
fn self_share(timer: &TimerSummary, is_gpu_time: bool) -> f64 {
    let own = if is_gpu_time { timer.gpu_self_time } else { timer.host_self_time };
    own.zip(timer.all_spans(is_gpu_time)).map_or(1.0, |(own, all)| (own / all.total).min(1.0))
}

impl<'a> Phase<'a> {
    pub fn new(
        name: &'a str,
        column: &Column<'_>,
        ranks: &[&RankSummary],
        measure: Measure,
    ) -> Option<Self> {
        let is_gpu_time = measure != Measure::Launches
            && column.iter().filter(|(_, t)| t.gpu.is_some()).count() * 2 > column.len();
        let (mut times, mut floor) = (vec![Some(Estimate::default()); ranks.len()], f64::INFINITY);
        let (mut longest, mut most_calls) = (vec![0.0; ranks.len()], 0f64);
        for &(index, timer) in column {
            let run = &ranks[index].summary;
            times[index] = Estimate::per_step(run, timer, is_gpu_time);
            if let Some((time, spans)) = times[index].as_mut().zip(timer.on_clock(is_gpu_time)) {
                let calls = time.seconds / Estimate::of_mean(spans).seconds.max(1e-12);
                let least = if calls < SEVERAL_CALLS { calls * spans.min } else { time.seconds };
                (floor, most_calls) = (floor.min(least), most_calls.max(calls));
                longest[index] = (calls * spans.mean - time.seconds).max(0.0);
                if measure == Measure::SelfTime {
                    // Self time is only a total, with the warm-up and the longest span in it.
                    let all = timer.all_spans(is_gpu_time).unwrap_or(spans);
                    time.seconds *= self_share(timer, is_gpu_time);
                    time.error = time.error.hypot((all.max - all.mean) / steps(run));
                }
            }
        }
        let known = || times.iter().flatten();
        let [lower_median, upper_median] = medians(known().map(|time| time.seconds))?;
        let [deviation, _] = medians(known().map(|time| (time.seconds - lower_median).abs()))?;
        let squares: f64 = known().map(|time| time.error.powi(2)).sum();
        Some(Self {
            name,
            hint: WaitHint::None,
            is_declared: false,
            measure,
            is_gpu_time,
            overlaps_gpu: false,
            calls: most_calls,
            is_partial: column.len() * 2 <= ranks.len(),
            lower_median,
            upper_median,
            longest,
            floor,
            scatter: deviation * SIGMA_PER_MAD,
            usual_error: (squares / known().count() as f64).sqrt(),
            times,
        })
    }

    /// Whether its name, or the user, says that ranks may wait for each other in it.
    pub fn is_wait(&self) -> bool {
        self.hint == WaitHint::Collective
            || self.hint == WaitHint::Weak && !self.overlaps_gpu && !mentions_input(self.name)
    }

    /// Whether time in it adds to a rank's step.
    pub fn is_work(&self) -> bool {
        !self.is_wait() && !self.overlaps_gpu
    }

    /// The time of `rank`, which is at `index`, without the timers inside it.
    pub fn self_seconds(&self, index: usize, rank: &RankSummary) -> f64 {
        let whole = rank.summary.timer(self.name).filter(|_| self.measure == Measure::Whole);
        self.seconds(index) * whole.map_or(1.0, |timer| self_share(timer, self.is_gpu_time))
    }

    /// The time of the rank at `index`, or 0 if that is not known.
    pub fn seconds(&self, index: usize) -> f64 {
        self.times[index].map_or(0.0, |time| time.seconds)
    }

    pub fn most(&self) -> f64 {
        self.times.iter().flatten().map(|time| time.seconds).fold(0.0, f64::max)
    }

    pub fn least(&self) -> f64 {
        self.times.iter().flatten().map(|time| time.seconds).fold(f64::INFINITY, f64::min)
    }

    /// The most that the standard deviation of the median rank's time can be from one step to the next,
    /// which is if a step's spans all vary together.
    pub fn variation(&self, run: &Summary) -> f64 {
        let errors = medians(self.times.iter().flatten().map(|time| time.error));
        errors.map_or(0.0, |[error, _]| error * (steps(run) * self.calls.max(1.0)).sqrt())
    }

    /// By how much the rank at `index` exceeds `typical`, if that is more than noise.
    pub fn excess(&self, index: usize, typical: f64, step: f64) -> Option<f64> {
        let Estimate { seconds, error } = self.times[index]?;
        let excess = seconds - typical;
        // A sum of k equal stalls is only √k of its own errors, however long they are. But that all k
        // should fall to one rank of n has odds of n to the power of 1 − k.
        let stalls = (excess / error).powi(2);
        let is_its_own = stalls >= 1.5
            && stalls * (self.times.len() as f64).ln() >= RARE_STALLS
            && excess > SIGNIFICANCE * self.usual_error;
        let is_beyond_noise = excess > SIGNIFICANCE * error || is_its_own;
        (is_beyond_noise && excess > (SIGNIFICANCE * self.scatter).max(SMALLEST_SHARE * step))
            .then_some(excess)
    }

    /// Whether its [shortfall](Self::shortfall) is well beyond noise.
    pub fn is_far_below(&self, index: usize, step: f64) -> bool {
        let noise = SIGNIFICANCE * self.scatter.max(self.usual_error);
        self.shortfall(index) > noise.max(2.0 * SMALLEST_SHARE * step)
    }

    /// How much less the rank at `index` spends here than most do.
    pub fn shortfall(&self, index: usize) -> f64 {
        self.times[index].map_or(0.0, |time| self.upper_median - time.seconds)
    }
}
