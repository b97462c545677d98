//! Held time that is heard of only after its card's utilisation has been settled.
//!
//! That is the early part of a span that is open for over a minute, beside another stream's spans. Whether
//! it was active is unknown, and the card may already have been counted as held for some of it.

use std::collections::VecDeque;

use super::HeldTime;
use crate::analysis::{Interval, clip, length};

/// This is several hours of a busy card's settlements. The oldest two are then joined.
const SETTLEMENTS_KEPT: usize = 4096;

/// The time that each settlement covered, with the seconds of it for which the card is counted as held.
#[derive(Default)]
pub struct SettledTime(VecDeque<(Interval, f64)>);

impl SettledTime {
    fn until(&self) -> f64 {
        self.0.back().map_or(0.0, |(time, _)| time.end)
    }

    pub fn add(&mut self, until: f64, held: f64) {
        self.0.push_back((self.until()..until.max(self.until()), held));
        if self.0.len() > SETTLEMENTS_KEPT
            && let Some((first, held)) = self.0.pop_front()
        {
            self.0[0] = (first.start..self.0[0].0.end, held + self.0[0].1);
        }
    }

    /// Cuts the settled part off a segment. Returns that part's doubtful seconds, and the seconds that it
    /// adds to the card's held time.
    pub fn cut_off(&mut self, segment: &mut HeldTime) -> (f64, f64) {
        let (HeldTime { seconds, queued_seconds, backlog }, until) = (segment, self.until());
        let (late, doubtful) =
            (backlog.end - *seconds..backlog.end.min(until), *seconds - *queued_seconds);
        *seconds = seconds.min((backlog.end - until).max(0.0));
        *queued_seconds = queued_seconds.min(*seconds);
        backlog.start = backlog.start.max(until).min(backlog.end);

        let mut added = 0.0;
        for (time, held) in self.0.iter_mut().rev().take_while(|(time, _)| time.end > late.start) {
            let overlap = length(&clip(time, &late));
            if overlap > 0.0 {
                let new = overlap * (1.0 - *held / length(time)).max(0.0);
                (*held, added) = (*held + new, added + new);
            }
        }
        ((doubtful - (*seconds - *queued_seconds)).max(0.0), added)
    }
}

#[test]
fn a_late_segment_adds_only_the_time_for_which_the_card_was_free() {
    let mut settled = SettledTime::default();
    settled.add(4.0, 4.0);
    settled.add(8.0, 2.0);
    let mut segment = HeldTime { seconds: 8.0, queued_seconds: 1.0, backlog: 9.0..10.0 };
    assert_eq!(settled.cut_off(&mut segment), (6.0, 2.0));
    assert_eq!((segment.seconds, segment.queued_seconds), (2.0, 1.0));
    assert_eq!(settled.cut_off(&mut segment), (0.0, 0.0));
}
