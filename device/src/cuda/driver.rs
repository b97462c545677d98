//! The CUDA driver, as a table of the few functions we call.
//!
//! These calls do not go through cudarc. It panics on a missing library or symbol, its result
//! type is a closed enum, its safe calls take errors that belong to the application and leave
//! the thread's context changed, and its event timing synchronises.
//!
//! Nothing here initialises CUDA or creates a context.

use std::error::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use libloading::Library;

use crate::fault::{Code, Fault, SUCCESS};
use crate::process::{is_exiting, unless_exiting};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A context, stream, event or pool. It is never dereferenced, so any thread may hold one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Raw(pub usize);

impl Raw {
    pub const NULL: Self = Self(0);
    pub const LEGACY_STREAM: Self = Self(1);
    /// A different stream on every thread.
    pub const PER_THREAD_STREAM: Self = Self(2);

    pub fn of(pointer: *mut c_void) -> Self {
        Self(pointer.expose_provenance())
    }

    /// Whether this stream handle means "the default stream of the current context".
    pub fn is_default_stream(self) -> bool {
        self.0 <= Self::PER_THREAD_STREAM.0
    }
}

/// Declares a table of functions. Each takes the first of its symbols that the library has.
macro_rules! table {
    ($table:ident { $($field:ident($($argument:ty),*) = $($symbol:literal)|+;)* }) => {
        pub struct $table {
            $(pub $field: unsafe extern "system" fn($($argument),*) -> Code,)*
        }

        impl $table {
            /// Fails with the name of a missing symbol.
            fn find_in(library: &Library) -> Result<Self, &'static str> {
                Ok(Self { $($field: {
                    let symbols = [$($symbol),+];
                    // SAFETY: the signature is the one in cuda.h, and the library is never unloaded.
                    let found = symbols.iter().find_map(|name| unsafe { library.get(*name) }.ok());
                    *found.ok_or(symbols[0])?
                },)* })
            }
        }
    };
}

// The unsuffixed names of the `_v2` functions still exist, with older signatures or meanings.
table!(Timing {
    current_context(*mut Raw) = "cuCtxGetCurrent";
    push_context(Raw) = "cuCtxPushCurrent_v2";
    pop_context(*mut Raw) = "cuCtxPopCurrent_v2";
    context_device(*mut c_int) = "cuCtxGetDevice";
    device_uuid(*mut [u8; 16], c_int) = "cuDeviceGetUuid_v2";
    device_name(*mut c_char, c_int, c_int) = "cuDeviceGetName";
    exchange_capture_mode(*mut c_uint) = "cuThreadExchangeStreamCaptureMode";
    stream_context(Raw, *mut Raw) = "cuStreamGetCtx";
    stream_is_capturing(Raw, *mut c_uint) = "cuStreamIsCapturing";
    create_stream(*mut Raw, c_uint) = "cuStreamCreate";
    destroy_stream(Raw) = "cuStreamDestroy_v2";
    synchronize_stream(Raw) = "cuStreamSynchronize";
    create_event(*mut Raw, c_uint) = "cuEventCreate";
    destroy_event(Raw) = "cuEventDestroy_v2";
    record_event(Raw, Raw) = "cuEventRecord";
    query_event(Raw) = "cuEventQuery";
    elapsed_ms(*mut f32, Raw, Raw) = "cuEventElapsedTime_v2" | "cuEventElapsedTime";
    memory_info(*mut usize, *mut usize) = "cuMemGetInfo_v2";
});

table!(Pools {
    device_pool(*mut Raw, c_int) = "cuDeviceGetMemPool";
    attribute(Raw, c_uint, *mut u64) = "cuMemPoolGetAttribute";
    set_attribute(Raw, c_uint, *const u64) = "cuMemPoolSetAttribute";
    trim_to(Raw, usize) = "cuMemPoolTrimTo";
});

table!(Bus {
    pci_bus_id(*mut c_char, c_int, c_int) = "cuDeviceGetPCIBusId";
});

// Green contexts came with CUDA 12.4, which has only the second way to ask about them.
table!(BothContexts {
    of_stream(Raw, *mut Raw, *mut Raw) = "cuStreamGetCtx_v2";
});

table!(GreenContext {
    of_stream(Raw, *mut Raw) = "cuStreamGetGreenCtx";
});

pub struct Driver {
    pub api: Timing,
    pub pools: Option<Pools>,
    pub bus: Option<Bus>,
    both_contexts: Option<BothContexts>,
    green_context: Option<GreenContext>,
}

static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();

/// Relaxes this thread's capture mode for a callback of the application's, which may call CUDA at
/// a moment that we chose. It does not load the driver: a program without one captures nothing.
pub fn relax_capture_mode() -> Option<Relaxed> {
    (DRIVER.get().is_some() || is_loaded()).then(|| Driver::get().ok()?.relax().ok())?
}

/// Drops something of the application's whose destructor may call a driver. Once the process is
/// exiting, it is left to the operating system.
pub fn drop_device_resources<T>(resources: T) {
    let Some(_before_exit) = unless_exiting() else { return std::mem::forget(resources) };
    let _relaxed = relax_capture_mode();
    drop(resources);
}

