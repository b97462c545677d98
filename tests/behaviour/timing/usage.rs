//! Where the GPU's time goes: `gpu.time`, saturation, queue delay and the callback.

use std::collections::BTreeMap;
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;
use tracing::field::Empty;
use tracing::{Span, debug_span};
use tracing_gpu::{ResolvedSpan, builder, share_batch};

use crate::support::*;

type Seconds = BTreeMap<[String; 3], f64>;

/// By timer, tenant and model.
fn gpu_time(outcome: &Outcome) -> Seconds {
    let series = outcome.points("gpu.time").iter().map(|point| {
        let text = |key| if point.has(key) { point.text(key).to_owned() } else { String::new() };
        let Some(Value::AsDouble(seconds)) = point.value else { panic!("{point:?}") };
        (["timer.name", "tenant", "model"].map(text), seconds)
    });
    series.collect()
}

/// A random tree of spans. Each kernel's length goes into the truth for whoever is to pay for it.
struct Tree<'a> {
    gpu: Option<&'a Gpu>,
    random: fastrand::Rng,
    truth: Seconds,
}

impl Tree<'_> {
    fn grow(&mut self, depth: u32, payers: &[(&str, f64)], model: &str, is_in_batch: bool) {
        let name = self.random.choice(["a", "b", "c"]).unwrap();
        let own_model = self.random.choice([None, None, Some("small"), Some("large")]).unwrap();
        let tenant =
            |random: &mut fastrand::Rng| random.choice(["acme", "zeta", "é \"x\""]).unwrap();
        let span = self.gpu.map_or(Span::none(), |gpu| {
            info_span!(
                "node",
                otel.name = name,
                gpu.stream = gpu.id(),
                tenant = Empty,
                model = own_model
            )
        });
        let (mut payers, mut is_in_batch) = (payers.to_vec(), is_in_batch);
        match self.random.u8(..5) {
            0 => {
                payers = vec![(tenant(&mut self.random), 1.0)];
                span.record("tenant", payers[0].0);
            }
            1 if !is_in_batch => {
                let all = Vec::from_iter(
                    (0..4).map(|_| (tenant(&mut self.random), self.random.u64(1..9))),
                );
                let total: u64 = all.iter().map(|(_, weight)| weight).sum();
                payers =
                    all.iter().map(|&(who, weight)| (who, weight as f64 / total as f64)).collect();
                for (tenant, weight) in all.into_iter().filter(|_| self.gpu.is_some()) {
                    share_batch(&span, [(&info_span!(parent: None, "request", tenant), weight)]);
                }
                is_in_batch = true;
            }
            _ => {}
        }
        let (_inside, model) = (span.enter(), own_model.unwrap_or(model));
        for _ in 0..self.random.u32(1..4) {
            if depth < 4 && self.random.bool() {
                self.grow(depth + 1, &payers, model, is_in_batch);
            }
            let length = Duration::from_micros(self.random.u64(20..400));
            self.gpu.inspect(|gpu| gpu.launch(length));
            for (tenant, fraction) in &payers {
                let total = self.truth.entry([name, tenant, model].map(String::from)).or_default();
                *total += length.as_secs_f64() * fraction;
            }
        }
    }

    fn forest(gpu: Option<&Gpu>, seed: u64) -> Seconds {
        let mut tree = Tree { gpu, random: fastrand::Rng::with_seed(seed), truth: Seconds::new() };
        (0..150).for_each(|_| tree.grow(0, &[("", 1.0)], "", false));
        tree.truth
    }
}

#[test]
fn each_moment_of_random_trees_and_batches_goes_to_its_payer_whatever_is_sampled() {
    for seed in ["1", "2", "3"] {
        let program = Program::new().env("OTEL_TRACES_SAMPLER", "parentbased_traceidratio");
        let outcome = program.env("OTEL_TRACES_SAMPLER_ARG", "0.2").run_case(seed, |seed| {
            let (_telemetry, gpu) =
                (builder().label("tenant").label("model").init().unwrap(), Gpu::new());
            gpu.hold();
            Tree::forest(Some(&gpu), seed.parse().unwrap());
            sim::release();
        });
        let (counted, truth) = (gpu_time(&outcome), Tree::forest(None, seed.parse().unwrap()));
        assert!(counted.keys().eq(truth.keys()) && truth.len() > 20, "{counted:?}");
        truth.iter().for_each(|(series, &seconds)| assert_near(counted[series], seconds, 4e-5));
        assert_eq!(outcome.warnings(), [""; 0]);
    }
}

