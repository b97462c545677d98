//! Settles one card's doubtful time by its utilisation. `ActiveTime`'s documentation has the method.
//!
//! Nothing here reads a clock. Times are in seconds since telemetry started.

use std::collections::VecDeque;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::analysis::{CardTime, Interval, NameId, Union, Utilization, clip, length};

/// Samples are pooled up to a pause in the work, so that lag loses no burst, or else for this long.
const LONGEST_POOL: f64 = 3.0;
/// We wait this long for a sample, and then settle the time without one.
const PATIENCE: f64 = 6.0;
/// A span with no other inside it is measured only at its end, and then needs the samples of its whole
/// length. This many are an hour's at NVML's shortest period.
const SAMPLES_KEPT: usize = 21_600;
/// A timer's doubtful segments are kept as one if they are this close, which bounds their number.
const JOINED_WITHIN: f64 = 0.02;
/// Events are no finer than this, so segments that are this close are taken to touch.
const TOUCHING: f64 = 0.5e-6;

/// Whose time a segment is.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Timers {
    /// The timer whose own time it is, or `None` if it is `(shared)`.
    pub own: Option<NameId>,
    /// That timer, and those around it on this stream.
    pub within: SmallVec<[NameId; 4]>,
    /// Whether it goes into the summary.
    pub is_counted: bool,
}

/// A segment. It ends with the `backlog`, which may have begun before it.
pub struct HeldTime {
    pub seconds: f64,
    pub queued_seconds: f64,
    pub backlog: Interval,
}

/// Some timers' doubtful seconds, which are taken to be spread evenly over `time`.
#[derive(Clone)]
struct Claim {
    timers: Timers,
    time: Interval,
    seconds: f64,
}

struct Sample {
    reading: Utilization,
    /// The seconds of its work that nobody has been given yet.
    spare: f64,
}

/// A sample's period, in one settlement.
struct Period<'a> {
    sample: &'a mut Sample,
    /// Its seconds in which some stream had a backlog, and those in which the card was held without one.
    queued: f64,
    doubtful: f64,
    /// The part of the latter that was work.
    work: f64,
}

/// The card's segments that are not settled yet.
#[derive(Default)]
pub struct Estimator {
    held: Union,
    counted: Union,
    doubtful: Union,
    queued: Union,
    claims: Vec<Claim>,
    latest_claims: HashMap<Timers, usize>,
    samples: VecDeque<Sample>,
    /// When the first of the held time began.
    since: Option<f64>,
}

/// What has become of some of the time.
#[derive(Default)]
pub struct Settlement {
    /// Each of these holds only doubtful time.
    pub timers: Vec<(Timers, CardTime)>,
    /// The counted time of the card as a whole, with its streams' overlaps once.
    pub card: CardTime,
    /// The fraction of each period for which the card was active, where that is known.
    pub periods: Vec<(Interval, f64)>,
}

fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { (part / whole).clamp(0.0, 1.0) } else { 0.0 }
}

impl Estimator {
    pub fn add(
        &mut self,
        HeldTime { seconds, queued_seconds, backlog }: HeldTime,
        timers: &Timers,
    ) {
        let held = backlog.end - seconds..backlog.end;
        let (time, seconds) = (held.start..held.end - queued_seconds, seconds - queued_seconds);
        if !held.is_empty() || !backlog.is_empty() {
            self.since = Some(self.since.map_or(held.start, |since| since.min(held.start)));
        }
        if timers.is_counted {
            self.counted.add(held.clone(), TOUCHING);
        }
        self.held.add(held, TOUCHING);
        self.queued.add(backlog, TOUCHING);
        if seconds <= 0.0 {
            return;
        }
        self.doubtful.add(time.clone(), TOUCHING);
        match self.latest_claims.get(timers).map(|&at| &mut self.claims[at]) {
            Some(last)
                if last.time.start <= time.start && time.end < last.time.start + JOINED_WITHIN =>
            {
                last.time.end = last.time.end.max(time.end);
                last.seconds += seconds;
            }
            _ => {
                self.latest_claims.insert(timers.clone(), self.claims.len());
                self.claims.push(Claim { timers: timers.clone(), time, seconds });
            }
        }
    }

