//! CPU time and memory, as a process measures its own.

fn nanoseconds(clock: libc::clockid_t) -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

pub fn thread_cpu() -> f64 {
    nanoseconds(libc::CLOCK_THREAD_CPUTIME_ID)
}

pub fn process_cpu() -> f64 {
    nanoseconds(libc::CLOCK_PROCESS_CPUTIME_ID)
}

pub fn peak_mebibytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}
