//! Counts on a logarithmic scale, as in a DDSketch, for quantiles in constant memory.
//!
//! The crates for that hide their buckets, which are our saved format, and take a logarithm for
//! each one that is loaded: too slow for merging a large job.

/// The quantiles' relative error. It sets the buckets' bounds, so it is part of the saved format.
const ACCURACY: f64 = 0.009;
/// ln γ, where γ = 1.009 / 0.991.
const LOG_WIDTH: f64 = 0.018_000_486_023_620_962;
/// Values up to this count as zero.
pub const SMALLEST: f64 = 1e-9;
/// 115 days. Larger values count as this.
const LARGEST: f64 = 1e7;
/// The keys of the buckets from the smallest value to the largest.
const KEYS: std::ops::RangeInclusive<i32> = -1152..=895;
const OUT_OF_RANGE: &str = "a bucket is out of range";

/// Bucket k holds the values from γᵏ up to γᵏ⁺¹.
#[derive(Clone, Default)]
pub struct Buckets {
    zeros: u64,
    first_key: i32,
    counts: Vec<u64>,
}

fn value_of(key: i32) -> f64 {
    (f64::from(key) * LOG_WIDTH).exp() * (1.0 + ACCURACY)
}

impl Buckets {
    /// Of `count` samples, those in no bucket were zero.
    pub fn load(count: u64, first_key: i32, counts: Vec<u64>) -> Result<Self, &'static str> {
        let room = KEYS.end().saturating_sub(first_key).saturating_add(1) as usize;
        if !KEYS.contains(&first_key) || counts.len() > room {
            return Err(OUT_OF_RANGE);
        }
        let zeros = counts.iter().try_fold(count, |left, &count| left.checked_sub(count));
        Ok(Self { zeros: zeros.ok_or("the buckets hold more than the count")?, first_key, counts })
    }

    /// From the `(key, count)` pairs of format version 1.
    pub fn load_pairs(count: u64, pairs: &[(i32, u64)]) -> Result<Self, &'static str> {
        let mut buckets = Self::default();
        for &(key, count) in pairs {
            if !KEYS.contains(&key) {
                return Err(OUT_OF_RANGE);
            }
            let bucket = &mut buckets.cover(key, 1)[0];
            *bucket = bucket.saturating_add(count);
        }
        Self::load(count, buckets.first_key, buckets.counts)
    }

    /// The first key, and the counts from there on.
    pub fn into_counts(self) -> (i32, Vec<u64>) {
        (self.first_key, self.counts)
    }

    pub fn has_zeros(&self) -> bool {
        self.zeros > 0
    }

    pub fn add(&mut self, value: f64) {
        if value > SMALLEST {
            let key = (value.min(LARGEST).ln() / LOG_WIDTH).floor() as i32;
            self.cover(key, 1)[0] += 1;
        } else {
            self.zeros += 1;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.zeros = self.zeros.saturating_add(other.zeros);
        if !other.counts.is_empty() {
            let ours = self.cover(other.first_key, other.counts.len());
            ours.iter_mut().zip(&other.counts).for_each(|(a, b)| *a = a.saturating_add(*b));
        }
    }

    /// `part` is some of its own samples.
    pub fn remove(&mut self, part: &Self) {
        self.zeros = self.zeros.saturating_sub(part.zeros);
        if !part.counts.is_empty() {
            let ours = self.cover(part.first_key, part.counts.len());
            ours.iter_mut().zip(&part.counts).for_each(|(a, b)| *a = a.saturating_sub(*b));
        }
    }

    /// Keeps only the `count` smallest samples.
    pub fn truncate(&mut self, mut count: u64) {
        for bucket in [&mut self.zeros].into_iter().chain(&mut self.counts) {
            *bucket = count.min(*bucket);
            count -= *bucket;
        }
    }

    /// Each value, to within the accuracy, with how many samples have it. The smallest comes first.
    pub fn values(&self) -> impl Iterator<Item = (f64, u64)> {
        let counts = (self.first_key..).zip(self.counts.iter().copied());
        let above_zero = counts.filter(|&(_, count)| count > 0).map(|(key, n)| (value_of(key), n));
        (self.zeros > 0).then_some((0.0, self.zeros)).into_iter().chain(above_zero)
    }

    /// The sample that has `rank` samples below it, to within the accuracy.
    pub fn at(&self, rank: u64) -> Option<f64> {
        let Some(mut left) = rank.checked_sub(self.zeros) else { return Some(0.0) };
        for (key, &count) in (self.first_key..).zip(&self.counts) {
            if left < count {
                return Some(value_of(key));
            }
            left -= count;
        }
        None
    }

    /// The counts of `length` buckets from `key` on, made if need be.
    fn cover(&mut self, key: i32, length: usize) -> &mut [u64] {
        if self.counts.is_empty() {
            self.first_key = key;
        } else if key < self.first_key {
            self.counts.splice(..0, std::iter::repeat_n(0, (self.first_key - key) as usize));
            self.first_key = key;
        }
        let start = (key - self.first_key) as usize;
        if self.counts.len() < start + length {
            self.counts.resize(start + length, 0);
        }
        &mut self.counts[start..start + length]
    }
}
