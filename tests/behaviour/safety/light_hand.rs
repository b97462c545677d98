//! By default, NVML and reclaim take little from the program.

use std::time::Instant;

use crate::support::*;

#[test]
fn of_eight_ranks_each_card_is_read_by_its_own_and_by_the_first() {
    side_by_side(&["0", "1", "7", "7 all"], |case| {
        let rank = &case[..case.len().min(1)];
        let program = Program::new().sim("devices=8,nvml_ns=20000").env("WORLD_SIZE", "16");
        let program = program.env("RANK", format!("1{}", rank.min("5"))).env("LOCAL_RANK", rank);
        program.run_case(case, |case| {
            let (rank, builder) = (case[..1].parse().unwrap(), tracing_gpu::builder());
            let builder = if case.ends_with("all") { builder.all_gpus(true) } else { builder };
            let (telemetry, _gpu) = (builder.init().unwrap(), Gpu::on_device(rank));
            await_gauge(&telemetry, &format!("cuda{rank}/hw.power"), Some(123.5));
            sleep(ms(1500));
            let calls = || [0, 1, 2, 3, 4, 5, 6, 7].map(|n| sim::get(&format!("nvml_calls.{n}")));
            let costly =
                ["GetFieldValues", "GetTotalEnergyConsumption", "GetComputeRunningProcesses"];
            let costly = || costly.map(|name| sim::get(&format!("nvmlDevice{name}")));
            let (before, costly_before, began) = (calls(), costly(), Instant::now());
            sleep(ms(3000));
            for (card, (after, before)) in calls().into_iter().zip(before).enumerate() {
                let is_read = card == rank || rank == 0 || case.ends_with("all");
                assert_eq!(after > before, is_read, "card {card}");
                // Only a rank's own card is asked for its samples.
                let budget = (7 + i64::from(card == rank)) * (began.elapsed().as_secs() as i64 + 1);
                assert!(after - before <= budget, "card {card}: {} calls", after - before);
            }
            assert_eq!(costly(), costly_before);
        });
    });
}

#[test]
fn a_busy_card_takes_nine_calls_a_second_and_its_processes_are_not_listed_for_each() {
    let cases = [
        "",
        "foreign_pids.0=1",
        "foreign_pids.0=1,other_bytes.0=1",
        "nvmlDeviceGetProcessUtilization=3",
    ];
    side_by_side(&cases, |settings| {
        Program::new().sim(settings).run(|| {
            let (_telemetry, gpu) = (init(), Gpu::new());
            gpu.timed("work", ms(20_000));
            let asked = || sim::get("nvmlDeviceGetProcessUtilization");
            eventually("two busy readings", || (asked() >= 2).then_some(()));
            let counts = || ["nvml_calls.0", "nvmlDeviceGetComputeRunningProcesses"].map(sim::get);
            let (began, [calls_before, lists_before]) = (Instant::now(), counts());
            sleep(ms(3000));
            let [calls, lists] = counts();
            let budget = 9 * (began.elapsed().as_secs() as i64 + 1);
            assert!(calls - calls_before <= budget, "{} calls", calls - calls_before);
            assert_eq!(lists, lists_before);
            end_abruptly();
        });
    });
}

#[test]
fn a_setting_or_the_builder_turns_nvml_off() {
    for (case, variable) in [("variable", "Off\r"), ("variable", "0"), ("builder", "true")] {
        let outcome = Program::new().env("TRACING_GPU_NVML", variable).run_case(case, |case| {
            let builder = tracing_gpu::builder();
            let builder = if case == "builder" { builder.nvml(false) } else { builder };
            let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
            gpu.timed("work", ms(1));
            drop(telemetry);
            assert_eq!(sim::get("nvml_calls"), 0);
        });
        assert!(outcome.span("work").has("gpu.duration") && outcome.warnings().is_empty());
        assert!(
            outcome.metric("hw.power").is_none() && outcome.metric("gpu.memory.used").is_some()
        );
    }
}

/// The benchmark's `reclaim` row has the share of the CPU.
#[test]
#[cfg(target_env = "gnu")]
fn a_heap_that_is_costly_to_trim_is_seldom_trimmed_unless_the_user_chose_the_cadence() {
    for case in ["default", "chosen"] {
        let outcome = Program::new().run_case(case, |case| {
            let builder = tracing_gpu::builder();
            let builder = if case == "chosen" { builder.reclaim_every(150) } else { builder };
            let telemetry = builder.init().unwrap();
            telemetry.on_reclaim("own", || Some(1));
            let _survivors = example_support::fragment_heap(1 << 30);
            (1..=900).for_each(|n| drop(telemetry.step(n)));
        });
        let mut reclaims = outcome.reclaims("step");
        reclaims.push(outcome.reclaim("shutdown"));
        let trimmed = reclaims.iter().map(|span| span.has("reclaim.host.freed"));
        assert!(trimmed.eq((0..7).map(|n| n == 0 || case == "chosen")), "{case}");
        assert_eq!(outcome.named("own").len(), 7);
        if case == "default" {
            assert_eq!(reclaims[1].text("reclaim.host.skipped"), "too_costly");
        }
    }
}

#[test]
fn a_pool_that_keeps_growing_straight_back_gets_one_warning_that_names_the_switch() {
    for case in ["every step", "on the timer", "slowly", "chosen"] {
        let outcome = Program::new().run_case(case, |case| {
            let builder = tracing_gpu::builder().reclaim_every(10);
            let builder = match case {
                "on the timer" => builder.reclaim_every(0).reclaim_interval(ms(1300)),
                "chosen" => builder.trim_pools(true),
                _ => builder,
            };
            let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
            for n in 1..=80 {
                let _step = telemetry.step(n);
                if case != "slowly" || n % 10 == 7 {
                    gpu.cache_in_pool(256 << 20);
                }
                sleep(ms(if case == "on the timer" { 80 } else { 0 }));
            }
        });
        match case {
            "slowly" | "chosen" => assert!(outcome.warnings().is_empty(), "{case}"),
            _ => outcome.assert_one_warning("trim_pools(false)"),
        }
    }
}

#[test]
fn the_driver_is_asked_for_free_memory_only_without_nvml_and_then_not_every_second() {
    side_by_side(&["on", "off"], |nvml| {
        let outcome = Program::new().env("TRACING_GPU_NVML", nvml).run(|| {
            let telemetry = init();
            // The driver would rightly be asked if NVML were still starting.
            sleep(ms(1000));
            let _gpu = Gpu::new();
            sleep(ms(4500));
            println!("asked: {}", sim::get("cuMemGetInfo"));
            drop(telemetry);
        });
        assert_eq!(outcome.printed::<i64>("asked: "), i64::from(nvml == "off"));
        assert_eq!(outcome.value("gpu.memory.total", &[]), Some((80_u64 << 30) as f64));
    });
}

#[test]
fn without_all_gpus_no_other_card_is_even_opened() {
    let outcome = Program::new().sim("devices=4").run(|| {
        let telemetry = tracing_gpu::builder().all_gpus(false).init().unwrap();
        let gpu = Gpu::on_device(2);
        gpu.timed("work", ms(1));
        drop(telemetry);
        let is_asked = [0, 1, 2, 3].map(|card| sim::get(&format!("nvml_calls.{card}")) > 0);
        assert_eq!(is_asked, [false, false, true, false]);
    });
    assert!(outcome.temperature(&sim::uuid(2)).is_some());
}
