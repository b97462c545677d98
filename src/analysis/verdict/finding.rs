//! From the evidence to what limits the steps, or to the reason why that is unclear.
//!
//! Two things can be in doubt: whether some waits are real, and whether the GPU worked while it kept
//! pace with the host. Each way of settling them is a *reading*, and there is a finding only if all
//! the readings agree.

use super::evidence::{Evidence, Sides, Spent};

/// The GPU is the limit when it has this much of the critical path, and the host when the GPU has
/// less than the second. In between, speeding up either would help.
const GPU_BOUND_FROM: f64 = 0.7;
const HOST_BOUND_BELOW: f64 = 0.5;
/// A smaller share of the time is not worth a sentence.
pub const NOTABLE: f64 = 0.1;
/// One span decides, whatever its side has in all, with this share and so many times any other's.
const DOMINANT_SHARE: f64 = 0.2;
const DOMINANT_LEAD: f64 = 1.8;
/// Readings that name different spans still agree if one's span has this much of the other's time.
const AS_GOOD: f64 = 0.7;
/// With this much of the time left out, the rest may not be typical.
const TOO_MUCH_LEFT_OUT: f64 = 1.0 / 3.0;
/// A host that leaves a stream with a backlog for this much of the time is no proven limit.
const SATURATED: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place<'a> {
    Timer(&'a str),
    BetweenSteps,
    OutsideSpans,
}

/// A place, and its fraction of the judged time.
pub type Part<'a> = (Place<'a>, f64);

pub enum Finding<'a> {
    Gpu(Part<'a>),
    Host(Part<'a>),
    /// The rest are the ways of being unclear.
    LeftOut,
    BothMatter {
        gpu: Part<'a>,
        host: Part<'a>,
    },
    KeepsPace(Part<'a>),
    DoubtfulWait {
        without: Part<'a>,
        with: Part<'a>,
    },
    UntimedWork(Part<'a>),
    UnawaitedBacklog(Part<'a>),
}

/// Each place's fractions on the GPU and on the host, with the doubts settled one way.
struct Reading<'a>(Vec<(Place<'a>, [f64; 2])>);

const GPU: usize = 0;
const HOST: usize = 1;

pub fn places(evidence: &Evidence) -> impl Iterator<Item = (Place<'_>, &Spent)> {
    let timers = evidence.timers.iter().map(|(name, spent)| (Place::Timer(name), spent));
    let (between, outside) = (&evidence.between_steps, &evidence.outside_spans);
    timers.chain([(Place::BetweenSteps, between), (Place::OutsideSpans, outside)])
}

/// The place with the most of something, and its fraction.
pub fn most(evidence: &Evidence, of: impl Fn(&Spent) -> f64) -> Part<'_> {
    largest(places(evidence).map(|(place, spent)| (place, of(spent) / evidence.seconds)))
}

fn largest<'a>(parts: impl Iterator<Item = Part<'a>>) -> Part<'a> {
    parts.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((Place::BetweenSteps, 0.0))
}

/// The part of the paced time in which the GPU worked, if NVML's utilisation tells.
pub fn work_while_paced(evidence: &Evidence) -> Option<f64> {
    let (busy, idle) = (evidence.busy / evidence.seconds, evidence.idle / evidence.seconds);
    // It says nothing of paced time during which some stream had a backlog.
    let between = 1.0 - busy - idle;
    let is_visible = between > 0.0 && between >= fraction(evidence, |sides| sides.paced) / 4.0;
    let utilization =
        evidence.utilization.get().filter(|_| is_visible && !has_untimed_work(evidence));
    Some(((utilization? - busy) / between).clamp(0.0, 1.0))
}

/// The least and the most that the part can be.
fn bounds_of_work_while_paced(evidence: &Evidence) -> [f64; 2] {
    let spare = evidence.utilization.get().map(|all| all - fraction(evidence, |sides| sides.gpu));
    let most = spare.map_or(1.0, |spare| spare / fraction(evidence, |sides| sides.paced).max(1e-9));
    work_while_paced(evidence).map_or([0.0, most.clamp(0.0, 1.0)], |known| [known; 2])
}

fn fraction(evidence: &Evidence, of: fn(Sides) -> f64) -> f64 {
    places(evidence).map(|(_, spent)| of(spent.path[0])).sum::<f64>() / evidence.seconds
}

/// Whether work piles up on a stream, so that the steps may only be queueing it.
fn has_growing_backlog(evidence: &Evidence) -> bool {
    let step = evidence.seconds / evidence.steps as f64;
    evidence.busy / evidence.seconds >= SATURATED
        && evidence.queue_delay.get().is_some_and(|delay| delay > step)
}

