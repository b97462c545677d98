//! What the layer and its filter have seen, from which `setup/set_up_check.rs` tells a set-up that
//! cannot work.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use tracing::Metadata;

use crate::base::lock;

#[derive(Debug, Default)]
pub struct SetUpEvidence {
    pub subscriber: Flag,
    /// The layer was called without having been added to a subscriber, as after a `reload`.
    pub swapped_in: Flag,
    pub first_gpu_span: OnceLock<&'static Metadata<'static>>,
    /// A filter may have changed since that span was made.
    pub filters_changed: Flag,
    /// An OpenTelemetry layer of our release has had a span, or has lacked a GPU span.
    pub exported_span: Flag,
    pub unexported_span: Flag,
    pub gpu_callsites: Mutex<Vec<&'static Metadata<'static>>>,
}

impl SetUpEvidence {
    pub(super) fn note_gpu_span(&self, span: &'static Metadata<'static>) {
        self.first_gpu_span.get_or_init(|| {
            self.filters_changed.take();
            span
        });
    }

    pub(super) fn note_gpu_callsite(&self, callsite: &'static Metadata<'static>) {
        const CALLSITES_KEPT: usize = 64;
        // A callsite is registered again only when a filter has changed.
        if self.first_gpu_span.get().is_some_and(|&first| std::ptr::eq(first, callsite)) {
            self.filters_changed.set();
        }
        let mut all = lock(&self.gpu_callsites);
        if all.len() < CALLSITES_KEPT {
            all.push(callsite);
        }
    }
}

#[derive(Debug, Default)]
pub struct Flag(AtomicBool);

impl Flag {
    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}
