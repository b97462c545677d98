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

/// What a count of losses is of.
#[cfg_attr(not(feature = "_otlp"), expect(dead_code))]
pub enum LostMetric {
    Spans,
    Logs,
    DataPoints,
}

#[derive(Default)]
pub struct Losses([AtomicU64; Loss::ALL.len()]);

impl Losses {
    pub fn add(&self, loss: Loss, count: u64) {
        self.0[loss as usize].fetch_add(count, Ordering::Relaxed);
    }

    pub fn of(&self, loss: Loss) -> u64 {
        self.0[loss as usize].load(Ordering::Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|count| count.load(Ordering::Relaxed)).sum()
    }

    pub fn register(self: &Arc<Self>, meter: &Meter, metric: LostMetric) {
        let (name, unit, what) = match metric {
            LostMetric::Spans => ("tracing_gpu.spans_lost", "{span}", "Sampled spans"),
            LostMetric::Logs => ("tracing_gpu.logs_lost", "{log_record}", "Log records"),
            LostMetric::DataPoints => ("tracing_gpu.metrics_lost", "{data_point}", "Data points"),
        };
        let own = self.clone();
        meter
            .u64_observable_counter(name)
            .with_unit(unit)
            .with_description(format!("{what} that the receiver did not acknowledge"))
            .with_callback(move |counter| {
                for loss in Loss::ALL {
                    let count = own.of(loss);
                    counter.observe(count, &[KeyValue::new(ERROR_TYPE, loss.as_str())]);
                }
            })
            .build();
    }
}
