//! Counts of what was never exported, by reason.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use super::names::ERROR_TYPE;

#[derive(Clone, Copy)]
pub enum Loss {
    QueueFull,
    Rejected,
    Unreachable,
    Shutdown,
}

impl Loss {
    const ALL: [Self; 4] = [Self::QueueFull, Self::Rejected, Self::Unreachable, Self::Shutdown];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::QueueFull => "queue_full",
            Self::Rejected => "rejected",
            Self::Unreachable => "unreachable",
            Self::Shutdown => "shutdown",
        }
    }
}

#[derive(Default)]
pub struct Losses([AtomicU64; Loss::ALL.len()]);

impl Losses {
    pub fn add(&self, loss: Loss, count: u64) {
        self.0[loss as usize].fetch_add(count, Ordering::Relaxed);
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|count| count.load(Ordering::Relaxed)).sum()
    }

    pub fn register_as_spans_lost(self: &Arc<Self>, meter: &Meter) {
        let own = self.clone();
        meter
            .u64_observable_counter("tracing_gpu.spans_lost")
            .with_unit("{span}")
            .with_description("Sampled spans that the receiver did not acknowledge")
            .with_callback(move |counter| {
                for loss in Loss::ALL {
                    let count = own.0[loss as usize].load(Ordering::Relaxed);
                    counter.observe(count, &[KeyValue::new(ERROR_TYPE, loss.as_str())]);
                }
            })
            .build();
    }
}
