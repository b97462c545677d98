//! What every check works with, and what it answers.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use example_support::{Result, Spin};
use tracing_gpu::Stream;

use crate::recording::Recording;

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
}

/// Each carries the figures that it rests on.
pub enum Finding {
    Passed(String),
    Failed(String),
    /// A figure with no target.
    Measured(String),
    /// This device lacks what the check is about.
    Skipped(&'static str),
}

impl Finding {
    pub fn of(passed: bool, figures: String) -> Result<Self> {
        Ok(if passed { Self::Passed(figures) } else { Self::Failed(figures) })
    }
}
