//! Statistics of a series of numbers, in constant memory.

use serde::{Deserialize, Deserializer, Serialize};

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

    /// This is `merge` for one value, with one division in place of three.
    fn add(&mut self, value: f64) {
        if self.count == 0 {
            (self.min, self.max) = (value, value);
        } else {
            let count = self.count as f64;
            self.sum_of_squares += (value * count - self.total).powi(2) / (count * (count + 1.0));
            (self.min, self.max) = (self.min.min(value), self.max.max(value));
        }
        self.count = self.count.saturating_add(1);
        self.total += value;
    }

    fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            let (ours, theirs) = (self.count as f64, other.count as f64);
            let between = (other.mean() - self.mean()).powi(2) * ours * theirs / (ours + theirs);
            self.sum_of_squares += other.sum_of_squares + between;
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

    pub fn add(&mut self, value: f64) {
        let value = value.max(0.0);
        self.moments.add(value);
        self.buckets.add(value);
    }

    pub fn merge(&mut self, other: &Self) {
        self.moments.merge(&other.moments);
        self.buckets.merge(&other.buckets);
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
    #[serde(default, deserialize_with = "roomy")]
    counts: Vec<u64>,
    /// What version 1 has in place of those two.
    #[serde(default, skip_serializing)]
    buckets: Vec<(i32, u64)>,
}

/// Growing each list from nothing would be a tenth of the time of a merge.
fn roomy<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<u64>, D::Error> {
    let mut counts = Vec::with_capacity(64);
    Vec::deserialize_in_place(list, &mut counts).map(|()| counts)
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