    pub fn add_sample(&mut self, reading: Utilization) {
        if self.samples.len() == SAMPLES_KEPT {
            self.samples.pop_front();
        }
        self.samples
            .push_back(Sample { spare: reading.fraction * length(&reading.period), reading });
    }

    /// Up to when there are samples, if there has been a useful one lately.
    pub fn sampled_until(&self, now: f64) -> Option<f64> {
        let last = &self.samples.back()?.reading;
        (!last.has_other_process && last.period.end > now - PATIENCE).then_some(last.period.end)
    }

    /// The seconds of the doubtful time after `moment`, and when that ends.
    pub fn doubtful_after(&self, moment: f64) -> (f64, f64) {
        let after = Vec::from_iter(self.doubtful.within(moment..f64::INFINITY));
        (after.iter().map(length).sum(), after.last().map_or(moment, |last| last.end))
    }

    /// The counted time that is not settled, as far as events alone can tell.
    pub fn unsettled(&self) -> CardTime {
        let active = self.queued.seconds_shared_with(&self.counted);
        CardTime { held: self.counted.seconds(), active, idle: 0.0 }
    }

    /// Keeps the time so far out of the summary.
    pub fn uncount(&mut self) {
        self.claims.iter_mut().for_each(|claim| claim.timers.is_counted = false);
        (self.counted, self.latest_claims) = Default::default();
    }

    /// Up to when the time can be settled `now`. The streams have work from `unanswered_since` on that
    /// we have yet to hear of, and whose utilisation must not be given to others.
    pub fn due(&self, now: f64, unanswered_since: Option<f64>) -> Option<f64> {
        let (since, horizon) = (self.since?, unanswered_since.unwrap_or(now));
        let mut ends = self.samples.iter().rev().map(|sample| sample.reading.period.end);
        let sampled = ends.find(|&end| end <= horizon).filter(|&end| end > since);
        let is_quiet = |end: f64| !self.held.overlaps(end - Utilization::LAG..end);
        // Work that is never answered for must not make us keep the rest without bound.
        let given_up = (now - PATIENCE).min(horizon.max(now - 10.0 * PATIENCE));
        let sampled = sampled.filter(|&end| end - since >= LONGEST_POOL || is_quiet(end));
        sampled.or((given_up - since >= Utilization::LAG).then_some(given_up))
    }

    pub fn settle(&mut self, until: f64) -> Settlement {
        let [held, counted, doubtful, queued] =
            [&mut self.held, &mut self.counted, &mut self.doubtful, &mut self.queued]
                .map(|time| time.take_until(until));
        let claims = self.take_claims(until);
        let since = self.since.take().unwrap_or(until);
        let rest = self.held.extent().into_iter().chain(self.queued.extent());
        self.since = rest.map(|time| time.start).reduce(f64::min);

        let open = held.without(&queued);
        let first = self.samples.partition_point(|sample| sample.reading.period.end <= since);
        let is_of_use = |Sample { reading, .. }: &Sample| {
            let Interval { start, end } = reading.period;
            start < until
                && !reading.has_other_process
                && held.overlaps(start - Utilization::LAG..end)
        };
        let period = |sample| Period::of(sample, &queued, &open);
        let samples = self.samples.range_mut(first..).filter(|sample| is_of_use(sample));
        let mut periods = Vec::from_iter(samples.map(period));
        if !find_work(&mut periods) {
            periods.clear();
        }

        let active = queued.seconds_shared_with(&counted);
        let card = CardTime { held: counted.seconds(), active, idle: 0.0 };
        let mut settlement = Settlement { card, ..Settlement::default() };
        let mut claimed = vec![0.0; periods.len()];
        for claim in &claims {
            claim.parts_in(&periods).for_each(|(at, seconds)| claimed[at] += seconds);
        }
        // Of a doubtful second in each period, so much was active and so much idle.
        let mut outcomes = Vec::new();
        for (Period { sample, queued, doubtful: open, work }, claimed) in
            periods.iter().zip(claimed)
        {
            let time = &sample.reading.period;
            let visible = ratio(*open, doubtful.seconds_within(time.clone()));
            let active = ratio(*work, claimed).min(visible);
            outcomes.push(CardTime { held: 0.0, active, idle: visible - active });
            let part =
                ratio(counted.seconds_within(time.clone()), held.seconds_within(time.clone()));
            settlement.card += CardTime { held: 0.0, active: *work, idle: open - work }.times(part);
            settlement.periods.push((time.clone(), ratio(queued + work, length(time))));
        }
        for claim in claims {
            let mut time = CardTime { held: claim.seconds, ..CardTime::default() };
            claim.parts_in(&periods).for_each(|(at, seconds)| time += outcomes[at].times(seconds));
            settlement.timers.push((claim.timers, time));
        }
        take_from_samples(periods);
        settlement
    }

