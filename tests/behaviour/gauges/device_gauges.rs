//! NVML's gauges, on healthy, odd and sick devices.

use std::time::Instant;

use opentelemetry_proto::tonic::metrics::v1::metric::Data;

use crate::support::*;

fn status(outcome: &Outcome, card: usize) -> Vec<&str> {
    let id = sim::uuid(card);
    let states = outcome
        .points("hw.status")
        .iter()
        .filter(|p| p.text("hw.id") == id)
        .map(|p| p.text("hw.state"));
    states
        .filter(|state| {
            outcome.value("hw.status", &[("hw.id", &id), ("hw.state", state)]) == Some(1.0)
        })
        .collect()
}

#[test]
fn every_field_arrives_in_the_conventions_kind_and_unit() {
    let outcome = Program::new().sim("licensed.0=1").run(one_span);
    let expected = [
        ("gpu.clock", "gauge", "Hz", "gpu.clock.domain=sm", 1.98e9),
        ("gpu.clock", "gauge", "Hz", "gpu.clock.domain=memory", 2.619e9),
        ("gpu.power.limit", "gauge", "W", "", 700.0),
        ("gpu.throttled", "gauge", "", "gpu.throttle.reason=power_cap", 0.0),
        ("gpu.memory.free", "gauge", "By", "", (81_920.0 - 1400.0) * MIB),
        ("gpu.memory.overhead", "gauge", "By", "", 900.0 * MIB),
        ("gpu.memory.process", "gauge", "By", "", 500.0 * MIB),
        ("gpu.pcie.throughput", "gauge", "By/s", "network.io.direction=transmit", 300.0 * 1024.0),
        ("gpu.remapped_rows", "counter", "{row}", "error.type=corrected", 5.0),
        ("gpu.remapped_rows", "counter", "{row}", "error.type=uncorrected", 1.0),
        ("gpu.remap_failed", "gauge", "", "", 0.0),
        ("gpu.licensed", "gauge", "", "", 1.0),
        ("hw.temperature", "gauge", "Cel", "hw.sensor_location=memory", 52.0),
        ("hw.temperature.limit", "gauge", "Cel", "hw.limit_type=throttled", 87.0),
        ("hw.temperature.limit", "gauge", "Cel", "hw.limit_type=high.degraded", 89.0),
        ("hw.temperature.limit", "gauge", "Cel", "hw.limit_type=high.critical", 92.0),
        ("hw.power", "gauge", "W", "hw.type=gpu", 123.5),
        ("hw.energy", "counter", "J", "hw.type=gpu", 9_000_000.5),
        ("hw.gpu.utilization", "gauge", "1", "hw.gpu.task=general", 0.0),
        ("hw.gpu.utilization", "gauge", "1", "hw.gpu.task=memory", 0.12),
        ("hw.gpu.utilization", "gauge", "1", "hw.gpu.task=encoder", 0.03),
        ("hw.gpu.utilization", "gauge", "1", "hw.gpu.task=decoder", 0.04),
        (
            "hw.gpu.io",
            "counter",
            "By",
            "network.io.direction=receive gpu.link=nvlink",
            18.0 * 2000.0 * 1024.0,
        ),
        ("hw.gpu.memory.limit", "up-down", "By", "", 81_920.0 * MIB),
        ("hw.errors", "counter", "{error}", "hw.type=gpu error.type=corrected", 2.0),
        ("hw.errors", "counter", "{error}", "hw.type=gpu error.type=pcie_replay", 6.0),
        (
            "hw.status",
            "up-down",
            "1",
            "hw.type=gpu hw.state=ok hw.driver_version=595.0-simulated",
            1.0,
        ),
    ];
    let id = sim::uuid(0);
    for (name, kind, unit, labels, value) in expected {
        let labels: Vec<_> =
            labels.split(' ').filter_map(|l| l.split_once('=')).chain([("hw.id", &*id)]).collect();
        assert_eq!(outcome.value(name, &labels), Some(value), "{name} {labels:?}");
        let metric = outcome.metric(name).unwrap();
        let actual = match &metric.data {
            Some(Data::Sum(sum)) => {
                if sum.is_monotonic {
                    "counter"
                } else {
                    "up-down"
                }
            }
            _ => "gauge",
        };
        assert_eq!((actual, &*metric.unit), (kind, unit), "{name}");
    }
    assert_eq!(outcome.value("hw.gpu.io", &[("gpu.link", "pcie")]), None, "32 bits wrap unseen");
    assert!(outcome.warnings().is_empty() && !outcome.span("work").has("gpu.throttle.reasons"));
}

#[test]
fn a_gauge_is_absent_once_its_source_fails() {
    let outcome = Program::new().sim("temperature.0=70").run(|| {
        let (telemetry, key) = (init(), format!("{}/hw.temperature/gpu", sim::uuid(0)));
        await_gauge(&telemetry, &key, Some(70.0));
        assert!(telemetry.flush(AMPLE));
        sim::set("nvmlDeviceGetTemperature", 999);
    });
    assert!(outcome.collections[0].iter().any(|metric| metric.name == "hw.temperature"));
    assert_eq!(
        (outcome.temperature(&sim::uuid(0)), outcome.value("hw.power", &[])),
        (None, Some(123.5))
    );
}

