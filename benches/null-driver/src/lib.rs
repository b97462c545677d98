//! A `libcuda.so.1` whose calls cost nothing and take no lock, to measure what tracing-gpu itself
//! costs. Every event has happened, a microsecond after any other. No test uses it.

#![allow(non_snake_case)]

const HANDLE: usize = 0x1000;

/// Each succeeds, and writes a value through its one pointer if it has `=>`.
macro_rules! succeed {
    ($($name:ident($($ignored:ty),* $(; $pointer:ident: $out:ty => $value:expr)?);)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($(_: $ignored,)* $($pointer: &mut $out)?) -> i32 {
            $(*$pointer = $value;)?
            0
        }
    )*};
}

succeed! {
    cuCtxGetCurrent(; out: usize => HANDLE);
    cuCtxPushCurrent_v2(usize);
    cuCtxPopCurrent_v2(; out: usize => HANDLE);
    cuCtxGetDevice(; out: i32 => 0);
    cuDeviceGetUuid_v2(usize, i32);
    cuDeviceGetName(usize, i32, i32);
    cuThreadExchangeStreamCaptureMode(usize);
    cuStreamGetCtx(usize; out: usize => HANDLE);
    cuStreamIsCapturing(usize; out: u32 => 0);
    cuStreamCreate(usize, u32);
    cuStreamDestroy_v2(usize);
    cuStreamSynchronize(usize);
    cuEventCreate(usize, u32);
    cuEventDestroy_v2(usize);
    cuEventRecord(usize, usize);
    cuEventQuery(usize);
    cuMemGetInfo_v2(usize, usize);
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: &mut f32, _start: usize, _end: usize) -> i32 {
    *milliseconds = 0.001;
    0
}
