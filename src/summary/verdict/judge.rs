//! Lays complete steps end to end, and adds up the evidence.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::decide::{Verdict, decide};
use super::evidence::Evidence;
use super::intervals::{Interval, Union, clip, innermost, seconds};
use super::timeline::{OnDevice, Span, Timeline};

/// The error of a device time on the host's clock: half the widest bracket of an anchor.
const PLACEMENT_ERROR: Duration = Duration::from_micros(100);
/// How many complete steps wait for an earlier one, which a leaked span may hold open for ever.
const MAX_WAITING: usize = 64;
/// A shorter wait for the device cannot be told from chance.
const SHORTEST_WAIT: f64 = 500e-6;
/// NVML's utilisation is over a period of up to a second, which may have ended a second ago.
const UTILIZATION_LAG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Judge {
    next_turn: u64,
    waiting: BTreeMap<u64, Timeline>,
    /// The steps up to the last, for as long as they and their gaps have all been counted.
    counted: Option<Interval>,
    last_end: Option<Instant>,
    /// These three hold what earlier steps left unfinished.
    busy: Union,
    not_idle: Union,
    late_spans: Vec<Span>,
    utilization: VecDeque<(Instant, f64)>,
    evidence: Evidence,
}

impl Judge {
    pub fn new(first_turn: u64) -> Self {
        Self { next_turn: first_turn, ..Self::default() }
    }

    pub fn hear(&mut self, turn: u64, timeline: Timeline) {
        if turn < self.next_turn {
            return;
        }
        self.waiting.insert(turn, timeline);
        loop {
            let is_full = self.waiting.len() > MAX_WAITING;
            let next = self.waiting.first_entry().filter(|e| is_full || *e.key() == self.next_turn);
            let Some((turn, timeline)) = next.map(|entry| entry.remove_entry()) else { return };
            if turn != std::mem::replace(&mut self.next_turn, turn + 1) {
                self.counted = None;
            }
            self.weigh(timeline);
        }
    }

    #[cfg(feature = "nvml")]
    pub fn add_utilization(&mut self, fraction: f64) {
        const READINGS_KEPT: usize = 1024;
        if self.utilization.len() == READINGS_KEPT {
            self.utilization.pop_front();
        }
        self.utilization.push_back((Instant::now(), fraction));
    }

    pub fn verdict(&self) -> Option<Verdict> {
        let mut evidence = self.evidence.clone();
        // A host that has run ahead has left part of its steps' time to the device.
        if let (Some(counted), Some(end)) = (&self.counted, self.busy.end()) {
            let backlog = self.busy.seconds_within(&(counted.end..end));
            evidence.seconds += backlog;
            evidence.busy += backlog;
        }
        decide(&evidence)
    }

    fn weigh(&mut self, timeline: Timeline) {
        let Timeline { mut spans, step, counts_gap, is_spoilt, throttle } = timeline;
        let overlaps = step.as_ref().is_some_and(|step| self.last_end > Some(step.start));
        self.last_end = self.last_end.max(step.as_ref().map(|step| step.end));
        let Some(step) = step.filter(|_| !is_spoilt && !overlaps) else {
            self.evidence.steps_left_out += 1;
            self.counted = None;
            return;
        };
        let before = self.counted.take().filter(|_| counts_gap).unwrap_or(step.start..step.start);
        let window = before.end..step.end;
        self.counted = Some(before.start..step.end);

        self.weigh_device(&mut spans);
        spans.append(&mut self.late_spans);
        self.weigh_host(&mut spans, &window);
        while let Some((at, fraction)) = self.utilization.pop_front_if(|(at, _)| *at <= step.end) {
            if at >= before.start + UTILIZATION_LAG {
                self.evidence.utilization.add(fraction);
            }
        }
        let (evidence, length) = (&mut self.evidence, seconds(&window));
        evidence.steps += 1;
        evidence.seconds += length;
        evidence.busy += self.busy.seconds_within(&window);
        evidence.idle += length - self.not_idle.seconds_within(&window);
        if let Some(throttle) = throttle {
            evidence.watched += length;
            evidence.throttled += if throttle.is_empty() { 0.0 } else { length };
            evidence.throttle = evidence.throttle | throttle;
        }

        self.busy.forget_before(step.end);
        self.not_idle.forget_before(step.end);
        self.late_spans = spans.extract_if(.., |span| span.host.end > step.end).collect();
    }

    fn weigh_device(&mut self, spans: &mut [Span]) {
        spans.sort_unstable_by_key(|span| span.device.map(|device| (device.stream, device.queued)));
        let timed: Vec<(&Span, OnDevice)> =
            spans.iter().filter_map(|span| Some((span, span.device?))).collect();
        let surely = |reached: Instant| reached.checked_sub(PLACEMENT_ERROR).unwrap_or(reached);
        self.busy.extend(timed.iter().flat_map(|(span, device)| {
            [device.queued..surely(device.start), span.host.end..surely(device.end)]
        }));
        self.not_idle.extend(timed.iter().map(|(_, d)| d.queued..d.end + PLACEMENT_ERROR));

        for stream in timed.chunk_by(|a, b| a.1.stream == b.1.stream) {
            let mut whole = stream[0].1.start..stream[0].1.end;
            for (_, device) in stream {
                whole.end = whole.end.max(device.end);
                self.evidence.queue_delay.add(seconds(&(device.queued..device.start)));
            }
            let runs = stream.iter().map(|(span, device)| (device.start..device.end, &span.name));
            innermost(&whole, runs, |piece, name| {
                name.inspect(|_| self.evidence.shares(name).on_device += seconds(&piece));
            });
        }
    }

    fn weigh_host(&mut self, spans: &mut [Span], window: &Interval) {
        spans.sort_unstable_by_key(|span| span.host.start);
        let entries = spans.iter().map(|span| (span.host.clone(), &span.name));
        innermost(window, entries, |piece, name| {
            let shares = self.evidence.shares(name);
            shares.without_backlog += seconds(&piece) - self.busy.seconds_within(&piece);
            if let Some(backlog) = self.busy.touching(&piece).last().filter(|b| b.end <= piece.end)
            {
                let (waited, after) =
                    (seconds(&clip(backlog, &piece)), seconds(&(backlog.end..piece.end)));
                if waited >= SHORTEST_WAIT && after <= SHORTEST_WAIT.max(waited / 10.0) {
                    shares.waiting += waited;
                }
            }
        });
    }
}