#[test]
fn a_long_outer_span_gets_only_what_thousands_inside_it_left_and_other_streams_take_nothing() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu, other) = (init(), Gpu::new(), Gpu::new());
        gpu.hold();
        other.hold();
        gpu.span("outer").in_scope(|| {
            (0..10_000).for_each(|_| gpu.timed("inner", Duration::from_micros(64)));
            other.timed("copy", ms(30));
            gpu.launch(ms(50));
        });
        sim::release();
    });
    for (name, seconds) in [("inner", 0.64), ("outer", 0.05), ("copy", 0.03)] {
        let labels = [("timer.name", name), ("hw.id", &*sim::uuid(0))];
        assert_near(outcome.value("gpu.time", &labels).unwrap(), seconds, 1e-4);
    }
}

#[test]
fn threads_whose_spans_overlap_on_one_stream_do_not_count_a_moment_twice() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu, turn) = (init(), Gpu::new(), Barrier::new(2));
        gpu.hold();
        let work = |is_second| {
            if is_second {
                turn.wait();
            }
            let span = gpu.span("work").entered();
            gpu.launch(ms(100));
            turn.wait();
            if !is_second {
                turn.wait();
                drop(span);
            }
            turn.wait();
            if is_second {
                gpu.launch(ms(100));
            }
        };
        std::thread::scope(|threads| {
            [false, true].map(|which| drop(threads.spawn(move || work(which))))
        });
        sim::release();
    });
    assert_near(outcome.histogram("work", "gpu").unwrap().sum.unwrap(), 0.4, 1e-4);
    assert_near(outcome.value("gpu.time", &[]).unwrap(), 0.3, 1e-3);
}

#[test]
fn a_label_comes_from_a_hidden_level_or_is_recorded_late_and_a_span_that_never_closes_counts() {
    let outcome = Program::new().run(|| {
        let (_telemetry, gpu) =
            (builder().label(" tenant").label("tenant").init().unwrap(), Gpu::new());
        gpu.hold();
        let request = debug_span!("request", tenant = Empty);
        let inner = request.in_scope(|| info_span!("handler").in_scope(|| gpu.span("late")));
        request.record("tenant", 42);
        std::thread::scope(|threads| drop(threads.spawn(|| inner.in_scope(|| gpu.launch(ms(3))))));
        std::mem::forget(inner);
        info_span!("request", tenant = "").in_scope(|| gpu.timed("empty", ms(5)));
        sim::release();
    });
    let counted = gpu_time(&outcome);
    assert_true_duration(counted[&["late", "42", ""].map(String::from)], ms(3));
    assert_true_duration(counted[&["empty", "", ""].map(String::from)], ms(5));
    assert!(outcome.points("gpu.time").iter().filter(|point| point.has("tenant")).count() == 1);
}

#[test]
fn values_and_series_past_the_limits_are_pooled_and_still_counted() {
    for (case, timers, said) in
        [("values", 1, "more than 1000 values"), ("series", 12, "10000 series")]
    {
        let outcome = Program::new().run_case(case, |case| {
            let seen = Arc::new(Mutex::new(Vec::new()));
            let own = seen.clone();
            let keep = move |span: &ResolvedSpan| {
                own.lock().unwrap().extend(span.label("tenant").map(String::from))
            };
            let (telemetry, gpu) =
                (builder().label("tenant").on_resolved(keep).init().unwrap(), Gpu::new());
            let (tenants, timers) = if case == "values" { (1200, 1) } else { (1000, 12) };
            gpu.hold();
            for tenant in 0..tenants {
                let _request = info_span!("request", tenant).entered();
                (0..timers)
                    .for_each(|timer| gpu.timed(&format!("t{timer}"), Duration::from_micros(64)));
            }
            sim::release();
            drop(telemetry.shutdown(AMPLE));
            assert!(seen.lock().unwrap().contains(&(tenants - 1).to_string()));
        });
        let (counted, tenants) = (gpu_time(&outcome), if timers == 1 { 1200 } else { 1000 });
        let (pooled, whole): (Vec<_>, Vec<_>) =
            counted.keys().partition(|series| series.contains(&"(other)".into()));
        if timers == 1 {
            assert_eq!((whole.len(), pooled.len()), (1000, 1));
        } else {
            // The limit is reached within the 834th tenant. Each from there on keeps its own bill.
            assert_eq!((whole.len(), pooled.len()), (10_000, 167));
            assert!(pooled.iter().all(|[_, tenant, _]| tenant != "(other)"));
        }
        assert_near(counted.values().sum(), (tenants * timers) as f64 * 64e-6, 1e-4);
        outcome.assert_one_warning(said);
    }
}

