//! Statistics of a series of numbers, in constant memory.

use serde::{Deserialize, Serialize};

use super::buckets::{Buckets, SMALLEST};

/// Leaves room to add up a large job's files.
const MAX_SAVED_COUNT: u64 = 1 << 48;

/// Statistics of a series of measurements.
///
/// The quantiles are within 1% of those interpolated between the samples. The rest is exact.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Distribution {
    /// How many there were; at least 1.
    pub count: u64,
    /// Their sum.
    pub total: f64,
    /// Their mean.
    pub mean: f64,
    /// Their sample standard deviation, which a single measurement does not have.
    pub std_dev: Option<f64>,
    /// The smallest.
    pub min: f64,
    /// The 50th percentile.
    pub median: f64,
    /// The 95th percentile.
    pub p95: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The largest.
    pub max: f64,
}

#[derive(Clone, Copy, Default)]
struct Moments {
    count: u64,
    total: f64,
    /// Of the deviations from the mean: plain squares cancel badly when durations are alike.
    sum_of_squares: f64,
    min: f64,
    max: f64,
}

impl Moments {
    fn mean(&self) -> f64 {
        self.total / self.count as f64
    }

    fn of_equal(value: f64, count: u64) -> Self {
        Self { count, total: value * count as f64, sum_of_squares: 0.0, min: value, max: value }
    }

    /// What merging the two adds to their sums of squares.
    fn squares_between(&self, other: &Self) -> f64 {
        let (ours, theirs) = (self.count as f64, other.count as f64);
        (other.mean() - self.mean()).powi(2) * ours * theirs / (ours + theirs)
    }

    fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            self.sum_of_squares += other.sum_of_squares + self.squares_between(other);
            self.count = self.count.saturating_add(other.count);
            self.total += other.total;
            (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        }
    }
}

/// Numbers that are not negative.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "Saved", try_from = "Saved")]
pub struct Samples {
    moments: Moments,
    buckets: Buckets,
}

impl Samples {
    pub fn is_empty(&self) -> bool {
        self.moments.count == 0
    }

    pub fn count(&self) -> u64 {
        self.moments.count
    }

    pub fn add(&mut self, value: f64) {
        let value = value.max(0.0);
        self.moments.merge(&Moments::of_equal(value, 1));
        self.buckets.add(value);
    }

    pub fn merge(&mut self, other: &Self) {
        self.moments.merge(&other.moments);
        self.buckets.merge(&other.buckets);
    }

    /// The rest, once `part` of its samples is taken out. An extreme that was in the part is replaced
    /// from the buckets.
    pub fn without(&self, part: &Self) -> Self {
        let (all, removed, mut buckets) = (self.moments, part.moments, self.buckets.clone());
        if part.is_empty() {
            return self.clone();
        } else if removed.count >= all.count {
            return Self::default();
        }
        buckets.remove(&part.buckets);
        let (count, total) = (all.count - removed.count, (all.total - removed.total).max(0.0));
        let mut rest = Moments { count, total, ..all };
        let removed_squares = removed.sum_of_squares + rest.squares_between(&removed);
        rest.sum_of_squares = (all.sum_of_squares - removed_squares).max(0.0);
        let mean = rest.mean().clamp(all.min, all.max);
        if removed.min <= all.min {
            rest.min = buckets.at(0).unwrap_or(mean).clamp(all.min, mean);
        }
        if removed.max >= all.max {
            rest.max = buckets.at(count - 1).unwrap_or(mean).clamp(mean, all.max);
        }
        Self { moments: rest, buckets }
    }

    /// Its `count` largest samples. They are found as what the others leave, so that the buckets' error
    /// is a fraction of those others, however large these are.
    pub fn largest(&self, count: u64) -> Self {
        if count == 0 {
            return Self::default();
        } else if count >= self.count() {
            return self.clone();
        }
        let mut others = Self { moments: Moments::default(), buckets: self.buckets.clone() };
        others.buckets.truncate(self.count() - count);
        for (value, count) in others.buckets.values() {
            let value = value.clamp(self.moments.min, self.moments.max);
            others.moments.merge(&Moments::of_equal(value, count));
        }
        // The buckets' error must not put the two parts further apart than the exact variance allows.
        let (all, part) = (self.moments, &mut others.moments);
        let room = (all.sum_of_squares - part.sum_of_squares).max(0.0) * count as f64;
        let widest_gap = (room / all.count as f64 / part.count as f64).sqrt();
        part.total = part.total.max((all.mean() - widest_gap) * part.count as f64);
        // The smallest sample is among the others, and the largest is not.
        (part.min, part.max) = (all.min, f64::NEG_INFINITY);
        self.without(&others)
    }

