//! Events of the checks' own, for times that owe nothing to tracing-gpu.

use std::time::{Duration, Instant};

use cudarc::driver::CudaEvent;
use cudarc::driver::sys::{CUevent, CUevent_flags};
use example_support::Result;
use libloading::Library;

use crate::bench::Bench;

/// An event with a time.
pub const TIMED: Option<CUevent_flags> = Some(CUevent_flags::CU_EVENT_DEFAULT);

/// An event that the host polled.
pub struct Watched {
    event: CudaEvent,
    pub recorded: Instant,
    /// The event happened within this time before the watch ended.
    pub doubt: Duration,
}

pub fn watch_stream_catch_up(bench: &Bench) -> Result<Watched> {
    let mut last_pending = Instant::now();
    let event = bench.stream.record_event(TIMED)?;
    let recorded = Instant::now();
    loop {
        let asked = Instant::now();
        if event.try_is_complete()? {
            return Ok(Watched { event, recorded, doubt: last_pending.elapsed() });
        }
        if asked - recorded > Duration::from_secs(20) {
            return Err("an event had not happened after 20 s".into());
        }
        last_pending = asked;
    }
}

/// An event on the idle stream, which happened within this time after that instant.
pub fn narrowest_bracket(bench: &Bench) -> Result<(Duration, Instant, CudaEvent)> {
    let bracket = |_| {
        let before = Instant::now();
        watch_stream_catch_up(bench).map(|watched| (before.elapsed(), before, watched.event))
    };
    let brackets = (0..50).map(bracket).collect::<Result<Vec<_>>>()?;
    Ok(brackets.into_iter().min_by_key(|(width, ..)| *width).ok_or("no bracket")?)
}

/// cudarc's own call panics on drivers older than CUDA 12.8, unless it was built for one.
pub fn elapsed_call() -> Result<impl Fn(&CudaEvent, &CudaEvent) -> Result<f64>> {
    type Elapsed = unsafe extern "system" fn(*mut f32, CUevent, CUevent) -> i32;
    // SAFETY: the signature is cuda.h's, and cudarc keeps the driver loaded for good.
    let elapsed = unsafe {
        let driver = Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" })?;
        *driver.get::<Elapsed>("cuEventElapsedTime")?
    };
    Ok(move |first: &CudaEvent, second: &CudaEvent| {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live local.
        match unsafe { elapsed(&mut milliseconds, first.cu_event(), second.cu_event()) } {
            0 => Ok(f64::from(milliseconds) / 1e3),
            code => Err(format!("cuEventElapsedTime returned CUDA error {code}").into()),
        }
    })
}

pub fn seconds_between(first: &CudaEvent, second: &CudaEvent) -> Result<f64> {
    elapsed_call()?(first, second)
}