#[test]
fn a_stream_is_busy_from_the_launch_to_the_end_and_queue_delays_have_a_histogram() {
    let outcome = Program::new().run(|| {
        let (_telemetry, mut gpu) = (init(), Gpu::new());
        gpu.stream = gpu.stream.named("compute");
        let [mut least, mut most] = [0.0; 2];
        for _ in 0..2 {
            // The stream runs untimed work first, and then two spans, one of them with another inside.
            gpu.hold();
            gpu.launch(ms(100));
            let (before, outer) = (wall_seconds(), gpu.span("outer").entered());
            let inside = wall_seconds();
            gpu.timed("inner", ms(100));
            drop(outer);
            gpu.timed("last", ms(100));
            sim::release();
            least += sim::kernel_end() - inside;
            most += sim::kernel_end() - before;
            gpu.cuda.synchronize().unwrap();
            sleep(ms(100));
        }
        println!("busy for {:?}", [least, most]);
    });
    let labels = [("gpu.stream.name", "compute"), ("hw.id", &*sim::uuid(0))];
    let busy = outcome.value("gpu.stream.busy", &labels).unwrap();
    assert_between(busy, outcome.printed("busy for "), 1e-3);
    let Some(Data::Histogram(delays)) = &outcome.metric("timer.queue_delay").unwrap().data else {
        panic!()
    };
    for name in ["outer", "inner", "last"] {
        let point = delays.data_points.iter().find(|p| p.has_all(&[("timer.name", name)])).unwrap();
        let on_spans =
            outcome.named(name).into_iter().map(|span| span.double("gpu.queue_delay")).sum();
        assert_eq!((point.count, point.attributes.len()), (2, 1));
        assert_near(point.sum.unwrap(), on_spans, 1e-9);
    }
}

#[test]
fn the_callback_gets_every_timer_once_on_our_thread_with_no_export_at_all() {
    Program::new().without_export().run(|| {
        let seen = Arc::new(Mutex::new(BTreeMap::new()));
        let own = seen.clone();
        let builder = builder().label("tenant").on_resolved(move |span| {
            assert_eq!(std::thread::current().name(), Some("tgpu-resolved"));
            drop(info_span!("its own"));
            assert!(own.lock().unwrap().insert(span.name.clone(), span.clone()).is_none());
        });
        let (telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
        gpu.hold();
        let request = info_span!("request", tenant = "acme");
        request.in_scope(|| {
            gpu.span("prefill").in_scope(|| (gpu.launch(ms(2)), gpu.timed("layer", ms(6))))
        });
        let batch = gpu.span("batch");
        share_batch(&batch, [(&request, 1), (&info_span!("other"), 3)]);
        batch.in_scope(|| gpu.launch(ms(20)));
        drop((request, batch, info_span!("host")));
        sim::release();
        assert!(telemetry.flush(AMPLE));

        let seen = seen.lock().unwrap().clone();
        assert!(seen.keys().eq(["batch", "host", "layer", "other", "prefill", "request"]));
        let (prefill, request) = (&seen["prefill"], &seen["request"]);
        let times = [prefill.gpu, prefill.own_gpu, request.share, request.request_gpu_time];
        times
            .into_iter()
            .zip([8, 2, 5, 13])
            .for_each(|(time, truth)| assert_true_duration(time.unwrap(), ms(truth)));
        assert_eq!(seen["layer"].labels, [("tenant".into(), "acme".into())]);
        assert!(prefill.queue_delay.is_some() && prefill.share.is_none() && request.gpu.is_none());
        assert!(request.host > prefill.host && seen["host"].label("tenant").is_none());
        assert_eq!(telemetry.shutdown(AMPLE).resolved_lost, 0);
    });
}

#[test]
fn a_callback_that_hangs_or_panics_holds_up_nothing_and_what_it_misses_is_counted() {
    for (case, said) in [("hangs", "is not keeping up"), ("panics", "\"on_resolved\" panicked")] {
        let outcome = Program::new().without_export().run_case(case, |case| {
            let (hangs, gpu) = (case == "hangs", Gpu::new());
            let callback = move |_: &_| if hangs { sleep(AMPLE * 9) } else { panic!("as asked") };
            let (telemetry, count) =
                (builder().on_resolved(callback).init().unwrap(), if hangs { 140_000 } else { 3 });
            (0..count).for_each(|_| drop(info_span!("host")));
            gpu.timed("work", ms(1));
            let (began, report) = (Instant::now(), telemetry.shutdown(ms(4000)));
            assert!(
                began.elapsed() < AMPLE / 2 && report.summary.timer("work").unwrap().gpu.is_some()
            );
            assert_eq!(report.resolved_lost, count + 1);
        });
        outcome.assert_one_warning(said);
    }
}
