//! The thread that asks the device what has finished.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::books::Books;
use super::ledger::{EndedEntry, LaneKey, Ledger, Round};
use super::slices::Slice;
use crate::base::{Alarm, Untimed};
use crate::sys::{EventPair, Fault, Measurement, Releaser, with_live_streams};

/// Results carry the device's own times, so polling slowly costs no accuracy.
const POLL: Duration = Duration::from_millis(5);
const POLL_WHEN_AWAITED: Duration = Duration::from_millis(1);
/// Short enough to keep the clock anchored under a span that stays open.
const IDLE_SLEEP: Duration = Duration::from_millis(500);
/// With no span open or waiting. One that opens meanwhile is still within reach of the next anchor.
const EMPTY_SLEEP: Duration = Duration::from_secs(2);
const IDLE_AFTER: Duration = Duration::from_millis(100);
/// For a provider whose views drop the gauge that reports host times at each collection.
const REPORT_EVERY: Duration = Duration::from_secs(1);
/// Keeps one busy stream from starving the others, and the clock.
const PER_LANE_AND_ROUND: usize = 256;
/// How long a known duration waits for the anchor that would place it.
const ANCHOR_PATIENCE: Duration = Duration::from_millis(500);
const ANCHOR_PATIENCE_WHEN_AWAITED: Duration = Duration::from_millis(100);
/// So that going through the requests behind a stalled stream takes little of our time.
const PAUSE_PER_WAITING_REQUEST: Duration = Duration::from_micros(1);

/// Only the front is polled, since nothing behind it can have finished first.
#[derive(Default)]
struct Lane {
    entries: VecDeque<EndedEntry>,
    unplaced_since: Option<Instant>,
}

impl Lane {
    /// The outcomes of the first entries, up to one that has to wait.
    fn read_front(&mut self, round: &Round) -> Vec<Result<Measurement, Fault>> {
        let pairs = self.entries.iter().take(PER_LANE_AND_ROUND).map(|entry| &entry.pair);
        let patience =
            if round.is_awaited { ANCHOR_PATIENCE_WHEN_AWAITED } else { ANCHOR_PATIENCE };
        EventPair::read_in_order(pairs, |measurement| {
            if measurement.ran.is_some() {
                self.unplaced_since = None;
                return true;
            }
            self.unplaced_since.get_or_insert_with(Instant::now).elapsed() >= patience
        })
    }
}

pub struct Resolver {
    ledger: Arc<Ledger>,
    books: Arc<Books>,
    alarm: Arc<Alarm>,
    releaser: Releaser,
    timeout: Duration,
    next_release: Cell<Instant>,
}

impl Resolver {
    pub fn new(ledger: Arc<Ledger>, books: Arc<Books>, timeout: Duration) -> Self {
        let alarm = ledger.resolver.clone();
        let (releaser, next_release) = (Releaser::new(alarm.clone()), Instant::now().into());
        Self { ledger, books, releaser, alarm, timeout, next_release }
    }

    pub fn run(self) {
        let mut lanes: HashMap<LaneKey, Lane> = HashMap::new();
        let (mut last_busy, mut last_report) = (Instant::now(), Instant::now());
        while !self.ledger.is_closed() {
            let mut round = self.ledger.begin_round();
            for entry in round.arrivals.drain(..) {
                lanes.entry(entry.lane).or_default().entries.push_back(entry);
            }
            if !lanes.is_empty() || round.is_awaited {
                last_busy = Instant::now();
            }
            let recorder = &self.books.recorder;
            if recorder.take_report_due()
                || round.is_awaited
                || last_report.elapsed() > REPORT_EVERY
            {
                recorder.report_host_times();
                last_report = Instant::now();
            }
            if self.resolve(&mut lanes, &round) {
                continue;
            }
            let was_woken = self.alarm.sleep(if round.is_awaited {
                POLL_WHEN_AWAITED
            } else if last_busy.elapsed() > IDLE_AFTER && self.ledger.try_idle() {
                let is_empty = self.ledger.pending() == 0 && self.ledger.requests.count() == 0;
                if is_empty { EMPTY_SLEEP } else { IDLE_SLEEP }
            } else {
                POLL
            });
            if was_woken {
                last_busy = Instant::now();
            }
        }
        drop((lanes, self.ledger.begin_round()));
        with_live_streams(|streams| streams.iter().for_each(|stream| stream.release_context()));
    }

    /// One round. Returns whether more results may be ready already.
    fn resolve(&self, lanes: &mut HashMap<LaneKey, Lane>, round: &Round) -> bool {
        with_live_streams(|streams| streams.iter().for_each(|stream| stream.maintain_context()));
        let mut has_more = false;
        lanes.retain(|_, lane| {
            while lane.entries.pop_front_if(|e| e.number < round.given_up_before).is_some() {}
            let outcomes = lane.read_front(round);
            has_more |=
                outcomes.len() == PER_LANE_AND_ROUND || outcomes.last().is_some_and(Result::is_err);
            let _settling = self.ledger.settling();
            lane.entries
                .drain(..outcomes.len())
                .zip(outcomes)
                .for_each(|(entry, outcome)| self.settle(entry, outcome));
            !lane.entries.is_empty()
        });
        let recorder = &self.books.recorder;
        let timed_out = !has_more && self.ledger.give_up(self.timeout);
        if timed_out {
            let timeout = self.timeout;
            recorder.explain(
                Untimed::Timeout,
                format_args!(
                    "a stream had not finished their work after {timeout:?}; if that is normal, \
                     raise Builder::pending_timeout"
                ),
            );
        }
        self.release_requests(round);
        recorder.notices.deliver();
        // A flush promises that we are done with dropped streams; given-up entries still hold some.
        if self.releaser.release_retired() && !timed_out {
            self.ledger.end_round(round);
        }
        has_more
    }

    fn release_requests(&self, round: &Round) {
        let (requests, now) = (&self.ledger.requests, Instant::now());
        if round.is_awaited || now >= self.next_release.get() {
            requests.release(self.timeout);
            self.next_release.set(now + PAUSE_PER_WAITING_REQUEST * requests.count() as u32);
        }
    }

    fn settle(&self, entry: EndedEntry, outcome: Result<Measurement, Fault>) {
        let (EndedEntry { number, pair, thread, .. }, recorder) = (entry, &self.books.recorder);
        if outcome.is_ok_and(|measurement| measurement.ran.is_none()) {
            recorder.notices.once(
                "timers",
                "anchor",
                "some spans have a GPU duration but no queue delay or [gpu] child: the device \
                 did not answer quickly enough to match its clock to the host's",
            );
        }
        let Some(timer) = self.ledger.take_timer(number) else { return };
        if let (Some(slices), Some(thread), Ok(measurement)) = (&recorder.slices, thread, outcome) {
            let slice = Slice::on_device(&timer, thread, pair.stream(), measurement);
            slice.into_iter().for_each(|slice| slices.add(slice));
        }
        // Before the span goes on, which may block.
        drop(pair);
        timer.settle_entry(outcome.map_err(|fault| recorder.explain_fault(fault)));
    }
}
