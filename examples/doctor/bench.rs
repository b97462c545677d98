//! What every check works with, and what it answers.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use example_support::{Result, Spin};
use tracing_gpu::Stream;

use crate::recording::Recording;

pub const CONNECTIONS: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

pub struct Bench {
    pub recording: Recording,
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub gpu: Stream,
    pub spin: Spin,
}

impl Bench {
    pub fn new(recording: Recording, context: Arc<CudaContext>) -> Result<Self> {
        let stream = context.new_stream()?;
        Ok(Self {
            recording,
            gpu: Stream::new(&stream),
            spin: Spin::new(&context)?,
            context,
            stream,
        })
    }

    pub fn another_stream(&self) -> Result<(Arc<CudaStream>, Stream)> {
        let stream = self.context.new_stream()?;
        Ok((stream.clone(), Stream::new(&stream)))
    }
}

/// Each carries the figures that it rests on.
pub enum Finding {
    Passed(String),
    Failed(String),
    /// A figure with no target.
    Measured(String),
    /// This device lacks what the check is about.
    Skipped(String),
}

impl Finding {
    pub fn of(passed: bool, figures: String) -> Result<Self> {
        Ok(if passed { Self::Passed(figures) } else { Self::Failed(figures) })
    }
}

/// One slow wake-up of the host must not decide a check.
pub fn median(mut values: Vec<f64>) -> Result<f64> {
    values.sort_by(f64::total_cmp);
    Ok(*values.get(values.len() / 2).ok_or("no span had the figure")?)
}

/// Whether this process has asked CUDA for one hardware queue, as Megatron-style jobs do.
pub fn has_one_connection() -> bool {
    std::env::var(CONNECTIONS).is_ok_and(|count| count.trim() == "1")
}
