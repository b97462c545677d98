//! From the evidence to what limits the steps, or to the reason why that is unclear.
//!
//! Three things can be in doubt: whether some waits are real, how much the GPU worked in each span
//! that it kept pace with, and where the steps waited for work outside all GPU spans. Each way of
//! settling them is a *reading*, and there is a finding only if all the readings agree.

use serde::{Deserialize, Serialize};

use super::bounds::{Bounds, Spread};
use super::evidence::{Bound, Evidence, Sides, Spent};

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
/// A reason must hold for this much of the named span's time.
const MOSTLY: f64 = 2.0 / 3.0;
/// So many of the spans with the most paced time each get a reading in which the work is theirs.
const SPANS_FAVOURED: usize = 4;

/// What the evidence shows of the time that a [`Verdict`](crate::Verdict) names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// The steps are host-bound, and the GPU is idle for most of the named span's time.
    IdleGpu,
    /// The steps are host-bound, although the GPU has work for most of the named span's time.
    HiddenGpuWork,
    /// The steps are host-bound, and no span is on a GPU stream.
    NoGpuSpans,
    /// The GPU runs this process's work outside all GPU spans, as when `gpu.stream` is forgotten.
    UntimedWork,
}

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
    UnusedStream(Part<'a>),
    UnawaitedBacklog(Part<'a>),
}

impl Place<'_> {
    pub fn timer(self) -> Option<String> {
        if let Self::Timer(name) = self { Some(name.into()) } else { None }
    }
}

impl<'a> Finding<'a> {
    pub fn bound(&self) -> Bound {
        match self {
            Self::Gpu(_) => Bound::Gpu,
            Self::Host(_) => Bound::Host,
            _ => Bound::Unclear,
        }
    }

    /// What limits the steps or, if that is unclear, the host's likeliest.
    pub fn place(&self) -> Option<Place<'a>> {
        match *self {
            Self::LeftOut => None,
            Self::Gpu(part)
            | Self::Host(part)
            | Self::BothMatter { host: part, .. }
            | Self::KeepsPace(part)
            | Self::DoubtfulWait { without: part, .. }
            | Self::UntimedWork(part)
            | Self::UnusedStream(part)
            | Self::UnawaitedBacklog(part) => Some(part.0),
        }
    }

    pub fn reason(&self, bounds: &Bounds<'_>) -> Option<Reason> {
        let evidence = bounds.evidence;
        let is_alone = bounds.cards.iter().all(|card| !card.has_other_process);
        match *self {
            Self::UntimedWork(_) => {
                bounds.cards.iter().any(|card| card.proves_untimed).then_some(Reason::UntimedWork)
            }
            Self::Gpu((Place::OutsideSpans, _)) => is_alone.then_some(Reason::UntimedWork),
            Self::Host(_) if !evidence.has_steps() => None,
            Self::Host(_) if !evidence.has_gpu_spans() => Some(Reason::NoGpuSpans),
            Self::Host((place, _)) => match spent_in(evidence, place)? {
                spent if spent.path[0].part_hidden() >= MOSTLY => Some(Reason::HiddenGpuWork),
                spent => (is_alone && bounds.part_idle(spent) >= MOSTLY).then_some(Reason::IdleGpu),
            },
            _ => None,
        }
    }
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

pub fn spent_in<'a>(evidence: &'a Evidence, wanted: Place<'_>) -> Option<&'a Spent> {
    places(evidence).find(|(place, _)| *place == wanted).map(|(_, spent)| spent)
}

/// The place with the most of something, and its fraction.
pub fn most(evidence: &Evidence, of: impl Fn(&Spent) -> f64) -> Part<'_> {
    largest(places(evidence).map(|(place, spent)| (place, of(spent) / evidence.seconds)))
}

fn largest<'a>(parts: impl Iterator<Item = Part<'a>>) -> Part<'a> {
    parts.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((Place::BetweenSteps, 0.0))
}

/// Whether work piles up on a stream, so that the steps may only be queueing it.
fn has_growing_backlog(evidence: &Evidence) -> bool {
    let step = evidence.seconds / evidence.steps as f64;
    evidence.busy / evidence.seconds >= SATURATED
        && evidence.queue_delay.get().is_some_and(|delay| delay > step)
}

