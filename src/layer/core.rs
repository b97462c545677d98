//! What a layer needs beside its spans: its telemetry, its way of export and its subscriber.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use tracing::Dispatch;
use tracing::dispatcher::WeakDispatch;

use super::adoption::Adopted;
use super::cards::Cards;
use super::filter::Selection;
use super::sampler::TimingSampler;
use crate::aggregator::{Aggregator, SpanJoin};
use crate::analysis::{MAX_NAMES, OTHER_NAMES};
use crate::base::{Notices, UniqueId};
use crate::device::{DeviceStream, Origin};
use crate::export::spans::{SpanQueue, TraceIds};
use crate::gauges::Allocators;
use crate::stats::{Row, Statistics};

/// What all the layers of one telemetry share.
pub struct Shared {
    pub aggregator: Arc<Aggregator>,
    pub span_join: SpanJoin,
    pub selection: Selection,
    pub sampler: TimingSampler,
    pub cards: Cards,
    pub allocators: Arc<Allocators>,
    /// This is the debugging mode, in which a span's host time includes its GPU work.
    pub synchronizes: bool,
    /// Whether any consumer wants the details of each entry.
    pub has_details: bool,
    pub origin: Origin,
}

impl Shared {
    pub fn statistics(&self) -> &Arc<Statistics> {
        &self.aggregator.outputs.statistics
    }

    pub fn notices(&self) -> &Arc<Notices> {
        &self.aggregator.outputs.notices
    }

    /// The totals of the timers of this name.
    pub fn row(&self, name: &str) -> Arc<Row> {
        let row = self.statistics().rows.named(name);
        if *row.name == *OTHER_NAMES && name != OTHER_NAMES {
            let message = format_args!(
                "there are more than {MAX_NAMES} timer names, so the rest are counted as \
                 {OTHER_NAMES}; put ids in fields, not in span names"
            );
            self.notices().once("timers", "names", message);
        }
        row
    }

    /// Waits for the stream, unless telemetry has stopped. Only the debugging mode calls this.
    pub fn synchronize(&self, stream: Option<&Arc<DeviceStream>>) {
        if let Some(stream) = stream.filter(|_| !self.aggregator.inbox.messages.is_closed()) {
            stream.synchronize();
        }
    }
}

/// How the GPU times of a layer's spans are exported.
pub enum ExportMode {
    Off,
    /// An OpenTelemetry layer of our release has the spans, and our span processor gets them, for
    /// `SpanJoin`. This is the mode of `init`, and of any set-up without `trace_ids`.
    Joined,
    /// The application exports its spans with no help from us, and we add only their children.
    #[cfg_attr(not(feature = "_otlp"), expect(dead_code, reason = "only our own pipeline has it"))]
    External(TraceIds, Arc<dyn SpanQueue>),
}

/// One layer's own. Each of its timed spans points to this.
pub struct LayerCore {
    pub id: UniqueId,
    pub shared: Arc<Shared>,
    /// Whether each span's fields are kept in its state.
    pub keeps_fields: bool,
    export: ExportMode,
    is_export_disabled: AtomicBool,
    subscriber: OnceLock<WeakDispatch>,
}

impl LayerCore {
    pub fn new(shared: Arc<Shared>, export: ExportMode, keeps_fields: bool) -> Arc<Self> {
        let (is_export_disabled, subscriber) = Default::default();
        let (id, keeps_fields) = (UniqueId::next(), keeps_fields || shared.has_details);
        Arc::new(Self { id, shared, keeps_fields, export, is_export_disabled, subscriber })
    }

    pub fn adopted(&self) -> &Adopted {
        self.shared.selection.adopted()
    }

    pub fn export(&self) -> &ExportMode {
        if self.is_export_disabled.load(Ordering::Relaxed) {
            &ExportMode::Off
        } else {
            &self.export
        }
    }

    /// Exports nothing from now on, since our OpenTelemetry layer cannot work in this subscriber.
    #[cfg(feature = "_otlp")]
    pub fn disable_export(&self) {
        self.is_export_disabled.store(true, Ordering::Relaxed);
    }

    pub(super) fn set_subscriber(&self, subscriber: &Dispatch) {
        self.subscriber.get_or_init(|| subscriber.downgrade());
        self.shared.notices().deliver_to(subscriber);
    }

    pub(super) fn subscriber(&self) -> Option<Dispatch> {
        self.subscriber.get()?.upgrade()
    }
}
