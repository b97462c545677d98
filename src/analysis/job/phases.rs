//! Each timer's time for each step on every rank, and the ranks that stand out in it.

use super::RankSummary;
use crate::analysis::TimerSummary;
use crate::analysis::collectives::WaitHint;
use crate::analysis::noise::{Estimate, SIGNIFICANCE};

/// A smaller delay, as a fraction of a step, is within what healthy cards and hosts differ by.
pub const SMALLEST_SHARE: f64 = 0.05;
/// The standard deviation of a normal distribution whose median absolute deviation is 1.
const SIGMA_PER_MAD: f64 = 1.4826;
/// Stalls are one rank's own if the odds that they all fell to it by chance are below e to the minus this.
const RARE_STALLS: f64 = 9.0;

/// The ranks that have one timer, each by its index among the job's ranks, in order.
pub type Column<'a> = Vec<(usize, &'a TimerSummary)>;

pub struct Phase<'a> {
    pub name: &'a str,
    /// A declared wait counts as a collective.
    pub hint: WaitHint,
    pub is_declared: bool,
    pub is_gpu_time: bool,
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

impl<'a> Phase<'a> {
    pub fn new(
        name: &'a str,
        column: &Column<'_>,
        ranks: &[RankSummary],
        is_declared: bool,
    ) -> Option<Self> {
        // The host time of a span on a stream is only that of its launches.
        let is_gpu_time = column.iter().filter(|(_, t)| t.gpu.is_some()).count() * 2 > column.len();
        let (mut times, mut floor) = (vec![Some(Estimate::default()); ranks.len()], f64::INFINITY);
        let mut longest = vec![0.0; ranks.len()];
        for &(index, timer) in column {
            let run = &ranks[index].summary;
            times[index] = Estimate::per_step(run, timer, is_gpu_time);
            let spans = timer.on_clock(is_gpu_time);
            if let Some((time, spans)) = times[index].zip(spans) {
                let usual = Estimate::of_mean(spans).seconds.max(1e-12);
                let calls = time.seconds / usual;
                floor = floor.min(if calls < 1.5 { calls * spans.min } else { time.seconds });
                longest[index] = calls * (spans.mean - usual).max(0.0);
            }
        }
        let known = || times.iter().flatten();
        let [lower_median, upper_median] = medians(known().map(|time| time.seconds))?;
        let [deviation, _] = medians(known().map(|time| (time.seconds - lower_median).abs()))?;
        let squares: f64 = known().map(|time| time.error.powi(2)).sum();
        Some(Self {
            name,
            hint: if is_declared { WaitHint::Collective } else { WaitHint::of(name) },
            is_declared,
            is_gpu_time,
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
