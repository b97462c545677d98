//! This process's memory and CPU time, as Linux counts them.

/// Its virtual and resident sizes, in bytes.
pub fn memory_sizes() -> Option<[u64; 2]> {
    // SAFETY: `sysconf` has no preconditions.
    let page_size = u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
    let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
    let mut sizes = statm.split(' ').map(|pages| pages.parse::<u64>().ok()?.checked_mul(page_size));
    Some([sizes.next()??, sizes.next()??])
}

/// That of all its threads, in user and system mode.
pub fn cpu_seconds() -> Option<f64> {
    // SAFETY: all zeros is a valid `timespec`, and the pointer is to a live local.
    let (result, time) = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        (libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time), time)
    };
    (result == 0).then(|| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
}
