//! One span's part in the statistics: it runs, closes with its host time, and is finished once its
//! GPU time is known.

use std::sync::{Arc, Weak};
use std::time::Instant;

use super::fields::Fields;
use super::frames::InStep;
use super::recorder::Recorder;
use super::tally::Tally;
use crate::summary::{Finished, Generation, Row, StepRecord};

pub struct Account {
    row: Arc<Row>,
    /// From `Row::open`. A span that began during a pause has none, which keeps it out of the
    /// summary but not the metrics.
    counted: Option<i128>,
    created: Instant,
    was_entered: bool,
    /// Only in a step, whose verdict needs it.
    first_entry: Option<Instant>,
    last_exit: Option<Instant>,
    bytes_sent: u64,
    bytes_received: u64,
    /// Keeps the step incomplete: a step's own span from its start, any other from its close.
    step: Option<Arc<StepRecord>>,
    is_the_step: bool,
    /// Its host time, from its close until it is finished.
    closed: Option<(f64, Generation)>,
}

impl Account {
    pub fn open(recorder: &Recorder, name: &str) -> Self {
        let (row, created) = (recorder.row(name), Instant::now());
        let counted = (!recorder.statistics.clock.is_paused()).then(|| row.open(created));
        Self {
            row,
            counted,
            created,
            was_entered: false,
            first_entry: None,
            last_exit: None,
            bytes_sent: 0,
            bytes_received: 0,
            step: None,
            is_the_step: false,
            closed: None,
        }
    }

    pub fn begin_step(&mut self, recorder: &Recorder, number: i64) -> Weak<StepRecord> {
        self.is_the_step = true;
        self.step =
            self.counted.is_some().then(|| recorder.statistics.steps.begin(number.unsigned_abs()));
        self.step.as_ref().map_or_else(Weak::new, Arc::downgrade)
    }

    pub fn name(&self) -> &Arc<str> {
        &self.row.name
    }

    pub fn mark_as_sample(&self, one_in: u64) {
        if self.counted.is_some() {
            self.row.mark_as_sample(one_in);
        }
    }

    pub fn update(&mut self, recorder: &Recorder, fields: &Fields) {
        self.bytes_sent = fields.bytes_sent.unwrap_or(self.bytes_sent);
        self.bytes_received = fields.bytes_received.unwrap_or(self.bytes_received);
        if let Some(name) = &fields.name {
            let former = std::mem::replace(&mut self.row, recorder.row(name));
            if let Some(start) = self.counted {
                former.forget(start);
                self.counted = Some(self.row.open(self.created));
            }
        }
    }

    /// Returns whether this is the first time.
    pub fn enter(&mut self, is_in_step: bool) -> bool {
        if is_in_step {
            self.first_entry.get_or_insert_with(Instant::now);
        }
        !std::mem::replace(&mut self.was_entered, true)
    }

    pub fn exit(&mut self) {
        self.last_exit = Some(Instant::now());
    }

    pub fn has_exited(&self) -> bool {
        self.last_exit.is_some()
    }

    pub fn close(&mut self, recorder: &Recorder, expects_gpu: bool, step: Option<&InStep>) {
        // The exported span also ends at its last exit, however long a handle outlives that.
        let seconds = (self.last_exit.unwrap_or_else(Instant::now) - self.created).as_secs_f64();
        recorder.record_host(&self.row, seconds);
        recorder.record_bytes(
            &self.row,
            self.bytes_sent,
            self.bytes_received,
            self.counted.is_some(),
        );
        let counted = self.counted.map(|start| self.row.close(start, seconds, expects_gpu));
        self.closed = Some((seconds, counted.unwrap_or_default()));
        self.step = self.step.take().or_else(|| step?.record.upgrade());
    }

    /// Does nothing, and returns false, before the close or a second time.
    pub fn finish(&mut self, recorder: &Recorder, gpu: Option<&Tally>) -> bool {
        let Some((host_seconds, generation)) = self.closed.take() else { return false };
        let gpu_seconds = gpu.and_then(|tally| tally.seconds().ok());
        if let Some(tally) = gpu {
            recorder.record_gpu(&self.row, tally);
            if self.counted.is_some() {
                self.row.add_gpu(generation, gpu_seconds);
            }
        }
        let Some(step) = self.step.take() else { return true };
        step.add(Finished {
            name: self.row.name.clone(),
            is_the_step: self.is_the_step,
            host_seconds,
            on_host: self.first_entry.zip(self.last_exit),
            expects_gpu: gpu.is_some(),
            gpu_seconds,
            on_device: gpu.and_then(Tally::on_device),
            throttle: gpu.and_then(|tally| tally.throttle),
        });
        true
    }
}