/// Whether NVML saw more work than our streams can have had.
fn has_untimed_work(evidence: &Evidence) -> bool {
    let most = 1.0 - evidence.idle / evidence.seconds;
    let has_gpu_spans = evidence.queue_delay.get().is_some();
    has_gpu_spans && evidence.utilization.get().is_some_and(|all| all > most + NOTABLE)
}

impl<'a> Reading<'a> {
    fn new(evidence: &'a Evidence, path: usize, work_while_paced: f64) -> Self {
        let fractions = |Sides { gpu, host, paced }| {
            let seconds = [gpu + paced * work_while_paced, host + paced * (1.0 - work_while_paced)];
            seconds.map(|seconds| seconds / evidence.seconds)
        };
        Self(places(evidence).map(|(place, spent)| (place, fractions(spent.path[path]))).collect())
    }

    fn top(&self, side: usize) -> Part<'a> {
        largest(self.0.iter().map(|&(place, fractions)| (place, fractions[side])))
    }

    fn fraction(&self, wanted: Place<'_>, side: usize) -> f64 {
        self.0.iter().find(|(place, _)| *place == wanted).map_or(0.0, |(_, own)| own[side])
    }

    /// The side that limits the steps, if one does.
    fn side(&self, has_steps: bool) -> Option<usize> {
        let on_gpu: f64 = self.0.iter().map(|(_, fractions)| fractions[GPU]).sum();
        let by_sum = match on_gpu {
            GPU_BOUND_FROM.. => Some(GPU),
            ..HOST_BOUND_BELOW => Some(HOST),
            _ => None,
        };
        let mut all =
            Vec::from_iter(self.0.iter().flat_map(|&(_, own)| [(own[0], 0), (own[1], 1)]));
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        let [(first, side), (second, _), ..] = all[..] else { return by_sum };
        let outweighs = |other: f64| first >= DOMINANT_SHARE.max(DOMINANT_LEAD * other);
        match by_sum {
            _ if !has_steps => by_sum,
            None => outweighs(second).then_some(side),
            Some(by_sum) if by_sum != side && outweighs(self.top(by_sum).1) => None,
            Some(by_sum) => Some(by_sum),
        }
    }

    /// Whether `other` would give the same advice as this one.
    fn agrees_with(&self, other: &Self, has_steps: bool) -> bool {
        let side = self.side(has_steps);
        let names_as_well =
            |side| other.fraction(self.top(side).0, side) >= AS_GOOD * other.top(side).1;
        side == other.side(has_steps) && (!has_steps || side.is_none_or(names_as_well))
    }
}

pub fn find(evidence: &Evidence) -> Finding<'_> {
    let has_steps = evidence.has_steps();
    if evidence.seconds <= 0.0
        || has_steps && evidence.steps_lost() >= evidence.steps
        || evidence.seconds_left_out / (evidence.seconds + evidence.seconds_left_out)
            >= TOO_MUCH_LEFT_OUT
    {
        return Finding::LeftOut;
    }
    let [least, most_work] = bounds_of_work_while_paced(evidence);
    let [plain, paced, doubtful, both] = [(0, least), (0, most_work), (1, least), (1, most_work)]
        .map(|(path, work)| Reading::new(evidence, path, work));
    let (gpu, host, side) = (plain.top(GPU), plain.top(HOST), plain.side(has_steps));

    let is_busy_elsewhere = has_untimed_work(evidence)
        && evidence.utilization.get().is_some_and(|all| all >= HOST_BOUND_BELOW);
    if side != Some(GPU) && is_busy_elsewhere {
        return Finding::UntimedWork(host);
    }
    if !plain.agrees_with(&paced, has_steps) {
        return Finding::KeepsPace(most(evidence, |spent| spent.path[0].paced));
    }
    if let Some(other) = [doubtful, both].iter().find(|other| !plain.agrees_with(other, has_steps))
    {
        let change = |from: &Reading<'_>, place, own: [f64; 2]| {
            own[GPU] + own[HOST] - from.fraction(place, GPU) - from.fraction(place, HOST)
        };
        let [without, with] = [(&plain, other), (other, &plain)].map(|(ours, theirs)| {
            largest(ours.0.iter().map(|&(place, own)| (place, change(theirs, place, own))))
        });
        return Finding::DoubtfulWait { without, with };
    }
    match side {
        Some(GPU) => Finding::Gpu(gpu),
        Some(_) if has_growing_backlog(evidence) => Finding::UnawaitedBacklog(host),
        Some(_) => Finding::Host(host),
        None => Finding::BothMatter { gpu, host },
    }
}
