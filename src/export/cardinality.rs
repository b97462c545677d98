//! The limit on series that each of our meter providers has.

use opentelemetry_sdk::metrics::{Instrument, Stream};

use crate::base::names::{GPU_ACTIVE_TIME, GPU_TIME, GPU_UNKNOWN_TIME};
use crate::usage::MAX_GPU_TIME_SERIES;

/// The SDK would pool all but 2,000 series, and lose their timers and devices with the labels.
pub fn gpu_time_view(instrument: &Instrument) -> Option<Stream> {
    let stream = || Stream::builder().with_cardinality_limit(2 * MAX_GPU_TIME_SERIES).build().ok();
    [GPU_TIME, GPU_ACTIVE_TIME, GPU_UNKNOWN_TIME].contains(&instrument.name()).then(stream)?
}
