//! What NVML says of a card, which both the verdict and active time rest on.

use super::intervals::Interval;

/// One of NVML's samples of a card on which this process has a stream.
///
/// A card's samples come in order, up to a few seconds after their periods, which do not overlap.
/// There are gaps where NVML gave none.
#[derive(Clone, Debug)]
pub struct Utilization {
    /// CUDA's number for the card.
    pub ordinal: usize,
    /// In seconds since telemetry started. The work may have been up to [`Self::LAG`] earlier.
    pub period: Interval,
    /// The part of the period in which any process's kernel ran, in whole percents. Copies do not count.
    pub fraction: f64,
    /// Another process used the card then, or may have.
    pub has_other_process: bool,
}

impl Utilization {
    /// NVML does not promise when it stamps a sample, so work may show in one that is this much later.
    pub const LAG: f64 = 1.0;
    /// A `fraction` of whole percents may be this far off.
    pub const ROUNDING: f64 = 0.01;
}
