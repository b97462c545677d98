//! The simulator's controls (see `tests/sim/src/control.rs`), and a stream on it.

use std::ffi::{CString, c_char};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cudarc::driver::sys::{self, CUstream};
use cudarc::driver::{CudaGraph, CudaSlice, CudaStream, DriverError};
use example_support::{Spin, open_device};
use libloading::Library;
use tracing::Span;
use tracing_gpu::Stream;

// SAFETY: the simulator has no initialisers.
static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

pub fn set(name: &str, value: i64) {
    let name = CString::new(name).unwrap();
    // SAFETY: this is its signature, and the name is a C string.
    unsafe {
        LIBRARY.get::<extern "C" fn(*const c_char, i64)>("simSet").unwrap()(name.as_ptr(), value)
    }
}

pub fn get(name: &str) -> i64 {
    let name = CString::new(name).unwrap();
    // SAFETY: this is its signature, and the name is a C string.
    unsafe { LIBRARY.get::<extern "C" fn(*const c_char) -> i64>("simGet").unwrap()(name.as_ptr()) }
}

/// Lets every held stream go on.
pub fn release() {
    set("release", 1);
}

/// Keeps `function` from returning in the context of GPU `index`, or lets it return again.
pub fn block(function: &str, index: usize, is_blocked: bool) {
    set(&format!("block.{function}.{index}"), is_blocked.into());
}

pub fn await_a_blocked_call() {
    let before = get("calls_blocked");
    super::eventually("a call to block", || (get("calls_blocked") > before).then_some(()));
}

/// When this thread's last kernel truly ends, in `wall_seconds`. Its stream must not be held.
pub fn kernel_end() -> f64 {
    get("kernel_end") as f64 / 1e9
}

/// The UUID of NVML's GPU `index`.
pub fn uuid(index: usize) -> String {
    format!("GPU-513a000d-0e0f-4001-8002-0000000000{index:02x}")
}

#[derive(Clone)]
pub struct Gpu {
    pub cuda: Arc<CudaStream>,
    pub stream: Stream,
    spin: Spin,
}

impl Gpu {
    pub fn new() -> Self {
        Self::on_device(0)
    }

    pub fn on_device(ordinal: usize) -> Self {
        Self::on(open_device(ordinal).unwrap().new_stream().unwrap())
    }

    pub fn on(cuda: Arc<CudaStream>) -> Self {
        Self { stream: Stream::new(&cuda), spin: Spin::new(cuda.context()).unwrap(), cuda }
    }

    pub fn id(&self) -> i64 {
        self.stream.id()
    }

    /// Stops the stream until [`release`]. Work queued meanwhile then runs without gaps, so its
    /// durations are exact however slow the host was.
    pub fn hold(&self) {
        self.cuda.context().bind_to_thread().unwrap();
        // SAFETY: this is its signature.
        let hold = unsafe { LIBRARY.get::<extern "C" fn(CUstream) -> i32>("simHold") }.unwrap();
        assert_eq!(hold(self.cuda.cu_stream()), 0);
    }

    pub fn launch(&self, length: Duration) {
        self.spin.launch(&self.cuda, length).unwrap();
    }

    pub fn span(&self, name: &str) -> Span {
        tracing::info_span!("named", otel.name = name, gpu.stream = self.id())
    }

    /// One kernel in a span of its own.
    pub fn timed(&self, name: &str, length: Duration) {
        self.span(name).in_scope(|| self.launch(length));
    }

    /// In global mode, the strictest.
    pub fn begin_capture(&self) {
        self.cuda.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    }

    pub fn end_capture(&self) -> Result<CudaGraph, DriverError> {
        self.cuda.end_capture(sys::CUgraphInstantiate_flags(0)).map(Option::unwrap)
    }

    pub fn allocate(&self, mebibytes: usize) -> CudaSlice<u8> {
        // SAFETY: no test reads the memory.
        unsafe { self.cuda.alloc(mebibytes << 20) }.unwrap()
    }

    pub fn cache_in_pool(&self, bytes: usize) {
        example_support::cache_in_pool(&self.cuda, bytes).unwrap();
    }
}
