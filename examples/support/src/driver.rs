//! Opens a GPU, or says why there is none.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaContext;
use libloading::Library;

/// In the order that cudarc tries them.
const LIBRARIES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// Why no GPU could be opened.
#[derive(Debug)]
pub struct NoGpu {
    /// What is missing.
    pub cause: String,
    /// What to do about it.
    pub remedy: &'static str,
}

impl fmt::Display for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

impl std::error::Error for NoGpu {}

fn no_gpu(cause: impl Into<String>, remedy: &'static str) -> NoGpu {
    NoGpu { cause: cause.into(), remedy }
}

/// Initialises CUDA by hand, since cudarc panics on a missing library or symbol.
fn initialise() -> Result<(), NoGpu> {
    let install = "install NVIDIA's driver, or start the container with --gpus all";
    // SAFETY: the driver's initialisers have no preconditions.
    let library = LIBRARIES.iter().find_map(|name| unsafe { Library::new(*name) }.ok());
    let library =
        library.ok_or_else(|| no_gpu("no NVIDIA driver (libcuda.so.1) was found", install))?;
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: this is the signature in cuda.h.
    let init = unsafe { library.get::<unsafe extern "system" fn(u32) -> i32>("cuInit") };
    let init =
        init.map_err(|_| no_gpu("the libcuda that was found is not a CUDA driver", install))?;
    // SAFETY: 0 is the only valid flag.
    match unsafe { init(0) } {
        0 => Ok(()),
        34 => Err(no_gpu(
            "the libcuda that was found is the toolkit's stub",
            "take the toolkit's `stubs` folder off the library path",
        )),
        100 => Err(no_gpu(
            "the NVIDIA driver sees no device",
            "check nvidia-smi and CUDA_VISIBLE_DEVICES",
        )),
        code => Err(no_gpu(
            format!("cuInit returned CUDA error {code}"),
            "check nvidia-smi; after a driver upgrade, reboot",
        )),
    }
}

/// Opens the primary context of CUDA's device `ordinal`.
pub fn open_device(ordinal: usize) -> Result<Arc<CudaContext>, NoGpu> {
    initialise()?;
    let context = CudaContext::new(ordinal).map_err(|error| {
        no_gpu(format!("device {ordinal} could not be opened ({:?})", error.0), "check nvidia-smi")
    })?;
    // SAFETY: no buffer is ever used on two streams. With tracking, cudarc would synchronise and
    // record events of its own.
    unsafe { context.disable_event_tracking() };
    Ok(context)
}
