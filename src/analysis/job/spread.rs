//! One figure across ranks.

use std::fmt;

use serde::Serialize;

/// One figure across the ranks that have it. Everything in it is exact.
#[derive(Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Spread {
    /// How many ranks have it; at least 1.
    pub ranks: usize,
    /// The sum of their figures.
    pub sum: f64,
    /// Their mean.
    pub mean: f64,
    /// Their sample standard deviation, which a single rank does not have.
    pub std_dev: Option<f64>,
    /// The smallest.
    pub min: f64,
    /// The lowest rank that has the smallest.
    pub min_rank: u32,
    /// The largest.
    pub max: f64,
    /// The lowest rank that has the largest.
    pub max_rank: u32,
    #[serde(skip)]
    sorted: Vec<f64>,
}

impl Spread {
    /// From ranks in order. A figure that is not finite counts as absent.
    pub(super) fn of(figures: impl Iterator<Item = (u32, f64)>) -> Option<Self> {
        let figures: Vec<_> = figures.filter(|(_, figure)| figure.is_finite()).collect();
        let mut sorted: Vec<f64> = figures.iter().map(|&(_, figure)| figure).collect();
        sorted.sort_unstable_by(f64::total_cmp);
        let (ranks, min, max) = (sorted.len(), *sorted.first()?, *sorted.last()?);
        let rank_with = |wanted| figures.iter().find(|&&(_, f)| f == wanted).map(|&(rank, _)| rank);
        let sum: f64 = sorted.iter().sum();
        let mean = sum / ranks as f64;
        let squares: f64 = sorted.iter().map(|figure| (figure - mean).powi(2)).sum();
        let std_dev = (ranks > 1).then(|| (squares / (ranks - 1) as f64).sqrt());
        let (min_rank, max_rank) = (rank_with(min)?, rank_with(max)?);
        Some(Self { ranks, sum, mean, std_dev, min, min_rank, max, max_rank, sorted })
    }

    /// Interpolated linearly, as NumPy and PyTorch do. `fraction` is clamped to between 0 and 1.
    pub fn quantile(&self, fraction: f64) -> f64 {
        let position = fraction.clamp(0.0, 1.0) * (self.sorted.len() - 1) as f64;
        let [below, above] = [position.floor(), position.ceil()].map(|at| self.sorted[at as usize]);
        below + (above - below) * position.fract()
    }

    /// verl's tail ratio: the fraction of ranks that are strictly above the (100 − `k`)th
    /// percentile. It is near `k`% however slow they are; [`Straggler`](crate::Straggler) says that.
    pub fn tail_share(&self, k: f64) -> f64 {
        let threshold = self.quantile(1.0 - k / 100.0);
        self.sorted.iter().filter(|&&figure| figure > threshold).count() as f64
            / self.sorted.len() as f64
    }
}

impl fmt::Debug for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spread")
            .field("ranks", &self.ranks)
            .field("mean", &self.mean)
            .field("min", &(self.min, self.min_rank))
            .field("max", &(self.max, self.max_rank))
            .finish_non_exhaustive()
    }
}