#[test]
fn under_mig_memory_is_the_instances_and_the_rest_is_its_cards() {
    let outcome = Program::new().sim("mig=1,throttle.0=4").run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        await_gauge(&telemetry, "cuda0/hw.gpu.memory.limit", Some(10_240.0 * MIB));
        eventually("a reading for the instance", || {
            telemetry.summary().devices.first()?.temperature
        });
        gpu.timed("work", ms(1));
        let summary = telemetry.shutdown(AMPLE).summary;
        let [device] = &summary.devices[..] else { panic!("{summary}") };
        assert!(device.id.starts_with("MIG-") && device.temperature.unwrap().max == 45.0);
        assert_eq!(device.peak_used, Some(500 << 20));
    });
    let (span, card) = (outcome.span("work"), sim::uuid(0));
    let instance = ("hw.id", span.text("hw.id"));
    assert!(instance.1.starts_with("MIG-") && span.texts("gpu.throttle.reasons") == ["power_cap"]);
    assert_eq!(outcome.value("gpu.memory.total", &[]), Some(10_240.0 * MIB));
    assert_eq!(
        outcome.value("hw.gpu.memory.limit", &[instance, ("hw.parent", &card)]),
        Some(10_240.0 * MIB)
    );
    assert_eq!(outcome.value("gpu.memory.pool.reserved", &[instance]), Some(0.0));
    assert!(
        outcome.metric("hw.gpu.utilization").is_none() && outcome.temperature(&card) == Some(45.0)
    );
    assert_eq!((outcome.warnings().len(), status(&outcome, 0)), (0, vec!["ok"]));
}

#[test]
fn a_card_with_no_memory_figure_keeps_its_other_gauges() {
    let programs = [
        Program::new().sim("nvmlDeviceGetMemoryInfo=3"),
        Program::new().sim("unified.0=1"),
        Program::new().without_memory_v2(),
    ];
    for program in programs {
        let outcome = program.run(one_span);
        assert!(
            outcome
                .collections
                .iter()
                .flatten()
                .all(|metric| !metric.name.starts_with("hw.gpu.memory"))
        );
        assert_eq!(outcome.temperature(&sim::uuid(0)), Some(45.0));
        assert_eq!(outcome.value("gpu.memory.total", &[]), Some(81_920.0 * MIB), "from the driver");
        outcome.assert_one_warning("NVML gives no memory");
    }
}

#[test]
fn a_card_that_answers_nothing_has_an_unknown_status() {
    let outcome = Program::new().run(|| {
        let (telemetry, key) = (init(), format!("{}/hw.status/ok", sim::uuid(0)));
        await_gauge(&telemetry, &key, Some(1.0));
        sim::set("error.0", 3);
    });
    assert_eq!((outcome.points("hw.status").len(), status(&outcome, 0)), (1, vec!["unknown"]));
    outcome.assert_one_warning("NVML gives no temperature");
}

#[test]
fn a_card_that_cannot_be_identified_is_named_as_the_reason() {
    let outcome = Program::new().sim("nvmlDeviceGetUUID=3").run(one_span);
    assert!(outcome.metric("hw.status").is_none() && outcome.span("work").has("gpu.duration"));
    outcome.assert_one_warning("cannot identify");
}

#[test]
fn a_process_that_nvml_does_not_list_has_no_figure_and_firmware_is_not_use() {
    let outcome =
        Program::new().sim("devices=2,foreign_pids.0=1,other_bytes.1=8388608").run(one_span);
    assert!(outcome.metric("gpu.memory.process").is_none());
    let used = |card| outcome.value("gpu.memory.used", &[("hw.id", &sim::uuid(card))]);
    assert_eq!([used(0), used(1)], [Some(500.0 * MIB), Some(8.0 * MIB)]);
}

#[test]
fn a_lost_gpu_fails_alone_and_keeps_its_labels() {
    let outcome = Program::new().sim("devices=4,temperature.2=42,temperature.3=43").run(|| {
        let (telemetry, key) = (init(), format!("{}/hw.status/ok", sim::uuid(1)));
        await_gauge(&telemetry, &key, Some(1.0));
        sim::set("xid.1", 79);
        sim::set("error.1", 15);
        await_gauge(&telemetry, &key, Some(0.0));
    });
    assert_eq!(
        [0, 1, 2, 3].map(|card| status(&outcome, card)),
        [["ok"], ["failed"], ["ok"], ["ok"]]
    );
    assert_eq!(
        [0, 1, 2, 3].map(|card| outcome.temperature(&sim::uuid(card))),
        [Some(45.0), None, Some(42.0), Some(43.0)]
    );
    let lost = [("hw.id", &*sim::uuid(1)), ("hw.name", "Simulated GPU B"), ("error.type", "xid")];
    assert_eq!(
        (outcome.value("hw.errors", &lost), outcome.value("gpu.xid", &[])),
        (Some(1.0), Some(79.0))
    );
    assert_eq!(outcome.value("gpu.power.limit", &lost[..1]), None);
    outcome.assert_one_warning(&format!("{} has failed", sim::uuid(1)));
}

