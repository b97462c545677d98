//! A stream on the simulator that tracing-gpu has not been given, for kernels and copies.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use example_support::{Spin, open_device};

pub struct PlainStream {
    pub cuda: Arc<CudaStream>,
    spin: Spin,
    copy: CudaFunction,
}

impl PlainStream {
    pub fn new() -> Self {
        let context = open_device(0).unwrap();
        let source = ".visible .entry copy_ns(.param .u64 nanoseconds)\n{\nret;\n}";
        let copy = context.load_module(source.into()).unwrap().load_function("copy_ns").unwrap();
        Self { cuda: context.new_stream().unwrap(), spin: Spin::new(&context).unwrap(), copy }
    }

    pub fn launch(&self, length: Duration) {
        self.spin.launch(&self.cuda, length).unwrap();
    }

    /// It takes the stream's time as a kernel does, and is not in NVML's utilisation.
    pub fn copy(&self, length: Duration) {
        let (nanoseconds, shape) = (length.as_nanos() as u64, LaunchConfig::for_num_elems(1));
        // SAFETY: it takes one `u64`, and touches no memory.
        unsafe { self.cuda.launch_builder(&self.copy).arg(&nanoseconds).launch(shape) }.unwrap();
    }
}
