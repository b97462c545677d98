//! A model on two cards, with one GPU span around it.

use tracing::trace_span;

use super::total;
use crate::set_up::released::Synchronous;
use crate::support::*;

/// Calls a model 10 times. Its stored layers share a name, and layer `n` takes `n` ms.
fn run_model(case: &str) {
    let telemetry = tracing_gpu::builder().adopt("some_model").init().unwrap();
    let gpus = [0, 1].map(Gpu::on_device);
    let _third = (case == "ambiguous").then(|| Gpu::on_device(1));
    let layers = [1, 2, 3, 4].map(|n| (trace_span!(target: "some_model", "layer", n), n));
    gpus.iter().for_each(Gpu::hold);
    for _ in 0..10 {
        let _forward = gpus[0].span("forward").entered();
        for (layer, n) in &layers {
            layer.in_scope(|| gpus[usize::from(*n > 2)].launch(ms(*n)));
        }
    }
    sim::release();
    let summary = telemetry.shutdown(AMPLE).summary;
    println!("{summary}");
    let layer = summary.timer("layer").unwrap();
    let held = [0, 1].map(|card| layer.devices.get(&sim::uuid(card)).map_or(0.0, |time| time.held));
    println!("on each card {held:?}");
}

#[test]
fn each_layer_has_its_own_cards_time_from_its_second_call_on() {
    let outcome = Program::new().sim("devices=2").run_case("", run_model);
    let mut truth = [0.0; 2];
    for (at, layer) in outcome.named("layer").into_iter().enumerate() {
        let (n, card) = (layer.int("n"), usize::from(layer.int("n") > 2));
        if at < 4 && layer.has("gpu.untimed") {
            assert_eq!((layer.untimed(), card), ("other_device", 1));
            continue;
        }
        assert_eq!(layer.text("hw.id"), sim::uuid(card));
        assert_true_duration(layer.double("gpu.duration"), ms(n as u64));
        truth[card] += n as f64 / 1e3;
    }
    let held: [f64; 2] = outcome.printed("on each card ");
    for card in 0..2 {
        let labels = [("timer.name", "layer"), ("hw.id", &*sim::uuid(card))];
        assert_near(outcome.value("gpu.time", &labels).unwrap(), truth[card], 2e-5);
        assert_near(held[card], truth[card], 2e-5);
    }
    let has_row = |start: &str| outcome.stdout.lines().any(|line| line.trim().starts_with(start));
    assert!(truth[1] > 0.062 && has_row("gpu0") && has_row("gpu1"), "{}", outcome.stdout);
    assert_eq!(outcome.warnings(), [""; 0]);
}

#[test]
fn a_layer_on_a_card_with_two_streams_has_no_time_and_a_warning_says_why() {
    let outcome = Program::new().sim("devices=2").run_case("ambiguous", run_model);
    for layer in outcome.named("layer") {
        match layer.int("n") {
            n @ ..=2 => assert_true_duration(layer.double("gpu.duration"), ms(n as u64)),
            _ => assert_eq!(layer.untimed(), "other_device"),
        }
    }
    outcome.assert_one_warning("works on device 1");
}

#[test]
fn a_context_that_is_left_over_on_a_pools_thread_moves_no_span_and_voids_no_bill() {
    let outcome = Program::new().sim("devices=2").run(|| {
        let (_telemetry, gpus) = (init(), [0, 1].map(Gpu::on_device));
        gpus.iter().for_each(Gpu::hold);
        let mut random = fastrand::Rng::with_seed(1);
        for card in [1, 0, 0].into_iter().chain((0..30).map(|_| random.usize(..2))) {
            let _request = info_span!("request", card).entered();
            let _forward = gpus[card].span("forward").entered();
            drop(info_span!("tokenize").entered());
            gpus[card].launch(ms(2));
        }
        sim::release();
    });
    // By then it has been seen on each card.
    let (requests, spans) = (outcome.named("request"), outcome.named("tokenize"));
    for (request, tokenize) in requests.into_iter().zip(spans).skip(3) {
        assert_eq!(tokenize.int("gpu.device"), request.int("card"));
        assert_true_duration(request.double("request.gpu_time"), ms(2));
    }
}

#[test]
fn another_clocks_device_is_not_taken_for_the_card_of_the_same_number() {
    let outcome = Program::new().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let npu = Stream::from_clock(Synchronous, 0, "NPU");
        gpu.timed("on the card", ms(400));
        info_span!("on the NPU", gpu.stream = npu.id()).in_scope(|| sleep(ms(200)));
        let devices = telemetry.shutdown(AMPLE).summary.devices;
        assert_eq!(Vec::from_iter(devices.iter().map(|own| &*own.id)), [&*sim::uuid(0), "NPU-0"]);
    });
    for (timer, device) in [("on the card", &*sim::uuid(0)), ("on the NPU", "NPU-0")] {
        let of = |metric| total(&outcome, metric, &[("timer.name", timer), ("hw.id", device)]);
        let (held, busy) =
            (of("gpu.time"), total(&outcome, "gpu.stream.busy", &[("hw.id", device)]));
        assert!(held >= 0.2 && busy >= held - 1e-3, "{timer}: held {held} s, busy {busy} s");
        assert_near(of("gpu.active_time") + of("gpu.active_time.unknown"), held, 0.01);
    }
}

#[test]
fn layers_whose_spans_are_made_for_each_call_are_followed_to_their_cards_too() {
    let outcome = Program::new().sim("devices=2").run(|| {
        let _telemetry = tracing_gpu::builder().adopt("some_model").init().unwrap();
        let gpus = [0, 1].map(Gpu::on_device);
        gpus.iter().for_each(Gpu::hold);
        for call in 0..4 {
            let _forward = gpus[0].span("forward").entered();
            for n in 1..=4_u64 {
                let _layer = trace_span!(target: "some_model", "layer", call, n).entered();
                gpus[usize::from(n > 2)].launch(ms(n));
            }
        }
        sim::release();
    });
    let mut layers = outcome.named("layer");
    layers.retain(|layer| layer.int("call") > 0);
    assert_eq!(layers.len(), 12);
    for layer in layers {
        assert_eq!(layer.text("hw.id"), sim::uuid(usize::from(layer.int("n") > 2)));
        assert_true_duration(layer.double("gpu.duration"), ms(layer.int("n") as u64));
    }
}
