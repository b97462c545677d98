//! Adds up what the spans with `gpu.memory.track` left allocated, for the summary and as
//! `timer.memory.change`.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

use crate::base::lock;
use crate::base::names::{HW_ID, TIMER_NAME};
use crate::records::{Consumer, FinishedSpan};

/// A timer's name, and its device. A span on no stream has the change of all devices together.
type Series = (Arc<str>, Option<Arc<str>>);

#[derive(Default)]
pub struct MemoryConsumer(Mutex<HashMap<Series, i64>>);

impl Consumer for MemoryConsumer {
    fn take_closed_span(&self, span: &FinishedSpan) {
        let Some(memory) = &span.memory else { return };
        let Some((change, after)) = memory.change().zip(memory.after) else { return };
        if span.generation.is_some() {
            span.row.add_memory(memory.device.as_ref(), change, after);
        }
        let mut all = lock(&self.0);
        let sum = all.entry((span.row.name.clone(), memory.device.clone())).or_default();
        *sum = sum.saturating_add(change);
    }

    fn register_metrics(self: Arc<Self>, meter: &Meter) {
        meter
            .i64_observable_up_down_counter("timer.memory.change")
            .with_unit("By")
            .with_description("Device memory that spans left allocated, less what they freed")
            .with_callback(move |counter| {
                let all = lock(&self.0).clone();
                for ((name, device), bytes) in all {
                    let mut attributes = vec![KeyValue::new(TIMER_NAME, name)];
                    attributes.extend(device.map(|device| KeyValue::new(HW_ID, device)));
                    counter.observe(bytes, &attributes);
                }
            })
            .build();
    }
}