    pub fn distribution(&self) -> Option<Distribution> {
        let Moments { count, total, sum_of_squares, min, max } = self.moments;
        Some(Distribution {
            median: self.quantile(0.5)?,
            p95: self.quantile(0.95)?,
            p99: self.quantile(0.99)?,
            mean: self.moments.mean(),
            std_dev: (count > 1).then(|| (sum_of_squares / (count - 1) as f64).sqrt()),
            count,
            total,
            min,
            max,
        })
    }

    /// Interpolated as NumPy does. The buckets alone would call the lower of two samples their median.
    fn quantile(&self, q: f64) -> Option<f64> {
        let Moments { count, min, max, .. } = self.moments;
        let last = count.checked_sub(1)? as f64;
        let at = |rank: f64| match rank {
            0.0 => Some(min),
            _ if rank >= last => Some(max),
            _ => Some(self.buckets.at(rank as u64)?.clamp(min, max)),
        };
        let rank = q * last;
        let (below, above) = (at(rank.floor())?, at(rank.ceil())?);
        Some(below + (above - below) * rank.fract())
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    count: u64,
    total: f64,
    sum_of_squares: f64,
    min: f64,
    max: f64,
    #[serde(default)]
    first_bucket: i32,
    #[serde(default)]
    counts: Vec<u64>,
    /// What version 1 has in place of those two.
    #[serde(default, skip_serializing)]
    buckets: Vec<(i32, u64)>,
}

impl From<Samples> for Saved {
    fn from(Samples { moments, buckets }: Samples) -> Self {
        let Moments { count, total, sum_of_squares, min, max } = moments;
        let (first_bucket, counts) = buckets.into_counts();
        Self { count, total, sum_of_squares, min, max, first_bucket, counts, buckets: Vec::new() }
    }
}

impl TryFrom<Saved> for Samples {
    type Error = &'static str;

    fn try_from(saved: Saved) -> Result<Self, Self::Error> {
        let Saved { count, total, sum_of_squares, min, max, first_bucket, counts, buckets } = saved;
        let in_range = [total, sum_of_squares, min, max].iter().all(|x| (0.0..1e100).contains(x));
        if !in_range || min > max || count > MAX_SAVED_COUNT {
            return Err("a figure is out of range");
        }
        let buckets = if buckets.is_empty() {
            Buckets::load(count, first_bucket, counts)?
        } else {
            Buckets::load_pairs(count, &buckets)?
        };
        if buckets.has_zeros() && min > SMALLEST {
            return Err("the buckets hold less than the count");
        }
        Ok(Self { moments: Moments { count, total, sum_of_squares, min, max }, buckets })
    }
}

#[test]
fn taking_out_the_warm_up_or_the_largest_leaves_the_figures_of_the_rest() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [mut warm_up, mut rest] = [Samples::default(), Samples::default()];
        (0..3).for_each(|_| warm_up.add(1.0 + random.f64()));
        (0..100).for_each(|_| rest.add(0.02 + 0.01 * random.f64()));
        let mut all = warm_up.clone();
        all.merge(&rest);
        let figures = |samples: Samples| {
            let Distribution { count, mean, std_dev, min, median, max, .. } =
                samples.distribution().unwrap();
            [count as f64, mean, std_dev.unwrap(), min, median, max]
        };
        for (part, tolerance) in [(warm_up, 0.01), (all.largest(3), 0.02)] {
            let (found, truth) = (figures(all.without(&part)), figures(rest.clone()));
            for (found, truth) in found.into_iter().zip(truth) {
                assert!((found / truth - 1.0).abs() < tolerance, "seed {seed}: {found}, {truth}");
            }
        }
    }
}
