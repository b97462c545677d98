//! The application's own `SpanExporter`, behind our queue.
//!
//! It may block, hang or panic, so it has a thread to itself. That thread is inside a tokio runtime
//! without being one of its workers, which suits blocking and asynchronous clients alike.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures_executor::block_on;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

use super::queue::ExportQueue;
use super::runtime::Runtime;
use crate::base::{Error, Loss, Notices, Worker, mark_export_thread, printable};
use crate::export::spans::Outgoing;

/// `SpanExporter` cannot be boxed, so this holds the loop that feeds it.
pub struct OwnExporter(Box<dyn FnOnce(Feed) + Send + Sync>);

/// Where the exporter's spans come from.
pub struct Feed {
    pub queue: Arc<ExportQueue<Outgoing>>,
    pub resource: Resource,
    pub finish: Box<dyn Fn(Vec<Outgoing>) -> Vec<SpanData> + Send>,
    pub notices: Arc<Notices>,
}

impl OwnExporter {
    pub fn new(exporter: impl SpanExporter + 'static) -> Self {
        Self(Box::new(move |feed| feed.run(exporter)))
    }

    /// The thread shuts the exporter down and ends once the queue is closed.
    pub fn start(self, feed: Feed) -> Result<Worker, Error> {
        // The thread owns it, since an exporter that outlasts shutdown would panic at a dead one.
        let runtime = Runtime::start(Vec::new())?;
        let work = move || {
            mark_export_thread();
            let _inside = runtime.handle().enter();
            let _quiet = opentelemetry::Context::enter_telemetry_suppressed_scope();
            self.0(feed);
        };
        Worker::spawn("tgpu-exporter", work).map_err(Error::Thread)
    }
}

impl Feed {
    fn run(self, mut exporter: impl SpanExporter) {
        self.succeeds(|| {
            exporter.set_resource(&self.resource);
            Ok(())
        });
        while let Some((items, in_flight)) = block_on(self.queue.next_batch()) {
            let is_sent = self.succeeds(|| block_on(exporter.export((self.finish)(items))));
            let lost = if is_sent { 0 } else { in_flight.count as u64 };
            self.queue.finish_whole(in_flight, lost, Loss::Rejected);
        }
        let left = self.queue.closing.borrow().map(|(_, deadline)| deadline.remaining());
        self.succeeds(|| exporter.shutdown_with_timeout(left.unwrap_or_default()));
    }

    /// The first error and the first panic each get a warning.
    fn succeeds(&self, call: impl FnOnce() -> OTelSdkResult) -> bool {
        let (cause, what) = match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Ok(())) => return true,
            Ok(Err(error)) => ("exporter", format!("failed ({})", printable(&error.to_string()))),
            Err(_) => ("exporter's panic", "panicked".into()),
        };
        self.notices.once("traces", cause, format_args!("the application's span exporter {what}"));
        false
    }
}
