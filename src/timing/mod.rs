//! Spans as timers.
//!
//! ```text
//! layer      enter and exit record an event pair, and hand it to the ledger
//! resolver   polls the pairs on its own thread, and settles each with its span's timer
//! timer      adds up a span's entries; when complete, settles its account
//! processor  leaves the ended span with its timer, which enriches it and sends it on
//! adoption   gives each entry of a stored span a span of its own
//! batch      divides a span's GPU time among others, which wait for their share
//! ```

mod account;
mod adoption;
mod at_hand;
mod batch;
mod books;
mod enrich;
mod fields;
mod filter;
mod frames;
mod layer;
mod ledger;
mod outlet;
mod processor;
mod recorder;
mod resolver;
mod share;
mod slices;
mod step_root;
mod tally;
mod timer;
mod waiting;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use opentelemetry::metrics::Meter;
use opentelemetry_sdk::trace::SpanProcessor;
use tracing::Subscriber;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

pub use batch::share_batch;
pub use filter::Selection;
pub use layer::field_values;
pub use processor::HoldingProcessor;
pub use slices::{Slice, SliceSink};
pub use step_root::step_root_id;

use crate::base::{Alarm, Deadline, Error, Notices, Worker, lock};
use crate::gauges::Allocators;
use crate::summary::Statistics;
use at_hand::EndHandOver;
use books::Books;
use layer::TimingLayer;
use ledger::Ledger;
use recorder::Recorder;
use resolver::Resolver;

pub type BoxedLayer = Box<dyn Layer<Registry> + Send + Sync>;

#[derive(Clone, Debug)]
pub struct Options {
    pub max_pending: usize,
    pub pending_timeout: Duration,
    pub synchronizes: bool,
    pub adopted: Vec<String>,
    pub adopts_one_in: u64,
}

/// Which spans this rank exports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpanExport {
    None,
    Own,
    WithStepRoots,
}

pub struct Timing {
    pub spans: SpanExport,
    pub allocators: Arc<Allocators>,
    pub selection: Selection,
    synchronizes: bool,
    books: Arc<Books>,
    ledger: Arc<Ledger>,
    resolver: Mutex<Option<Worker>>,
}

impl Timing {
    /// Nothing is resolved until [`Self::start`].
    pub fn new(
        options: &Options,
        selection: Selection,
        spans: SpanExport,
        is_own_subscriber: bool,
        statistics: Arc<Statistics>,
        slices: Option<Arc<dyn SliceSink>>,
    ) -> Self {
        let alarm = Arc::new(Alarm::default());
        let notices = Arc::new(Notices::new(alarm.clone()));
        let recorder = Recorder::new(statistics, notices.clone(), slices, alarm.clone());
        Self {
            spans,
            allocators: Arc::new(Allocators::new(notices)),
            selection,
            synchronizes: options.synchronizes,
            books: Arc::new(Books::new(recorder, is_own_subscriber)),
            ledger: Arc::new(Ledger::new(options.max_pending, alarm)),
            resolver: Mutex::default(),
        }
    }

    pub fn start(&self, pending_timeout: Duration) -> Result<(), Error> {
        let resolver = Resolver::new(self.ledger.clone(), self.books.clone(), pending_timeout);
        *lock(&self.resolver) = Some(Worker::spawn("tgpu-resolver", move || resolver.run())?);
        Ok(())
    }

    /// With its own filter, for the application's subscriber.
    pub fn layer<S>(&self) -> impl Layer<S> + Send + Sync + use<S>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        self.bare_layer(false).with_filter(self.selection.for_timing(false))
    }

    /// With no filter, for our own subscriber.
    pub fn layers_with(&self, exporting: Vec<BoxedLayer>) -> Vec<BoxedLayer> {
        let end = (!exporting.is_empty()).then(|| EndHandOver.boxed());
        [self.bare_layer(end.is_some()).boxed()].into_iter().chain(exporting).chain(end).collect()
    }

    fn bare_layer(&self, hands_over: bool) -> TimingLayer {
        TimingLayer {
            books: self.books.clone(),
            ledger: self.ledger.clone(),
            allocators: self.allocators.clone(),
            adopted: self.selection.adopted().clone(),
            synchronizes: self.synchronizes,
            hands_over,
            subscriber: Default::default(),
        }
    }

    pub fn processor<P: SpanProcessor + 'static>(&self, inner: P) -> HoldingProcessor<P> {
        HoldingProcessor::new(
            inner,
            self.books.clone(),
            self.ledger.clone(),
            self.spans == SpanExport::WithStepRoots,
        )
    }

    pub fn register_metrics(&self, meter: &Meter) {
        self.books.recorder.register_metrics(meter);
        let (ledger, books) = (Arc::downgrade(&self.ledger), Arc::downgrade(&self.books));
        meter
            .u64_observable_gauge("tracing_gpu.pending")
            .with_unit("{entry}")
            .with_description("Span entries that are open or waiting for the device")
            .with_callback(move |gauge| {
                // A collection runs its callbacks before it reads its histograms.
                books.upgrade().inspect(|books| books.recorder.report_host_times());
                ledger.upgrade().inspect(|ledger| gauge.observe(ledger.pending() as u64, &[]));
            })
            .build();
    }

    pub fn notices(&self) -> &Arc<Notices> {
        &self.books.recorder.notices
    }

    pub fn statistics(&self) -> &Arc<Statistics> {
        &self.books.recorder.statistics
    }

    pub fn add_bytes(&self, name: &str, sent: u64, received: u64) {
        let recorder = &self.books.recorder;
        recorder.record_bytes(
            &recorder.row(name),
            sent,
            received,
            !recorder.statistics.clock.is_paused(),
        );
    }

    /// Waits for every entry that has ended. Returns whether that happened in time.
    pub fn flush(&self, deadline: Deadline) -> bool {
        self.ledger.wait_until_settled(deadline)
    }

    /// Settles every entry, with or without its result, early enough for it to be exported.
    pub fn close(&self, deadline: Deadline, exporter_may_block: bool) {
        self.selection.adopted().report_unmatched(self.notices());
        self.ledger.wait_before_shutdown(deadline);
        self.ledger.close();
        if exporter_may_block {
            self.ledger.give_up_all_by(deadline);
        } else {
            // On this thread, so that even with no time left each span is counted as lost.
            self.ledger.give_up_all();
        }
    }

    /// Waits for the resolver to give back what it holds in the driver.
    pub fn join(&self, deadline: Deadline) {
        let resolver = lock(&self.resolver).take();
        resolver.and_then(|resolver| resolver.join(deadline));
    }
}

impl Drop for Timing {
    fn drop(&mut self) {
        self.ledger.close();
    }
}
