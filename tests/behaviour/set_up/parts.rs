//! An application with its own subscriber, providers or layers.

use tracing_gpu::opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_gpu::tracing_subscriber::fmt;

use crate::support::*;

fn own_pipeline(
    builder: tracing_gpu::Builder,
    wraps_processor: bool,
) -> (tracing_gpu::Telemetry, SdkTracerProvider, Kept) {
    let (kept, (telemetry, parts)) = (Kept::default(), builder.build_parts().unwrap());
    let provider = match wraps_processor {
        true => provider_of(parts.span_processor(kept.batched())),
        false => provider_of(kept.batched()),
    };
    install(&parts, &provider);
    (telemetry, provider, kept)
}

#[test]
fn a_burst_of_late_results_reaches_the_applications_own_exporter() {
    let outcome = Program::new().run(|| {
        let ((_telemetry, provider, kept), gpu) =
            (own_pipeline(tracing_gpu::builder(), true), Gpu::new());
        gpu.hold();
        // More than the batch processor's queue holds.
        (0..3000).for_each(|_| gpu.timed("work", std::time::Duration::from_micros(10)));
        sim::release();
        provider.force_flush().unwrap();
        assert_eq!((kept.gpu_durations().len(), kept.0.lock().unwrap().len()), (3000, 6000));
        kept.gpu_durations().into_iter().for_each(|seconds| assert_near(seconds, 10e-6, 2e-6));
    });
    assert!(outcome.requests.is_empty(), "the parts export nothing themselves");
}

#[test]
fn a_provider_without_our_processor_is_told_so_once() {
    let outcome = Program::new().run(|| {
        let ((telemetry, provider, kept), gpu) =
            (own_pipeline(tracing_gpu::builder(), false), Gpu::new());
        (0..10).for_each(|_| gpu.timed("work", ms(1)));
        assert_eq!(telemetry.shutdown(AMPLE).summary.timer("work").unwrap().gpu.unwrap().count, 10);
        provider.shutdown().unwrap();
        assert_eq!((kept.gpu_durations().len(), kept.0.lock().unwrap().len()), (0, 10));
        assert_eq!(sim::get("events_live"), 0);
    });
    outcome.assert_one_warning("Parts::span_processor");
}

#[test]
fn init_takes_a_layer_that_sees_every_level() {
    let outcome = Program::new().run(|| {
        let _telemetry = tracing_gpu::builder().layer(fmt::layer()).init().unwrap();
        info_span!("work").in_scope(|| tracing::trace!("whisper"));
    });
    assert!(outcome.stdout.contains("whisper") && !outcome.stderr.contains("whisper"));
    assert!(outcome.logs.is_empty() && outcome.span("work").events.is_empty());
}

#[test]
fn adoption_and_shared_batches_work_with_the_applications_own_provider() {
    Program::new().run(|| {
        let (telemetry, provider, kept) = own_pipeline(tracing_gpu::builder().adopt("model"), true);
        let (stored, gpu) = (tracing::trace_span!(target: "model", "layer"), Gpu::new());
        for _ in 0..2 {
            let batch = gpu.span("batch");
            tracing_gpu::share_batch(&batch, [(&info_span!("request"), 1)]);
            batch.in_scope(|| stored.in_scope(|| gpu.launch(ms(1))));
        }
        drop((stored, telemetry));
        provider.shutdown().unwrap();
        assert_eq!(kept.gpu_durations().len(), 4);
        let spans = kept.0.lock().unwrap();
        let named = |name| spans.iter().filter(move |span| span.name == name);
        let batches = named("batch").map(|batch| batch.span_context.span_id());
        assert!(named("layer").map(|layer| layer.parent_span_id).eq(batches));
        let keys = named("request").flat_map(|span| &span.attributes).map(|pair| pair.key.as_str());
        assert_eq!(keys.filter(|key| *key == "gpu.duration.estimated_share").count(), 2);
    });
}

#[test]
fn the_example_adds_us_to_a_stock_pipeline_in_ten_lines() {
    let outcome = Program::new().run_binary(example("own_subscriber"), &[]);
    assert!(outcome.span("forward").double("gpu.duration") >= 0.0199);
    assert!(outcome.histogram("forward", "gpu").is_some() && outcome.metric("hw.power").is_some());

    let source = std::fs::read_to_string(repository().join("examples/own_subscriber.rs")).unwrap();
    let is_ours = |line: &&str| {
        ["tracing_gpu", "parts", "(telemetry", "gpu."].iter().any(|word| line.contains(word))
    };
    assert!(source.lines().filter(is_ours).all(|line| line.ends_with("// +")));
    assert!(source.lines().filter(|line| line.ends_with("// +")).count() <= 10);
}

#[test]
fn two_telemetries_in_one_subscriber_each_time_and_export_every_span() {
    use tracing_gpu::opentelemetry::trace::TracerProvider;
    use tracing_gpu::tracing_subscriber::prelude::*;

    Program::new().run(|| {
        let [(first, a), (second, b)] =
            [(); 2].map(|()| tracing_gpu::builder().build_parts().unwrap());
        let (kept, gpu) = ([Kept::default(), Kept::default()], Gpu::new());
        let provider = SdkTracerProvider::builder()
            .with_span_processor(a.span_processor(kept[0].batched()))
            .with_span_processor(b.span_processor(kept[1].batched()))
            .build();
        let exported = tracing_gpu::tracing_opentelemetry::layer().with_tracer(provider.tracer(""));
        tracing_gpu::tracing_subscriber::registry()
            .with(a.layer())
            .with(b.layer())
            .with(exported)
            .init();
        (0..10).for_each(|_| gpu.timed("work", ms(1)));
        drop((first, second));
        provider.shutdown().unwrap();
        assert_eq!(kept.map(|kept| kept.gpu_durations().len()), [10, 10]);
    });
}
