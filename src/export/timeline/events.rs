//! Slices and gauges in Chrome's trace event format.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::ops::Range;
use std::thread::ThreadId;
use std::time::Instant;

use serde_json::{Value, json};

use super::nesting::Nesting;
use super::slice::Slice;
use crate::base::names::{
    GPU_DURATION, GPU_PLACEMENT_ERROR, GPU_QUEUE_DELAY, GPU_QUEUED, GPU_SHARED, STEP_NUMBER,
};
use crate::device::{Device, stream_number};

// The format groups tracks by process, so each group is a made-up one.
const HOST: usize = 1;
const GAUGES: usize = 2;
const FIRST_DEVICE: usize = 3;
/// Perfetto takes a thread that has a process's number for its main thread.
const FIRST_TRACK: usize = 1000;

pub struct Events {
    origin: Instant,
    /// A stream has one for each thread that uses it, since their entries need not nest.
    tracks: HashMap<(ThreadId, Option<i64>), (usize, Nesting)>,
    /// The cards of other clocks' devices, in the order in which they first had a slice.
    other_cards: Vec<usize>,
    gauges: BTreeMap<String, f64>,
}

fn push(text: &mut String, event: Value) {
    _ = write!(text, ",\n{event}");
}

fn push_group(text: &mut String, group: usize, name: &str) {
    push(text, json!({"ph": "M", "name": "process_name", "pid": group, "args": {"name": name}}));
}

fn push_counter(text: &mut String, group: usize, name: &str, at: u64, value: f64) {
    let (at, args) = (microseconds(at), json!({"value": value}));
    push(text, json!({"ph": "C", "name": name, "pid": group, "ts": at, "args": args}));
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl Events {
    pub fn new(origin: Instant) -> Self {
        let (tracks, other_cards, gauges) = Default::default();
        Self { origin, tracks, other_cards, gauges }
    }

    /// The groups of other clocks' devices follow the CPU's, since their cards' numbers are too large.
    fn group_of(&mut self, card: usize) -> usize {
        if card < Device::FIRST_OF_OTHER_CLOCKS {
            return FIRST_DEVICE + card;
        }
        if !self.other_cards.contains(&card) {
            self.other_cards.push(card);
        }
        let earlier = self.other_cards.iter().take_while(|&&known| known != card).count();
        FIRST_DEVICE + Device::CPU + 1 + earlier
    }

    fn nanoseconds(&self, moment: Instant) -> u64 {
        moment.saturating_duration_since(self.origin).as_nanos() as u64
    }

    pub fn of_slice(&mut self, slice: &Slice) -> String {
        let mut text = String::new();
        let [entered, start, end] =
            [slice.entered, slice.start, slice.end].map(|moment| self.nanoseconds(moment));
        let stream = slice.on_stream.as_ref();
        let group = stream.map_or(HOST, |stream| self.group_of(stream.device.card()));
        let next = FIRST_TRACK + self.tracks.len();
        let key = (slice.details.thread.id(), stream.map(|stream| stream.id));
        let (track, nesting) = self.tracks.entry(key).or_insert_with(|| {
            name_track(&mut text, slice, group, next);
            (next, Nesting::default())
        });
        let fitted = nesting.fit(entered, start..end);
        let mut event = json!({
            "ph": "X", "name": &*slice.details.name, "pid": group, "tid": track,
            "ts": microseconds(fitted.start), "dur": microseconds(fitted.end - fitted.start),
        });
        if !slice.details.fields.is_empty() {
            event["args"] = slice.details.fields.json();
        }
        if let Some(step) = slice.details.step {
            event["args"][STEP_NUMBER] = step.into();
        }
        if let Some(stream) = stream {
            event["args"][GPU_DURATION] = stream.seconds.into();
            event["args"][GPU_QUEUED] = stream.parts.queued.into();
            if stream.parts.shared > 0.0 {
                event["args"][GPU_SHARED] = stream.parts.shared.min(stream.seconds).into();
            }
            event["args"][GPU_QUEUE_DELAY] = (start.saturating_sub(entered) as f64 / 1e9).into();
            if let Some(error) = stream.placement_error {
                event["args"][GPU_PLACEMENT_ERROR] = error.into();
            }
        }
        push(&mut text, event);
        text
    }

    /// A card's active fraction in one of NVML's periods. The counter falls to 0 afterwards, unless the
    /// next period follows at once.
    pub fn of_active_period(&self, card: usize, period: Range<Instant>, fraction: f64) -> String {
        let mut text = String::new();
        let (start, end) = (self.nanoseconds(period.start), self.nanoseconds(period.end));
        for (at, value) in [(start, fraction), (end.saturating_sub(1000).max(start), 0.0)] {
            push_counter(&mut text, FIRST_DEVICE + card, "active", at, value);
        }
        text
    }

    /// Gives `add` those that have changed, one by one, so that the file fills up to its limit.
    pub fn of_gauges(&mut self, gauges: BTreeMap<String, f64>, mut add: impl FnMut(&str)) {
        let (mut text, now) = (String::new(), self.nanoseconds(Instant::now()));
        if self.gauges.is_empty() && !gauges.is_empty() {
            push_group(&mut text, GAUGES, "Gauges");
        }
        for (name, &value) in &gauges {
            if self.gauges.get(name) != Some(&value) {
                push_counter(&mut text, GAUGES, name, now, value);
                add(&std::mem::take(&mut text));
            }
        }
        self.gauges = gauges;
    }
}

fn name_track(text: &mut String, slice: &Slice, group: usize, track: usize) {
    let mut name = slice.details.thread.name().unwrap_or("thread").to_owned();
    if let Some(stream) = &slice.on_stream {
        let device = &stream.device;
        let of_gpu = format!("GPU {}: {}", device.number(), device.name);
        push_group(text, group, if device.is_cpu() { &device.name } else { &of_gpu });
        let own = stream
            .name
            .as_deref()
            .map_or_else(|| format!("stream {}", stream_number(stream.id)), Into::into);
        name = format!("{own}, from {name}");
    }
    let args = json!({"name": name});
    push(text, json!({"ph": "M", "name": "thread_name", "pid": group, "tid": track, "args": args}));
}
