//! Which card a gauge belongs to, and the memory gauges.

use crate::support::*;

#[test]
fn a_span_and_its_gauges_name_the_same_card_whatever_the_numbering() {
    let b = sim::uuid(1);
    for (reversed, visible) in [(1, None), (1, Some("0")), (0, Some("1,0")), (0, Some(&*b))] {
        let settings = format!("devices=2,reversed={reversed},temperature.0=40,temperature.1=80");
        let program =
            visible.into_iter().fold(Program::new(), |p, v| p.env("CUDA_VISIBLE_DEVICES", v));
        let outcome = program.sim(&settings).run(one_span);
        let span = outcome.span("work");
        assert_eq!((span.int("gpu.device"), span.text("hw.id")), (0, &*b));
        assert_eq!(outcome.temperature(&b), Some(80.0));
        assert_eq!(outcome.temperature(&sim::uuid(0)), Some(40.0));
        assert_eq!(outcome.points("gpu.memory.pool.reserved")[0].text("hw.id"), b);
    }
}

#[test]
fn memory_gauges_show_the_device_and_this_processs_pool() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let _kept = gpu.allocate(10);
        gpu.cache_in_pool(100 << 20);
        drop(telemetry);
    });
    // The simulator's pool grows by 32 MiB, and its context takes 500.
    let expected = [
        ("gpu.memory.pool.allocated", 10.0),
        ("gpu.memory.pool.peak_allocated", 110.0),
        ("gpu.memory.pool.reserved", 128.0),
        ("gpu.memory.pool.peak_reserved", 128.0),
        ("gpu.memory.used", 628.0),
        ("hw.gpu.memory.usage", 628.0),
        ("gpu.memory.total", 81_920.0),
        ("hw.gpu.memory.limit", 81_920.0),
    ];
    for (name, mebibytes) in expected {
        assert_eq!(
            outcome.value(name, &[("hw.id", &sim::uuid(0))]),
            Some(mebibytes * MIB),
            "{name}"
        );
        assert_eq!(outcome.metric(name).unwrap().unit, "By");
    }
    assert_eq!(outcome.value("hw.gpu.memory.utilization", &[]), Some(628.0 / 81_920.0));
}

#[test]
fn without_nvml_only_the_memory_gauges_fall_back_to_the_driver() {
    let outcome = Program::new().sim("nvmlInit=18").run(one_span);
    assert_eq!(
        outcome.value("gpu.memory.total", &[("hw.id", &sim::uuid(0))]),
        Some(81_920.0 * MIB)
    );
    assert!(outcome.collections.iter().flatten().all(|metric| !metric.name.starts_with("hw.")));
    assert!(
        outcome.span("work").has("gpu.duration")
            && outcome.value("process.memory.usage", &[]).is_some()
    );
    outcome.assert_one_warning("NVML");
}