    fn take_claims(&mut self, until: f64) -> Vec<Claim> {
        self.latest_claims.clear();
        let mut due = Vec::from_iter(self.claims.extract_if(.., |claim| claim.time.start < until));
        for claim in due.iter_mut().filter(|claim| claim.time.end > until) {
            let time = until..claim.time.end;
            let seconds = claim.seconds * ratio(length(&time), length(&claim.time));
            self.claims.push(Claim { time, seconds, timers: claim.timers.clone() });
            (claim.time.end, claim.seconds) = (until, claim.seconds - seconds);
        }
        due
    }
}

impl<'a> Period<'a> {
    fn of(sample: &'a mut Sample, queued: &Union, doubtful: &Union) -> Self {
        let [queued, doubtful] =
            [queued, doubtful].map(|times| times.seconds_within(sample.reading.period.clone()));
        Self { work: (sample.spare - queued).clamp(0.0, doubtful), sample, queued, doubtful }
    }
}

/// Corrects each period's work by the sum of them all, which lag and rounding disturb far less. Returns
/// false if the samples have so little work that they cannot be about these streams.
fn find_work(periods: &mut [Period<'_>]) -> bool {
    let sum = |of: fn(&Period<'_>) -> f64| periods.iter().map(of).sum::<f64>();
    let at_most = sum(|own| {
        (own.sample.reading.fraction + Utilization::ROUNDING) * length(&own.sample.reading.period)
    });
    let (queued, doubtful, found) = (sum(|p| p.queued), sum(|p| p.doubtful), sum(|p| p.work));
    let work = (sum(|own| own.sample.spare) - queued).clamp(0.0, doubtful);
    for period in periods {
        period.work += match work > found {
            true => (period.doubtful - period.work) * ratio(work - found, doubtful - found),
            false => -period.work * ratio(found - work, found),
        };
    }
    at_most >= queued / 2.0
}

/// Leaves each sample the work that nobody has been given. Some of it may have gone to other periods, and
/// a span that was still open must not get that a second time.
fn take_from_samples(periods: Vec<Period<'_>>) {
    let left = |own: &Period<'_>| own.sample.spare - own.queued - own.work;
    let kept =
        ratio(periods.iter().map(left).sum(), periods.iter().map(|own| left(own).max(0.0)).sum());
    for period in periods {
        period.sample.spare = left(&period).max(0.0) * kept;
    }
}

impl Claim {
    /// Its seconds in each period that it overlaps, with that one's index.
    fn parts_in(&self, periods: &[Period<'_>]) -> impl Iterator<Item = (usize, f64)> {
        let Interval { start, end } = self.time;
        let first = periods.partition_point(|own| own.sample.reading.period.end <= start);
        let times = periods.iter().map(|own| &own.sample.reading.period).enumerate().skip(first);
        times.take_while(move |(_, time)| time.start < end).map(move |(at, time)| {
            (at, self.seconds * ratio(length(&clip(time, &(start..end))), end - start))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(start: f64, fraction: f64) -> Utilization {
        Utilization { ordinal: 0, period: start..start + 1.0, fraction, has_other_process: false }
    }

    /// Takes timers' segments, each with its queued seconds at the end, and a sample for each second.
    /// Returns the active and unknown seconds of the card, and the doubtful ones that were each timer's work.
    fn settle(segments: &[(usize, Interval, f64)], fractions: &[f64]) -> ([f64; 2], [f64; 2]) {
        let mut estimator = Estimator::default();
        for (timer, held, queued_seconds) in segments.iter().cloned() {
            let own = Some(NameId::new(timer as _));
            let backlog = held.end - queued_seconds..held.end;
            let time = HeldTime { seconds: length(&held), queued_seconds, backlog };
            estimator.add(time, &Timers { own, within: SmallVec::new(), is_counted: true });
        }
        for (second, &fraction) in fractions.iter().enumerate() {
            estimator.add_sample(sample(second as f64, fraction));
        }
        let (Settlement { card, timers, .. }, mut work) =
            (estimator.settle(f64::INFINITY), [0.0; 2]);
        timers.iter().for_each(|(timers, time)| work[timers.own.unwrap().index()] += time.active);
        let rounded = |seconds: f64| (seconds * 1e3).round() / 1e3;
        ([card.active, card.unknown()].map(rounded), work.map(rounded))
    }

    #[test]
    fn utilisation_beyond_the_queued_time_is_divided_by_doubtful_time() {
        let segments = [(0, 0.0..0.8, 0.2), (1, 0.8..1.0, 0.0)];
        assert_eq!(settle(&segments, &[0.6]), ([0.6, 0.0], [0.3, 0.1]));
    }

    #[test]
    fn active_time_lies_between_the_queued_and_the_held_time() {
        assert_eq!(settle(&[(0, 0.0..0.5, 0.2)], &[1.0]).0, [0.5, 0.0]);
        assert_eq!(settle(&[(0, 0.0..0.5, 0.2)], &[0.15]).0, [0.2, 0.0]);
    }

    #[test]
    fn a_burst_that_shows_a_period_late_is_not_lost() {
        assert_eq!(settle(&[(0, 0.7..0.9, 0.0)], &[0.0, 0.05, 0.0]), ([0.05, 0.0], [0.05, 0.0]));
    }

    #[test]
    fn doubtful_time_is_unknown_with_no_sample_or_one_far_below_the_queued_time() {
        assert_eq!(settle(&[(0, 0.0..2.0, 0.0)], &[0.25]).0, [0.25, 1.0]);
        assert_eq!(settle(&[(0, 0.0..1.0, 0.6)], &[0.1]).0, [0.6, 0.4]);
    }

    #[test]
    fn work_is_not_given_again_to_a_span_that_was_open_at_an_earlier_settlement() {
        let mut estimator = Estimator::default();
        estimator.add_sample(sample(0.0, 0.0));
        estimator.add_sample(sample(1.0, 0.5));
        let timers = Timers { own: None, within: SmallVec::new(), is_counted: true };
        let active = [1.0, 2.0].map(|end| {
            estimator
                .add(HeldTime { seconds: 1.0, queued_seconds: 0.0, backlog: end..end }, &timers);
            estimator.settle(2.0).card.active
        });
        assert_eq!(active.iter().sum::<f64>(), 0.5, "{active:?}");
    }

    #[test]
    fn two_streams_that_are_held_at_once_divide_the_cards_work() {
        let segments = [(0, 0.0..1.0, 0.0), (1, 0.0..1.0, 0.0)];
        assert_eq!(settle(&segments, &[0.4]), ([0.4, 0.0], [0.2, 0.2]));
    }
}
