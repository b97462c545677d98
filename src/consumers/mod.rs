//! What is made of the finished records. No file here knows of another.
//!
//! Two more readers are in `export/`: the timeline, and the exported span itself.

mod active_time;
mod callback;
mod exemplars;
mod gpu_time;
mod memory;
mod summary;
mod timer_metrics;
mod verdict;

pub use active_time::ActiveTimeConsumer;
pub use callback::{Callback, CallbackConsumer, ResolvedSpan};
#[cfg(feature = "_otlp")]
pub use exemplars::Exemplar;
pub use exemplars::Exemplars;
pub use gpu_time::GpuTimeMetrics;
pub use memory::MemoryConsumer;
pub use summary::SummaryConsumer;
pub use timer_metrics::{TimerMetrics, duration_bounds};
pub use verdict::VerdictConsumer;
