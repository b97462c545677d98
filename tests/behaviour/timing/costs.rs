//! The costs that are exact counts. Times are for `cargo bench`.

use crate::support::*;

#[path = "../../../benches/overhead/suite/allocations.rs"]
mod allocations;

/// For each span, once its thread has warmed up.
fn allocations_of(span: impl Fn()) -> f64 {
    (0..100).for_each(|_| span());
    let before = allocations::so_far();
    (0..1000).for_each(|_| span());
    (allocations::so_far() - before) as f64 / 1000.0
}

#[test]
fn a_filtered_span_or_an_unsampled_entry_never_allocates() {
    let body = |case: &str| {
        let builder = tracing_gpu::builder().adopt_one_in(u64::MAX);
        let _telemetry =
            if case == "adopting" { builder.adopt("model") } else { builder }.init().unwrap();
        let stored = tracing::trace_span!(target: "model", "layer");
        assert_eq!(allocations_of(|| drop(tracing::debug_span!("quiet").entered())), 0.0);
        assert_eq!(allocations_of(|| drop(stored.enter())), 0.0);
        assert!(allocations_of(|| drop(info_span!("timer").entered())) >= 1.0, "none is counted");
    };
    ["plain", "adopting"]
        .into_iter()
        .for_each(|case| drop(Program::new().without_export().run_case(case, body)));
}

#[test]
fn an_entry_makes_six_driver_calls_on_its_own_thread_and_three_on_ours() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let entries = |count| {
            gpu.hold();
            let before = sim::get("thread_calls");
            (0..count).for_each(|_| drop(gpu.span("work").entered()));
            sim::get("thread_calls") - before
        };
        // Leaves enough events to reuse.
        entries(1100);
        sim::release();
        assert!(telemetry.flush(AMPLE));
        assert_eq!(entries(1000), 6000);

        // Held behind one kernel, they all come after the latest anchor, which takes one reading.
        gpu.launch(ms(1));
        let reads = || sim::get("cuEventElapsedTime");
        let (before, switches) = (reads(), sim::get("cuCtxPushCurrent"));
        sim::release();
        assert!(telemetry.flush(AMPLE));
        // An anchor taken meanwhile may be the nearer one, and lie after them.
        assert!((2000..=3000).contains(&(reads() - before)), "{}", reads() - before);
        assert!(sim::get("cuCtxPushCurrent") - switches < 500);
    });
}