impl<'a> Reading<'a> {
    fn new(bounds: &Bounds<'a>, path: usize, spread: impl Fn(Place<'_>) -> Spread) -> Self {
        let fractions = |(place, spent): (Place<'a>, &Spent)| {
            let Sides { gpu, host, paced, .. } = spent.path[path];
            let work = paced * bounds.work_while_paced(spent, path, spread(place));
            (place, [gpu + work, host + paced - work].map(|own| own / bounds.evidence.seconds))
        };
        Self(places(bounds.evidence).map(fractions).collect())
    }

    /// With the most work in the paced time: spread evenly, or all in one span as far as it fits.
    fn with_most_work(bounds: &Bounds<'a>, path: usize) -> Vec<Self> {
        let mut paced = Vec::from_iter(places(bounds.evidence));
        paced.sort_by(|a, b| b.1.path[path].paced.total_cmp(&a.1.path[path].paced));
        let favouring = |&(favoured, _): &(Place<'_>, _)| {
            let spread =
                |own: Place<'_>| if own == favoured { Spread::Most } else { Spread::Awaited };
            Self::new(bounds, path, spread)
        };
        let of_each = paced.iter().take(SPANS_FAVOURED).map(favouring);
        of_each.chain([Self::new(bounds, path, |_| Spread::Even)]).collect()
    }

    /// As if the host's largest place had been waiting for this much work outside the spans.
    fn with_untimed_work(&self, most: f64) -> Self {
        let (mut parts, (top, fraction)) = (self.0.clone(), self.top(HOST));
        for (place, own) in &mut parts {
            own[HOST] -= if *place == top { most.min(fraction) } else { 0.0 };
            own[GPU] += if *place == Place::OutsideSpans { most.min(fraction) } else { 0.0 };
        }
        Self(parts)
    }

    fn top(&self, side: usize) -> Part<'a> {
        largest(self.0.iter().map(|&(place, fractions)| (place, fractions[side])))
    }

    fn fraction(&self, wanted: Place<'_>, side: usize) -> f64 {
        self.0.iter().find(|(place, _)| *place == wanted).map_or(0.0, |(_, own)| own[side])
    }

    /// The side that limits the steps, if one does.
    fn side(&self) -> Option<usize> {
        let by_sum = side_with(self.0.iter().map(|(_, fractions)| fractions[GPU]).sum());
        let mut all =
            Vec::from_iter(self.0.iter().flat_map(|&(_, own)| [(own[0], 0), (own[1], 1)]));
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        let [(first, side), (second, _), ..] = all[..] else { return by_sum };
        let outweighs = |other: f64| first >= DOMINANT_SHARE.max(DOMINANT_LEAD * other);
        match by_sum {
            None => outweighs(second).then_some(side),
            Some(by_sum) if by_sum != side && outweighs(self.top(by_sum).1) => None,
            Some(by_sum) => Some(by_sum),
        }
    }

    /// Whether `other` would give the same advice as this one.
    fn agrees_with(&self, other: &Self) -> bool {
        let names_as_well =
            |side| other.fraction(self.top(side).0, side) >= AS_GOOD * other.top(side).1;
        self.side() == other.side() && self.side().is_none_or(names_as_well)
    }
}

fn side_with(on_gpu: f64) -> Option<usize> {
    match on_gpu {
        GPU_BOUND_FROM.. => Some(GPU),
        ..HOST_BOUND_BELOW => Some(HOST),
        _ => None,
    }
}

pub fn find<'a>(bounds: &Bounds<'a>) -> Finding<'a> {
    let evidence = bounds.evidence;
    if evidence.seconds <= 0.0
        || evidence.has_steps() && evidence.steps_lost() >= evidence.steps
        || evidence.seconds_left_out / (evidence.seconds + evidence.seconds_left_out)
            >= TOO_MUCH_LEFT_OUT
    {
        Finding::LeftOut
    } else if evidence.has_steps() {
        about_steps(bounds)
    } else {
        about_service(bounds)
    }
}

/// Whatever the finding is, it names the place with the most work, as far as that can be told.
fn about_service<'a>(bounds: &Bounds<'a>) -> Finding<'a> {
    let work = |spent: &Spent| {
        let part = bounds.work_while_paced(spent, 0, Spread::Even).max(f64::EPSILON);
        spent.path[0].gpu + spent.path[0].paced * part
    };
    let top = most(bounds.evidence, work);
    let [least, most_work] = bounds.busiest().map_or([0.0; 2], |card| card.work).map(side_with);
    let has_backlog = bounds.evidence.busy / bounds.evidence.seconds >= GPU_BOUND_FROM;
    match (least, most_work) {
        _ if bounds.untimed().is_some() && most_work != Some(HOST) && !has_backlog => {
            Finding::UntimedWork(top)
        }
        (Some(GPU), _) => Finding::Gpu(top),
        (_, Some(HOST)) => Finding::Host(top),
        (None, None) => Finding::BothMatter { gpu: top, host: top },
        _ => Finding::KeepsPace(top),
    }
}

fn about_steps<'a>(bounds: &Bounds<'a>) -> Finding<'a> {
    let evidence = bounds.evidence;
    let plain = Reading::new(bounds, 0, |_| Spread::Awaited);
    let (gpu, host, side) = (plain.top(GPU), plain.top(HOST), plain.side());

    let with_most_work = Reading::with_most_work(bounds, 0);
    if let Some(untimed) = bounds.untimed() {
        let differs = |other: &Reading<'_>| !plain.agrees_with(&other.with_untimed_work(untimed));
        if !evidence.has_gpu_spans() || differs(&plain) || with_most_work.iter().any(differs) {
            return Finding::UntimedWork(host);
        }
    }
    let is_watched = bounds.cards.iter().any(|card| card.utilization.is_some());
    if evidence.has_stream && !evidence.has_gpu_spans() && !is_watched {
        return Finding::UnusedStream(host);
    }
    if with_most_work.iter().any(|other| !plain.agrees_with(other)) {
        return Finding::KeepsPace(most(evidence, |spent| spent.path[0].paced));
    }
    let mut doubtful = vec![Reading::new(bounds, 1, |_| Spread::Awaited)];
    doubtful.extend(Reading::with_most_work(bounds, 1));
    if let Some(other) = doubtful.iter().find(|other| !plain.agrees_with(other)) {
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
