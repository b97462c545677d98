//! The thread that asks the device what has finished.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ledger::{EndedEntry, LaneKey, Ledger, Round};
use super::slices::Slice;
use super::timer::Books;
use crate::base::{Alarm, Untimed};
use crate::sys::{Releaser, with_live_streams};

/// Results carry the device's own times, so polling slowly costs no accuracy.
const POLL: Duration = Duration::from_millis(5);
const POLL_WHEN_AWAITED: Duration = Duration::from_millis(1);
/// Short enough to keep the clock anchored under a span that stays open.
const IDLE_SLEEP: Duration = Duration::from_millis(500);
const IDLE_AFTER: Duration = Duration::from_millis(100);
/// Keeps one busy stream from starving the others, and the clock.
const PER_LANE_AND_ROUND: usize = 256;
/// How long a known duration waits for the anchor that would place it.
const ANCHOR_PATIENCE: Duration = Duration::from_millis(500);
const ANCHOR_PATIENCE_WHEN_AWAITED: Duration = Duration::from_millis(100);

/// Only the front is polled, since nothing behind it can have finished first.
#[derive(Default)]
struct Lane {
    entries: VecDeque<EndedEntry>,
    unplaced_since: Option<Instant>,
}

pub struct Resolver {
    ledger: Arc<Ledger>,
    books: Arc<Books>,
    alarm: Arc<Alarm>,
    releaser: Releaser,
    timeout: Duration,
}

impl Resolver {
    pub fn new(
        ledger: Arc<Ledger>,
        books: Arc<Books>,
        alarm: Arc<Alarm>,
        timeout: Duration,
    ) -> Self {
        Self { ledger, books, releaser: Releaser::new(alarm.clone()), alarm, timeout }
    }

    pub fn run(self) {
        let mut lanes: HashMap<LaneKey, Lane> = HashMap::new();
        let mut last_busy = Instant::now();
        while !self.ledger.is_closed() {
            let mut round = self.ledger.begin_round();
            for entry in round.arrivals.drain(..) {
                lanes.entry(entry.lane).or_default().entries.push_back(entry);
            }
            if !lanes.is_empty() || round.is_awaited {
                last_busy = Instant::now();
            }
            if self.resolve(&mut lanes, &round) {
                continue;
            }
            self.alarm.sleep(if round.is_awaited {
                POLL_WHEN_AWAITED
            } else if last_busy.elapsed() > IDLE_AFTER && self.ledger.try_idle() {
                IDLE_SLEEP
            } else {
                POLL
            });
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
            has_more |= (0..PER_LANE_AND_ROUND).all(|_| self.resolve_front(lane, round).is_some());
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
        recorder.notices.deliver();
        // A flush promises that we are done with dropped streams; given-up entries still hold some.
        if self.releaser.release_retired() && !timed_out {
            self.ledger.end_round(round);
        }
        has_more
    }

    /// `None` if the front entry has to wait, or there is none.
    fn resolve_front(&self, lane: &mut Lane, round: &Round) -> Option<()> {
        let recorder = &self.books.recorder;
        let outcome = lane.entries.front()?.pair.read().transpose()?;
        if outcome.is_ok_and(|measurement| measurement.ran.is_none()) {
            let patience =
                if round.is_awaited { ANCHOR_PATIENCE_WHEN_AWAITED } else { ANCHOR_PATIENCE };
            if lane.unplaced_since.get_or_insert_with(Instant::now).elapsed() < patience {
                return None;
            }
            recorder.notices.once(
                "timers",
                "anchor",
                "some spans have a GPU duration but no queue delay or [gpu] child: the device \
                 did not answer quickly enough to match its clock to the host's",
            );
        } else {
            lane.unplaced_since = None;
        }
        let EndedEntry { number, pair, thread, .. } = lane.entries.pop_front()?;
        let Some(timer) = self.ledger.take_timer(number) else { return Some(()) };
        if let (Some(slices), Some(thread), Ok(measurement)) = (&recorder.slices, thread, outcome) {
            let slice = Slice::on_device(&timer, thread, pair.stream(), measurement);
            slice.into_iter().for_each(|slice| slices.add(slice));
        }
        // Before the span goes on, which may block.
        drop(pair);
        timer.settle_entry(outcome.map_err(|fault| recorder.explain_fault(fault)));
        Some(())
    }
}