#[test]
fn health_tells_trouble_from_a_busy_cards_power_cap() {
    let settings = "devices=4,throttle.0=7,throttle.1=64,uncorrected.2=1,remap_failed.3=1";
    let outcome = Program::new().sim(settings).run(one_span);
    assert_eq!(
        [0, 1, 2, 3].map(|card| status(&outcome, card)),
        [["ok"], ["degraded"], ["degraded"], ["predicted_failure"]]
    );
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
fn a_hung_nvml_holds_nothing_up() {
    for case in ["hang=1", "hang=0"] {
        let outcome = Program::new().sim(case).run_case(case, |case| {
            let began = Instant::now();
            let (telemetry, gpu) = (init(), Gpu::new());
            if case == "hang=0" {
                await_gauge(&telemetry, "cuda0/hw.power", Some(123.5));
                sim::set("hang", 1);
                // Not the last value for ever.
                await_gauge(&telemetry, "cuda0/hw.power", None);
            }
            let calls = eventually("the hung call", || {
                Some(sim::get("nvml_calls")).filter(|&calls| calls > 0)
            });
            (0..1000).for_each(|_| gpu.timed("work", ms(0)));
            sleep(ms(1500));
            assert_eq!(sim::get("nvml_calls"), calls, "neither spans nor more threads call it");
            assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
            assert!(began.elapsed() < ms(25_000));
        });
        assert_eq!(outcome.named("work [gpu]").len(), 1000);
        assert!(
            outcome.metric("hw.power").is_none()
                && outcome.value("process.thread.count", &[]).unwrap() < 15.0
        );
    }
}

#[test]
fn throttle_reasons_are_on_the_spans_that_ran_meanwhile() {
    let outcome = Program::new().sim("devices=2").run(|| {
        let (telemetry, gpu, cool) = (init(), Gpu::new(), Gpu::on_device(1));
        let throttle = |mask: i64| {
            sim::set("throttle.0", mask);
            await_gauge(
                &telemetry,
                "cuda0/gpu.throttled/software_thermal",
                Some(f64::from(mask > 1)),
            );
        };
        throttle(1);
        gpu.timed("before", ms(1));
        gpu.cuda.synchronize().unwrap();
        gpu.hold();
        gpu.timed("queued before", ms(1));
        throttle(0x21 | 0x04);
        sim::release();
        cool.timed("other card", ms(1));
        assert!(telemetry.flush(AMPLE));
        gpu.hold();
        gpu.timed("queued during", ms(1));
        throttle(0);
        sleep(ms(5));
        sim::release();
        assert!(telemetry.flush(AMPLE));
        sim::set("throttle.0", 0x40);
    });
    let span = outcome.span("queued before");
    assert_eq!(
        [span, outcome.device_child(span)].map(|s| s.texts("gpu.throttle.reasons")),
        [["power_cap", "software_thermal"]; 2]
    );
    assert!(
        ["before", "other card", "queued during"]
            .iter()
            .all(|name| !outcome.span(name).has("gpu.throttle.reasons"))
    );
    let labels = [("hw.id", span.text("hw.id")), ("gpu.throttle.reason", "hardware_thermal")];
    assert_eq!(outcome.value("gpu.throttled", &labels), Some(1.0));
}

#[test]
fn each_new_maximum_from_the_threshold_logs_the_whole_state() {
    for (threshold, logged) in [("default", vec![78.0, 81.0]), ("80", vec![81.0])] {
        let outcome =
            Program::new().sim("devices=2,temperature.1=95").run_case(threshold, |threshold| {
                let builder = threshold
                    .parse()
                    .into_iter()
                    .fold(tracing_gpu::builder(), tracing_gpu::Builder::hot_from);
                let (telemetry, _gpu) = (builder.init().unwrap(), Gpu::new());
                for celsius in [77, 78, 81, 79] {
                    sim::set("temperature.0", celsius);
                    await_gauge(&telemetry, "cuda0/hw.temperature/gpu", Some(celsius as f64));
                }
                sim::set("temperature.0", 81);
                drop(telemetry);
            });
        assert_eq!(
            Vec::from_iter(outcome.logs.iter().map(|log| log.double("hw.temperature"))),
            logged
        );
        let state = outcome.logs[0].text("gpu.state");
        assert!(
            ["hw.power=123.5", "gpu.clock/sm=", "gpu.memory.used=", "gpu.throttled/"]
                .iter()
                .all(|part| state.contains(part))
        );
        assert_eq!(outcome.logs[0].text("hw.id"), sim::uuid(0));
    }
}

#[test]
fn gauges_can_be_limited_to_the_cards_in_use() {
    let outcome = Program::new().sim("devices=3,reversed=1").run(|| {
        let (telemetry, _gpu) =
            (tracing_gpu::builder().all_gpus(false).init().unwrap(), Gpu::new());
        drop(telemetry);
    });
    assert!(
        outcome.points("hw.power").iter().map(|point| point.text("hw.id")).eq([&*sim::uuid(2)])
    );
}
