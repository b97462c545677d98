//! Which steps and requests are timed on the GPU, when not all of them are to be.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use opentelemetry::metrics::Meter;
use siphasher::sip::SipHasher13;

use crate::base::{Notices, Setting};

/// A span around a whole program must not decide for all that ever happens inside it.
const LONGEST_GROUP: Duration = Duration::from_secs(10);

pub struct TimingSampler {
    /// 0 times nothing.
    one_in: Arc<AtomicU64>,
    /// Someone has chosen `one_in`, or has been told when to.
    needs_no_advice: AtomicBool,
    groups: AtomicU64,
}

/// What the spans of one request share, so that they are timed together or not at all.
#[derive(Clone, Copy)]
pub struct SampleGroup {
    number: u64,
    ends: Instant,
}

impl TimingSampler {
    /// It times everything.
    pub fn new() -> Self {
        Self { one_in: Arc::new(1.into()), needs_no_advice: false.into(), groups: 0.into() }
    }

    pub fn set(&self, one_in: u64) {
        self.one_in.store(one_in, Ordering::Relaxed);
        self.needs_no_advice.store(true, Ordering::Relaxed);
    }

    /// This looks at the first timed entry, by when the program has set what CUDA reads at its start.
    pub fn warn_of_one_queue(&self, notices: &Notices) {
        if !self.needs_no_advice.swap(true, Ordering::Relaxed)
            && Setting::value_of("CUDA_DEVICE_MAX_CONNECTIONS").is_some_and(|own| own == "1")
        {
            let message = "with CUDA_DEVICE_MAX_CONNECTIONS=1, the events of a timed span can keep \
                           two streams from overlapping, as of communication and compute. To time \
                           one step in N, set TRACING_GPU_TIME_ONE_IN or Builder::time_one_in to N; \
                           0 times none, and 1 all";
            notices.once("timers", "connections", message);
        }
    }

    pub fn register_gauge(&self, meter: &Meter) {
        let one_in = Arc::downgrade(&self.one_in);
        meter
            .f64_observable_gauge("tracing_gpu.timed")
            .with_unit("1")
            .with_description("Fraction of the steps and requests that GPU times cover")
            .with_callback(move |gauge| {
                match one_in.upgrade().map(|own| own.load(Ordering::Relaxed)) {
                    Some(0) => gauge.observe(0.0, &[]),
                    Some(one_in) => gauge.observe(1.0 / one_in as f64, &[]),
                    None => {}
                }
            })
            .build();
    }

    fn one_in(&self) -> u64 {
        self.one_in.load(Ordering::Relaxed)
    }

    /// The group of a span that opens `now`. There is none while all or nothing is timed.
    pub fn group(&self, inherited: Option<SampleGroup>, now: Instant) -> Option<SampleGroup> {
        (self.one_in() > 1).then(|| {
            inherited.filter(|group| now < group.ends).unwrap_or_else(|| SampleGroup {
                number: self.groups.fetch_add(1, Ordering::Relaxed),
                ends: now + LONGEST_GROUP,
            })
        })
    }

    /// Whether to time an entry. A step goes by its number, so that all ranks time the same ones.
    pub fn times(&self, step: Option<i64>, group: Option<SampleGroup>) -> bool {
        match self.one_in() {
            0 => false,
            1 => true,
            one_in => {
                let number = step.map(i64::unsigned_abs).or(group.map(|group| group.number));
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
fn a_group_is_inherited_for_ten_seconds() {
    let sampler = TimingSampler::new();
    sampler.set(2);
    let zero = Instant::now();
    let at = |ms| zero + Duration::from_millis(ms);
    let first = sampler.group(None, at(5_000));
    let number_at = |ms| sampler.group(first, at(ms)).map(|group| group.number);
    assert_eq!([number_at(14_999), number_at(15_000)], [Some(0), Some(1)]);
}
