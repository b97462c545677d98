//! What the examples and tests share. Nothing here uses tracing-gpu.

mod backend;
mod cpu;
mod cuda;
mod driver;
pub mod jobs;
pub mod loops;
pub mod made_up;
mod network;
mod paced;
pub mod pipelines;
mod pool;
pub mod simulator;
mod spin;

pub use backend::{Backend, Matrix};
pub use cpu::Cpu;
pub use cuda::Cuda;
pub use driver::{NoGpu, open_device};
pub use network::{Batch, Dataset, Network};
pub use paced::Paced;
pub use pool::{cache_in_pool, fragment_heap};
pub use spin::Spin;

/// The examples only print their errors.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
