//! A kernel of known length.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::Result;

/// A kernel that does nothing for as long as it is told.
#[derive(Clone)]
pub struct Spin(CudaFunction);

impl Spin {
    /// Loads it for the streams of `context`.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let module = context.load_module(Ptx::from_src(include_str!("spin.ptx")))?;
        Ok(Self(module.load_function("spin_ns")?))
    }

    /// Queues it, and returns at once.
    pub fn launch(&self, stream: &CudaStream, length: Duration) -> Result {
        let nanoseconds = u64::try_from(length.as_nanos())?;
        let one_thread =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the kernel takes one `u64`, and touches no memory.
        unsafe { stream.launch_builder(&self.0).arg(&nanoseconds).launch(one_thread) }?;
        Ok(())
    }
}
