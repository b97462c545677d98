//! The memory snapshot, memory on spans, and the application's own allocators.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tracing_gpu::{Memory, MemoryUnit};

use crate::support::*;

#[test]
fn a_snapshot_prints_in_any_unit_and_never_makes_a_context() {
    Program::new().without_export().sim("devices=2").run(|| {
        let telemetry = init();
        let unknown = "allocated unknown, reserved unknown, used unknown, total unknown";
        assert_eq!((&*telemetry.memory(0).to_string(), sim::get("cuInit")), (unknown, 0));

        let gpu = Gpu::on_device(1);
        let _kept = gpu.allocate(500);
        let memory = telemetry.memory(1);
        assert_eq!(
            memory.to_string(),
            "allocated 0.49 GiB, reserved 0.50 GiB, used 1.87 GiB, total 80.00 GiB"
        );
        assert!(format!("{memory:.0}").starts_with("allocated 0 GiB, "));
        use MemoryUnit::*;
        let starts = [
            (KiB, "512000.0 KiB"),
            (MiB, "500.0 MiB"),
            (KB, "524288.0 KB"),
            (MB, "524.3 MB"),
            (GB, "0.5 GB"),
        ];
        for (unit, start) in starts {
            assert!(
                format!("{:.1}", memory.in_unit(unit)).starts_with(&format!("allocated {start}, "))
            );
        }
        assert_eq!((telemetry.memory(0), sim::get("contexts_created")), (Memory::default(), 1));
    });
}

#[test]
fn a_span_that_asks_gets_the_memory_before_and_after() {
    let outcome = Program::new().sim("devices=2").run(|| {
        let (telemetry, gpu, other) = (init(), Gpu::new(), Gpu::on_device(1));
        let (_first, _elsewhere, waits) =
            (gpu.allocate(10), other.allocate(1), sim::get("synchronisations"));
        let grown =
            info_span!("grow", gpu.stream = gpu.id(), gpu.memory.track = true).in_scope(|| {
                drop(info_span!("nested").entered());
                gpu.allocate(30)
            });
        info_span!("shrink", gpu.memory.track = true).in_scope(|| drop(grown));
        drop(info_span!("declined", gpu.stream = gpu.id(), gpu.memory.track = false).entered());

        gpu.begin_capture();
        info_span!("captured", gpu.stream = gpu.id(), gpu.memory.track = true)
            .in_scope(|| gpu.launch(ms(1)));
        gpu.end_capture().unwrap();
        assert_eq!(sim::get("synchronisations"), waits);
        drop(telemetry);
    });
    let figures = |name| {
        ["before", "after", "change"]
            .map(|key| outcome.span(name).int(&format!("gpu.memory.{key}")) >> 20)
    };
    assert_eq!(
        ["grow", "shrink", "captured"].map(figures),
        [[10, 40, 30], [41, 11, -30], [10, 10, 0]]
    );
    assert!(["nested", "declined"].iter().all(|name| !outcome.span(name).has("gpu.memory.change")));
}

#[test]
fn an_added_allocator_counts_beside_the_pool() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu, arena) = (init(), Gpu::new(), Arc::new(AtomicU64::new(5 << 20)));
        let (_pooled, seen) = (gpu.allocate(10), arena.clone());
        telemetry.add_allocator("arena", 0, |memory| memory.allocated = Some(1));
        telemetry.add_allocator("arena", 0, move |memory| {
            memory.allocated = Some(seen.load(Ordering::Relaxed))
        });
        telemetry.add_allocator("streamless", 3, |memory| memory.reserved = Some(7));
        telemetry.add_allocator("broken", 0, |_| panic!("on purpose"));
        info_span!("grow", gpu.stream = gpu.id(), gpu.memory.track = true)
            .in_scope(|| arena.store(64 << 20, Ordering::Relaxed));

        let memory = telemetry.memory(0);
        assert_eq!((memory.allocated, memory.reserved), (Some(74 << 20), Some(32 << 20)));
        assert_eq!((telemetry.memory(3).reserved, telemetry.memory(3).allocated), (Some(7), None));
        let handle = telemetry.handle();
        assert_eq!(telemetry.shutdown(AMPLE).summary.devices[0].peak_allocated, Some(74 << 20));
        assert_eq!((Arc::strong_count(&arena), handle.memory(3).reserved), (1, None));
    });
    assert_eq!(outcome.span("grow").int("gpu.memory.change"), 59 << 20);
    let arena = [("gpu.memory.pool.name", "arena"), ("hw.id", &sim::uuid(0))];
    assert_eq!(outcome.value("gpu.memory.pool.allocated", &arena), Some(64.0 * MIB));
    assert_eq!(outcome.value("gpu.memory.pool.reserved", &arena), None);
    assert_eq!(
        outcome.value("gpu.memory.pool.reserved", &[("gpu.memory.pool.name", "streamless")]),
        Some(7.0)
    );
    outcome.assert_one_warning("allocator \"broken\" panicked");
}

#[test]
fn a_span_that_leaks_is_named_by_the_summary_and_a_metric_and_a_forward_pass_is_not() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu, mut leaked) = (init(), Gpu::new(), Vec::new());
        let tracked = |name| {
            info_span!("tracked", otel.name = name, gpu.stream = gpu.id(), gpu.memory.track = true)
        };
        for _ in 0..40 {
            let activations = tracked("forward").in_scope(|| gpu.allocate(64));
            tracked("sample").in_scope(|| leaked.push(gpu.allocate(1)));
            tracked("backward").in_scope(|| drop(activations));
            gpu.timed("untracked", ms(0));
        }
        let state = scratch().join("state.json");
        telemetry.save_state(&state).unwrap();
        for summary in [telemetry.summary(), tracing_gpu::Summary::read(state).unwrap()] {
            let timers = ["forward", "sample", "backward", "untracked"].map(|n| summary.timer(n).unwrap());
            let changes = timers.map(|timer| timer.memory_change.map(|bytes| bytes >> 20));
            assert_eq!(changes, [Some(2560), Some(40), Some(-2560), None]);
            assert_eq!(timers.map(|own| own.memory_growth.is_some()), [false, true, false, false]);
            let text = summary.to_string();
            let line = "sample: memory keeps growing; its last 20 spans left 20.0 MiB allocated, 1.00 MiB each";
            let is_row = |row: &str| row.starts_with("sample ") && row.ends_with(" +40.0 MiB");
            assert!(text.contains(line) && text.lines().any(is_row), "{text}");
            assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
        }
    });
    let change = |name| {
        outcome.value("timer.memory.change", &[("timer.name", name), ("hw.id", &sim::uuid(0))])
    };
    let expected = [Some(40.0 * MIB), Some(-2560.0 * MIB), None];
    assert_eq!(["sample", "backward", "untracked"].map(change), expected);
    assert_eq!(outcome.metric("timer.memory.change").unwrap().unit, "By");
}