fn is_loaded() -> bool {
    #[cfg(windows)]
    let library = libloading::os::windows::Library::open_already_loaded(LIBRARY);
    #[cfg(unix)]
    // SAFETY: with this flag nothing is loaded, so no initialiser runs.
    let library = unsafe {
        libloading::os::unix::Library::open(Some(LIBRARY), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
    };
    library.is_ok()
}

pub fn check(name: &'static str, code: Code) -> Result<(), Fault> {
    if code == SUCCESS { Ok(()) } else { Err(Fault::Call { name, code }) }
}

impl Driver {
    pub fn get() -> Result<&'static Self, Fault> {
        if is_exiting() {
            return Err(Fault::Exiting);
        }
        DRIVER.get_or_init(Self::load).as_ref().map_err(|reason| Fault::NoDriver(reason))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: the driver's initialisers have no preconditions, and do not initialise CUDA.
        let library = unsafe { Library::new(LIBRARY) }.map_err(|error| {
            let cause = error.source().unwrap_or(&error);
            format!("the NVIDIA driver could not be loaded ({cause})")
        })?;
        // Never unloaded, since the tables point into it.
        let library = &*ManuallyDrop::new(library);
        let api = Timing::find_in(library).map_err(|symbol| {
            format!("{LIBRARY} lacks {symbol}; it must be a driver for CUDA 11.8 or later")
        })?;
        Ok(Self {
            api,
            pools: Pools::find_in(library).ok(),
            bus: Bus::find_in(library).ok(),
            both_contexts: BothContexts::find_in(library).ok(),
            green_context: GreenContext::find_in(library).ok(),
        })
    }

    pub fn current_context(&self) -> Result<Raw, Fault> {
        let mut context = Raw::NULL;
        // SAFETY: the pointer is to a live local.
        check("cuCtxGetCurrent", unsafe { (self.api.current_context)(&mut context) })?;
        Ok(context)
    }

    /// Makes `context` current until the guard is dropped.
    ///
    /// # Safety
    /// The context must outlive the guard.
    pub unsafe fn make_current(&'static self, context: Raw) -> Result<CurrentContext, Fault> {
        let pushed = self.current_context()? != context;
        if pushed {
            // SAFETY: the caller vouches for the context.
            check("cuCtxPushCurrent", unsafe { (self.api.push_context)(context) })?;
        }
        Ok(CurrentContext { driver: self, pushed, this_thread: PhantomData })
    }

    /// Fails with [`Fault::Capturing`] if an event recorded on `stream` would disturb a capture.
    ///
    /// # Safety
    /// The stream must be alive.
    pub unsafe fn ensure_not_capturing(&self, stream: Raw) -> Result<(), Fault> {
        let mut status = 0;
        // SAFETY: the caller vouches for the stream, and the pointer is to a live local.
        check("cuStreamIsCapturing", unsafe {
            (self.api.stream_is_capturing)(stream, &mut status)
        })?;
        if status == 0 { Ok(()) } else { Err(Fault::Capturing) }
    }

    /// Fails with [`Fault::GreenContext`] if `stream` is in one.
    ///
    /// # Safety
    /// The stream must be alive. Asking about one that is capturing can break the capture.
    pub unsafe fn ensure_not_green(&self, stream: Raw) -> Result<(), Fault> {
        let (mut primary, mut green) = (Raw::NULL, Raw::NULL);
        // SAFETY: the caller vouches for the stream, and the pointers are to live locals.
        unsafe {
            if let Some(api) = &self.both_contexts {
                check("cuStreamGetCtx", (api.of_stream)(stream, &mut primary, &mut green))?;
            } else if let Some(api) = &self.green_context {
                check("cuStreamGetGreenCtx", (api.of_stream)(stream, &mut green))?;
            }
        }
        if green == Raw::NULL { Ok(()) } else { Err(Fault::GreenContext) }
    }

    /// Puts this thread in relaxed capture mode until the guard is dropped. In the default mode,
    /// even a query of an unrelated event breaks a graph capture on any other thread.
    pub fn relax(&'static self) -> Result<Relaxed, Fault> {
        const RELAXED: c_uint = 2;
        let mut mode = RELAXED;
        // SAFETY: the pointer is to a live local.
        let code = unsafe { (self.api.exchange_capture_mode)(&mut mode) };
        check("cuThreadExchangeStreamCaptureMode", code)?;
        Ok(Relaxed { driver: self, previous: mode, this_thread: PhantomData })
    }
}

pub struct CurrentContext {
    driver: &'static Driver,
    pushed: bool,
    this_thread: PhantomData<*const ()>,
}

impl Drop for CurrentContext {
    fn drop(&mut self) {
        if self.pushed {
            let mut popped = Raw::NULL;
            // SAFETY: the pointer is to a live local, and this undoes our own push on this thread.
            unsafe { (self.driver.api.pop_context)(&mut popped) };
        }
    }
}

pub struct Relaxed {
    driver: &'static Driver,
    previous: c_uint,
    this_thread: PhantomData<*const ()>,
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a live field.
        unsafe { (self.driver.api.exchange_capture_mode)(&mut self.previous) };
    }
}
