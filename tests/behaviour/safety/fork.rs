//! A forked child has our locks as they were, and none of our threads.

use std::sync::atomic::{AtomicBool, Ordering};

use tracing::info;

use crate::support::*;

/// Runs `child` on a copy of `inherited`, and waits for it to exit as a program would.
fn fork<T>(inherited: T, child: impl FnOnce(T) -> bool) {
    // SAFETY: the child runs only what its test is about, and then exits.
    let id = unsafe { libc::fork() };
    if id == 0 {
        // SAFETY: these have no preconditions. A hang ends the child, and fails the test.
        unsafe {
            libc::alarm(20);
            libc::exit(i32::from(!child(inherited)));
        }
    }
    let mut status = -1;
    // SAFETY: the pointer is to a live local.
    unsafe { libc::waitpid(id, &mut status, 0) };
    assert_eq!(status, 0);
}

#[test]
fn a_forked_child_does_nothing_and_its_parent_goes_on() {
    let outcome = Program::new().env("RUST_LOG", "off").run(|| {
        let (mut telemetry, gpu) = (Some(init()), Gpu::new());
        let handle = telemetry.as_ref().unwrap().handle();
        for n in 1..=100 {
            let open = (gpu.span("open").entered(), handle.step(n));
            (0..20).for_each(|_| gpu.timed("parent", ms(0)));
            fork(open, |open| {
                drop(open);
                // SAFETY: it has no preconditions.
                let has_driver = unsafe { cudarc::driver::sys::cuInit(0) }.result().is_ok();
                let step = handle.step(150);
                gpu.span("child").in_scope(|| info!("child"));
                // SAFETY: null is the legacy stream.
                drop((step, unsafe { Stream::from_raw(std::ptr::null_mut()) }));
                let is_quiet = !handle.flush(AMPLE) && handle.memory(0).allocated.is_none();
                let summary = telemetry.take().unwrap().shutdown(AMPLE).summary;
                !has_driver && is_quiet && summary.timers.is_empty()
            });
        }
        assert_eq!(telemetry.unwrap().shutdown(AMPLE).spans_lost, 0);
    });
    let counts = ["open [gpu]", "parent [gpu]", "child"].map(|name| outcome.named(name).len());
    assert_eq!((counts, outcome.logs.len()), ([100, 2000, 0], 0));
}

#[test]
fn a_child_logs_and_exits_whatever_the_other_threads_were_doing() {
    let outcome = Program::new().without_export().run(|| {
        let (telemetry, gpu, is_over) = (init(), Gpu::new(), AtomicBool::new(false));
        let job = info_span!("job", id = 7).entered();
        let shared = tracing::Span::clone(&job);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    drop(telemetry.take_steps());
                    shared.in_scope(|| _ = shared.record("id", 7));
                }
            });
            let forks = std::panic::AssertUnwindSafe(|| {
                for n in 1..=100 {
                    fork((telemetry.step(n), gpu.span("open").entered()), |open| {
                        drop(open);
                        info_span!("worker", id = 3).in_scope(|| info!("hello"));
                        true
                    });
                }
            });
            let forks = std::panic::catch_unwind(forks);
            is_over.store(true, Ordering::Relaxed);
            forks.unwrap();
        });
    });
    assert_eq!(outcome.stderr.matches(":worker{id=3}: ").count(), 100);
    assert!(outcome.stderr.contains("job{id=7}:"));
}
