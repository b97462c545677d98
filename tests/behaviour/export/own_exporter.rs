//! A `SpanExporter` of the application's own, behind our queue.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use opentelemetry_otlp::{Protocol, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

use crate::support::*;

/// It does what the name of a batch's first span says, and notes all that it takes.
#[derive(Clone, Debug, Default)]
struct Obedient(Arc<Mutex<Vec<String>>>);

impl SpanExporter for Obedient {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        tracing::info!("exporting");
        match &*batch[0].name {
            "fail" => return Err(OTelSdkError::InternalFailure("the disk is full".into())),
            "panic" => panic!("as asked"),
            "hang" => sleep(Duration::MAX),
            _ => tokio::spawn(tokio::time::sleep(ms(1))).await.unwrap(),
        }
        self.0.lock().unwrap().extend(batch.iter().map(|span| span.name.to_string()));
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.lock().unwrap().push(resource.get(&"service.name".into()).unwrap().to_string());
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        self.0.lock().unwrap().push("shut down".into());
        Ok(())
    }
}

#[test]
fn it_gets_the_spans_with_or_without_an_endpoint_and_its_failures_are_counted() {
    for (program, has_endpoint) in
        [(Program::new(), true), (Program::new().without_export(), false)]
    {
        let outcome = program.env("OTEL_SERVICE_NAME", "mine").run(|| {
            let exporter = Obedient::default();
            let telemetry = tracing_gpu::builder().span_exporter(exporter.clone()).init().unwrap();
            let gpu = Gpu::new();
            for (name, arrives) in [("fail", false), ("panic", false), ("work", true)] {
                gpu.timed(name, ms(1));
                assert_eq!(telemetry.flush(AMPLE), arrives);
            }
            // A GPU span is lost with its child, if it could be placed and so has one.
            assert!((2..=4).contains(&telemetry.shutdown(AMPLE).spans_lost));
            let mut taken = exporter.0.lock().unwrap().clone();
            taken.retain(|name| name != "work [gpu]");
            assert_eq!(taken, ["mine", "work", "shut down"]);
        });
        let [failure, panic] = outcome.warnings()[..] else { panic!("{}", outcome.stderr) };
        assert!(failure.contains("the disk is full") && panic.contains("exporter panicked"));
        assert!(outcome.spans.is_empty() && outcome.logs.is_empty());
        assert_eq!(outcome.collections.is_empty(), !has_endpoint);
    }
}

#[test]
fn one_that_hangs_holds_up_neither_the_program_nor_metrics_nor_shutdown() {
    let outcome = Program::new().env("OTEL_BSP_MAX_QUEUE_SIZE", "1000").run(|| {
        let telemetry = tracing_gpu::builder().span_exporter(Obedient::default()).init().unwrap();
        let began = Instant::now();
        (0..5000).for_each(|_| drop(info_span!("hang").entered()));
        assert!(telemetry.shutdown(ms(3000)).spans_lost == 5000 && began.elapsed() < AMPLE / 2);
    });
    assert_eq!(
        outcome.value("tracing_gpu.spans_lost", &[("error.type", "queue_full")]),
        Some(4000.0)
    );
}

#[test]
fn the_stock_exporter_with_its_blocking_client_works_there() {
    let outcome = Program::new().run(|| {
        let stock = opentelemetry_otlp::SpanExporter::builder().with_http();
        let stock = stock.with_protocol(Protocol::HttpBinary).build().unwrap();
        let telemetry = tracing_gpu::builder().span_exporter(stock).init().unwrap();
        (0..2000).for_each(|_| drop(info_span!("work").entered()));
        assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
    });
    assert!(outcome.spans.len() == 2000 && outcome.spans[0].has("code.file.path"));
}

#[test]
fn build_parts_has_no_use_for_one_and_says_so() {
    let error =
        tracing_gpu::builder().span_exporter(Obedient::default()).build_parts().unwrap_err();
    assert!(error.to_string().contains("your own provider"));
}
