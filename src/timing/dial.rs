//! Which steps and requests are timed on the GPU, when not all of them are to be.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use siphasher::sip::SipHasher13;

use crate::base::{Notices, Setting};

/// A span around a whole program must not decide for all that ever happens inside it.
const LONGEST_TURN_MS: u64 = 10_000;

pub struct Dial {
    /// 0 times nothing.
    one_in: AtomicU64,
    is_set: AtomicBool,
    turns: AtomicU64,
    made: Instant,
}

/// What the spans of one request share, so that they are timed together or not at all.
#[derive(Clone, Copy)]
pub struct Turn {
    number: NonZero<u64>,
    /// In milliseconds from the making of the dial. With an `Instant`, it would be slow to copy.
    ends: u64,
}

impl Dial {
    /// It times everything.
    pub fn new() -> Self {
        Self { one_in: 1.into(), is_set: false.into(), turns: 0.into(), made: Instant::now() }
    }

    pub fn set(&self, one_in: u64) {
        self.one_in.store(one_in, Ordering::Relaxed);
        self.is_set.store(true, Ordering::Relaxed);
    }

    /// Call this at the first timed entry, by when the program has set what CUDA reads at its start.
    pub fn warn_of_one_queue(&self, notices: &Notices) {
        let connections = Setting::value_of("CUDA_DEVICE_MAX_CONNECTIONS");
        if connections.is_some_and(|own| own == "1") && !self.is_set.load(Ordering::Relaxed) {
            let message = "with CUDA_DEVICE_MAX_CONNECTIONS=1, the events of a timed span can keep \
                           two streams from overlapping, as of communication and compute. To time \
                           one step in N, set TRACING_GPU_TIME_ONE_IN or Builder::time_one_in to N; \
                           0 times none, and 1 all";
            notices.once("timers", "connections", message);
        }
    }

    #[inline]
    pub fn one_in(&self) -> u64 {
        self.one_in.load(Ordering::Relaxed)
    }

    /// The turn of a span that opens `now`. There is none while all or nothing is timed.
    #[inline]
    pub fn turn(&self, inherited: Option<Turn>, now: Instant) -> Option<Turn> {
        (self.one_in() > 1).then(|| {
            let now = (now - self.made).as_millis() as u64;
            inherited.filter(|turn| now < turn.ends).unwrap_or_else(|| Turn {
                number: NonZero::<u64>::MIN
                    .saturating_add(self.turns.fetch_add(1, Ordering::Relaxed)),
                ends: now + LONGEST_TURN_MS,
            })
        })
    }

    /// Whether to time an entry. A step goes by its number, so that all ranks time the same ones.
    #[inline]
    pub fn times(&self, step: Option<i64>, turn: Option<Turn>) -> bool {
        match self.one_in() {
            0 => false,
            1 => true,
            one_in => {
                let number = step.map(i64::unsigned_abs).or(turn.map(|turn| turn.number.get() - 1));
                number.is_some_and(|number| is_chosen(number, one_in))
            }
        }
    }
}

/// One number of each run of `one_in` is chosen, at a place that changes from run to run. Every
/// tenth step might be just the one that logs, or that steps the optimiser.
fn is_chosen(number: u64, one_in: u64) -> bool {
    number % one_in == SipHasher13::new().hash(&(number / one_in).to_le_bytes()) % one_in
}

#[test]
fn one_of_each_run_is_chosen_and_no_rhythm_of_the_program_is_favoured() {
    for one_in in [2, 4, 10, 150] {
        let chosen = Vec::from_iter((0..one_in * 1000).filter(|&n| is_chosen(n, one_in)));
        assert!(chosen.iter().map(|n| n / one_in).eq(0..1000));
        let even = chosen.iter().filter(|&n| n % 2 == 0).count();
        assert!((430..570).contains(&even), "{even} for one in {one_in}");
    }
}

#[test]
fn a_turn_is_inherited_for_ten_seconds() {
    let dial = Dial::new();
    dial.set(2);
    let at = |ms| dial.made + std::time::Duration::from_millis(ms);
    let first = dial.turn(None, at(5_000));
    let number_at = |ms| dial.turn(first, at(ms)).map(|turn| turn.number.get());
    assert_eq!([number_at(14_999), number_at(15_000)], [Some(1), Some(2)]);
}
