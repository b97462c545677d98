//! Statistics of a series of numbers, in constant memory.

use serde::{Deserialize, Serialize};
use sketches_ddsketch::{Config, DDSketch};

/// The quantiles' relative error. It sets the buckets' bounds, so it is part of the saved format.
const ACCURACY: f64 = 0.009;
const SMALLEST: f64 = 1e-9;
/// 115 days. Larger values are exact in everything but the quantiles.
const LARGEST: f64 = 1e7;
/// Twice what that range needs, so that the sketch never has to give up accuracy.
const BUCKETS: u32 = 4096;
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

    fn merge(&mut self, other: &Self) {
        if self.count == 0 {
            *self = *other;
        } else if other.count > 0 {
            let (ours, theirs) = (self.count as f64, other.count as f64);
            let between = (other.mean() - self.mean()).powi(2) * ours * theirs / (ours + theirs);
            self.sum_of_squares += other.sum_of_squares + between;
            self.count += other.count;
            self.total += other.total;
            (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        }
    }
}

/// Numbers that are not negative.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "Saved", try_from = "Saved")]
pub struct Samples {
    moments: Moments,
    sketch: DDSketch,
}

fn config() -> Config {
    Config::new(ACCURACY, BUCKETS, SMALLEST)
}

impl Default for Samples {
    fn default() -> Self {
        Self { moments: Moments::default(), sketch: DDSketch::new(config()) }
    }
}

impl Samples {
    pub fn is_empty(&self) -> bool {
        self.moments.count == 0
    }

    pub fn add(&mut self, value: f64) {
        let value = value.max(0.0);
        let one = Moments { count: 1, total: value, sum_of_squares: 0.0, min: value, max: value };
        self.moments.merge(&one);
        self.sketch.add(value.min(LARGEST));
    }

    pub fn merge(&mut self, other: &Self) {
        self.moments.merge(&other.moments);
        // It fails only for another configuration, and there is one.
        let _ = self.sketch.merge(&other.sketch);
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

    /// Interpolated as NumPy does. The sketch alone would call the lower of two samples their median.
    fn quantile(&self, q: f64) -> Option<f64> {
        let Moments { count, min, max, .. } = self.moments;
        let last = count.checked_sub(1)? as f64;
        let at = |rank: f64| match rank {
            0.0 => Some(min),
            _ if rank >= last => Some(max),
            // The half keeps rounding from choosing the rank below.
            _ => Some(self.sketch.quantile((rank + 0.5) / last).ok()??.max(min).min(max)),
        };
        let rank = q * last;
        let (below, above) = (at(rank.floor())?, at(rank.ceil())?);
        Some(below + (above - below) * rank.fract())
    }
}

/// The sketch's own serial forms are its internals, and a damaged one can make it panic.
#[derive(Serialize, Deserialize)]
struct Saved {
    count: u64,
    total: f64,
    sum_of_squares: f64,
    min: f64,
    max: f64,
    /// `(k, n)`: n samples were from γᵏ up to γᵏ⁺¹, where γ = 1.009 / 0.991. The rest were zero.
    buckets: Vec<(i32, u64)>,
}

/// The sketch shows its buckets only to serde.
fn buckets(sketch: &DDSketch) -> Option<Vec<(i32, u64)>> {
    let store = serde_json::to_value(sketch).ok()?.get_mut("store")?.take();
    let first = i32::deserialize(store.get("offset")?).ok()?;
    let counts = Vec::<u64>::deserialize(store.get("bins")?).ok()?;
    Some((first..).zip(counts).filter(|&(_, count)| count > 0).collect())
}

impl From<Samples> for Saved {
    fn from(Samples { moments, sketch }: Samples) -> Self {
        let Moments { count, total, sum_of_squares, min, max } = moments;
        Self {
            count,
            total,
            sum_of_squares,
            min,
            max,
            buckets: buckets(&sketch).unwrap_or_default(),
        }
    }
}

impl TryFrom<Saved> for Samples {
    type Error = &'static str;

    fn try_from(saved: Saved) -> Result<Self, Self::Error> {
        let Saved { count, total, sum_of_squares, min, max, buckets } = saved;
        let in_range = [total, sum_of_squares, min, max].iter().all(|x| (0.0..1e100).contains(x));
        if !in_range || min > max || count > MAX_SAVED_COUNT {
            return Err("a figure is out of range");
        }
        let (config, mut zeros) = (config(), count);
        let keys = config.key(SMALLEST)..=config.key(LARGEST);
        let mut sketch = DDSketch::new(config);
        for (key, count) in buckets {
            zeros = zeros.checked_sub(count).ok_or("the buckets hold more than the count")?;
            if !keys.contains(&key) {
                return Err("a bucket is out of range");
            }
            sketch.add_with_count(config.value(key), count);
        }
        if zeros > 0 && min > SMALLEST {
            return Err("the buckets hold less than the count");
        }
        sketch.add_with_count(0.0, zeros);
        Ok(Self { moments: Moments { count, total, sum_of_squares, min, max }, sketch })
    }
}
