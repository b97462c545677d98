//! Why steps are slow.
//!
//! An event that the host records at one time and the device reaches at a later one proves that
//! the stream had work in between. So each moment of a step is *busy* (there was such a backlog),
//! *idle* (no GPU span was open or unfinished), or neither: inside a GPU span whose stream kept up
//! with the host, where events cannot tell small launches from a synchronise.

mod decide;
mod evidence;
mod intervals;
mod judge;
mod timeline;

pub use decide::{Bound, Verdict};
pub use judge::Judge;
pub use timeline::{OnDevice, Timeline};
