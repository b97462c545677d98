//! The application's own `SpanExporter`, behind our queue.
//!
//! It may block, hang or panic, so it has a thread to itself. That thread is inside a tokio runtime
//! without being one of its workers, which suits blocking and asynchronous clients alike.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_executor::block_on;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

use super::queue::ExportQueue;
use super::runtime::Runtime;
use crate::base::{Error, Loss, Notices, Worker, lock, mark_export_thread, printable};
use crate::export::otlp::SendOutcome;
use crate::export::spans::Outgoing;

/// `SpanExporter`, in a form that can be boxed.
trait Export: Send {
    fn begin(&mut self, resource: &Resource);
    fn export_now(&self, spans: Vec<SpanData>) -> OTelSdkResult;
    fn end(&self, timeout: Duration) -> OTelSdkResult;
}

impl<E: SpanExporter> Export for E {
    fn begin(&mut self, resource: &Resource) {
        self.set_resource(resource);
    }

    fn export_now(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        block_on(self.export(spans))
    }

    fn end(&self, timeout: Duration) -> OTelSdkResult {
        self.shutdown_with_timeout(timeout)
    }
}

/// The lock keeps the builder that holds this `Sync`.
pub struct OwnExporter(Mutex<Box<dyn Export>>);

impl OwnExporter {
    pub fn new(exporter: impl SpanExporter + 'static) -> Self {
        Self(Mutex::new(Box::new(exporter)))
    }

    /// The thread shuts the exporter down and ends once `queue` is closed.
    pub fn start(
        self,
        queue: Arc<ExportQueue<Outgoing>>,
        resource: Resource,
        finish: impl Fn(Vec<Outgoing>) -> Vec<SpanData> + Send + 'static,
        notices: Arc<Notices>,
    ) -> Result<Worker, Error> {
        // The thread owns it, since an exporter that outlasts shutdown would panic at a dead one.
        let runtime = Runtime::start(Vec::new())?;
        Worker::spawn("tgpu-exporter", move || {
            mark_export_thread();
            let _inside = runtime.handle().enter();
            let _quiet = opentelemetry::Context::enter_telemetry_suppressed_scope();
            let succeeds = |call: &mut dyn FnMut() -> OTelSdkResult| {
                let (cause, what) = match catch_unwind(AssertUnwindSafe(call)) {
                    Ok(Ok(())) => return true,
                    Ok(Err(error)) => {
                        ("exporter", format!("failed ({})", printable(&error.to_string())))
                    }
                    Err(_) => ("exporter's panic", "panicked".into()),
                };
                notices.once(
                    "traces",
                    cause,
                    format_args!("the application's span exporter {what}"),
                );
                false
            };
            let mut exporter = lock(&self.0);
            succeeds(&mut || {
                exporter.begin(&resource);
                Ok(())
            });
            while let Some((mut items, in_flight)) = block_on(queue.next_batch()) {
                let mut export = || exporter.export_now(finish(std::mem::take(&mut items)));
                let lost = if succeeds(&mut export) { 0 } else { in_flight.count as u64 };
                let (count, loss) = (in_flight.count, Loss::Rejected);
                queue.finish_part(&in_flight, SendOutcome { count, lost, loss });
                queue.finish(in_flight);
            }
            let left = queue.closing.borrow().map(|(_, deadline)| deadline.remaining());
            succeeds(&mut || exporter.end(left.unwrap_or_default()));
        })
        .map_err(Error::Thread)
    }
}
