//! A finding in one sentence, and the thing to try in the next.

use std::fmt;

use super::bounds::{Bounds, CardBounds, Range, Spread};
use super::evidence::{Bound, Shift, Spent};
use super::finding::{self, Finding, Part, Place, Reason};
use crate::analysis::text::{duration, percent};
use crate::base::printable;
use crate::device::Device;

const NAME_THE_STREAM: &str = "Give a `gpu.stream` to each span that launches work";

pub struct Wording<'a> {
    pub bounds: &'a Bounds<'a>,
    pub reason: Option<Reason>,
    /// The fraction of the time that was not judged.
    pub left_out: f64,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timer(name) => write!(f, "in `{}`", printable(name)),
            Self::BetweenSteps => f.write_str("between steps"),
            Self::OutsideSpans => f.write_str("outside any span"),
        }
    }
}

impl Wording<'_> {
    pub fn finding_and_advice(&self, finding: &Finding<'_>) -> (String, Option<String>) {
        let (opening, sentence) = match (finding.bound(), self.bounds.evidence.has_steps()) {
            (Bound::Unclear, true) => ("The cause is unclear: ", self.about_steps(finding)),
            (Bound::Unclear, false) => {
                ("Whether the GPU is the limit is unclear: ", self.about_service(finding))
            }
            (_, true) => ("", self.about_steps(finding)),
            (_, false) => ("", self.about_service(finding)),
        };
        (format!("{opening}{sentence}."), self.advice(finding).map(|advice| format!("{advice}.")))
    }

    pub fn at(&self, (place, of_judged): Part<'_>) -> String {
        format!("{place} ({} of the time)", percent(of_judged * (1.0 - self.left_out)))
    }

    fn about_steps(&self, finding: &Finding<'_>) -> String {
        let evidence = self.bounds.evidence;
        match *finding {
            Finding::Gpu(part) => format!("Steps are GPU-bound, {}", self.at(part)),
            Finding::Host(part) => {
                let why = match self.reason {
                    Some(Reason::NoGpuSpans) => ": no span is on a GPU stream",
                    Some(Reason::HiddenGpuWork) => ", which hides the GPU's work",
                    Some(Reason::IdleGpu) => ", where the GPU sits idle",
                    _ => "",
                };
                format!("Steps are host-bound, {}{why}", self.at(part))
            }
            Finding::LeftOut if evidence.is_partial => self.partly_timed(),
            Finding::LeftOut => format!(
                "{} of {} steps overlap another, or have a span that could not be placed on the \
                 GPU's timeline, or too many spans ({} of the time)",
                evidence.steps_lost(),
                evidence.steps_lost().saturating_add(evidence.steps),
                percent(self.left_out)
            ),
            Finding::BothMatter { gpu, host } => {
                format!("both matter, the GPU {} and the host {}", self.at(gpu), self.at(host))
            }
            Finding::KeepsPace(part) => format!(
                "the GPU keeps pace with the host {}, and either may be waiting for the other",
                self.at(part)
            ),
            Finding::DoubtfulWait { without, with } => format!(
                "the time {} is either its own or a wait for the work {}, and the steps vary too \
                 little to tell",
                self.at(without),
                with.0
            ),
            Finding::UntimedWork(part) => {
                format!("the steps are held up {}, but the GPU {}", self.at(part), self.untimed())
            }
            Finding::UnusedStream(part) => format!(
                "the steps are held up {}, but no span is on the program's GPU stream, and there \
                 is no utilisation to say whether it is idle",
                self.at(part)
            ),
            Finding::UnawaitedBacklog(part) => format!(
                "the steps are held up {}, but a stream that they are not seen to wait for always \
                 has a backlog",
                self.at(part)
            ),
        }
    }

    fn about_service(&self, finding: &Finding<'_>) -> String {
        let work = self.bounds.busiest().map_or([0.0; 2], |card| card.work);
        let top = finding.place().filter(|&place| self.has_most_work(place));
        let mostly = top.map(|place| format!(", most of all {place}")).unwrap_or_default();
        let of_time = if self.left_out > 0.0 { "of the judged time" } else { "of the time" };
        let has_work = format!("it has work for {} {of_time}{mostly}", range(work));
        match *finding {
            Finding::Gpu(_) => format!("The GPU is saturated: {has_work}"),
            Finding::Host(_) => format!("The GPU is mostly idle: {has_work}"),
            Finding::LeftOut if self.bounds.evidence.is_partial => self.partly_timed(),
            Finding::LeftOut => format!(
                "for {} of the time it had spans that could not be placed on its timeline",
                percent(self.left_out)
            ),
            Finding::UntimedWork(_) => format!("it {}", self.untimed()),
            _ => has_work,
        }
    }

    /// Whether this place has more work than any other, however the work in doubt is spread.
    fn has_most_work(&self, wanted: Place<'_>) -> bool {
        let work = |spent: &Spent, spread| {
            spent.path[0].gpu + spent.path[0].paced * self.bounds.work_while_paced(spent, 0, spread)
        };
        let own = finding::spent_in(self.bounds.evidence, wanted);
        let least = own.map_or(0.0, |spent| work(spent, Spread::Least));
        let mut others = finding::places(self.bounds.evidence).filter(|own| own.0 != wanted);
        least > 0.0 && others.all(|(_, spent)| work(spent, Spread::Most) <= least)
    }

    fn partly_timed(&self) -> String {
        let share = percent(self.left_out);
        format!("{share} of the time is not judged, since time_one_in left spans untimed")
    }

    fn untimed(&self) -> &'static str {
        match (self.reason, self.bounds.cards.iter().any(|card| card.has_other_process)) {
            (Some(_), _) => "is busy with work that is in no GPU span",
            (None, true) => "is busy with work that is in no GPU span, or is another process's",
            (None, false) => "seems busy with work that is in no GPU span",
        }
    }

    fn advice(&self, finding: &Finding<'_>) -> Option<&'static str> {
        let Bounds { evidence, cards, .. } = self.bounds;
        Some(match *finding {
            Finding::LeftOut if evidence.is_partial => {
                "For a verdict, call set_time_one_in(1) and then reset()"
            }
            Finding::LeftOut => return None,
            Finding::UntimedWork(_)
            | Finding::UnusedStream(_)
            | Finding::Gpu((Place::OutsideSpans, _)) => NAME_THE_STREAM,
            Finding::KeepsPace(_) if cards.iter().all(|card| card.utilization.is_none()) => {
                "Give any wait or loading there a span of its own, or run for 5 s with NVML"
            }
            Finding::KeepsPace(_) => "Give any wait or loading there a span of its own",
            Finding::Gpu(_) if !evidence.has_steps() => "Try larger batches, or add a GPU",
            _ if !evidence.has_steps() => return None,
            Finding::Gpu(_) => "Shorten the GPU's work there",
            Finding::Host((place, _)) => self.advice_for_host(place),
            Finding::BothMatter { .. } => "Shorten either, or let them overlap",
            Finding::DoubtfulWait { .. } => "A span around the wait alone would decide",
            Finding::UnawaitedBacklog(_) => {
                "If that is their work, make the step its spans' parent"
            }
        })
    }

    fn advice_for_host(&self, place: Place<'_>) -> &'static str {
        let spent = finding::spent_in(self.bounds.evidence, place);
        match place {
            _ if self.reason == Some(Reason::NoGpuSpans) => {
                "Shorten that work or, if it uses a GPU, give its span a `gpu.stream`"
            }
            // Events cannot tell many launches from other work between a few.
            _ if spent.is_some_and(|spent| self.bounds.has_most_launches(spent)) => {
                "If its work runs faster than it is launched, try larger batches or a CUDA graph, \
                 and otherwise give the host's work there a span of its own"
            }
            Place::Timer(_) => "Shorten the host's work there, or spread it over more threads",
            _ => "Put spans around that time, to see what takes it",
        }
    }
}

pub fn shift(shift: &Shift) -> String {
    let state = |bound, span: &Option<String>, step_time| {
        let place = span.as_deref().map_or(Place::OutsideSpans, Place::Timer);
        let each = duration(step_time);
        match bound {
            Bound::Gpu => format!("GPU-bound {place} ({each} a step)"),
            Bound::Host => format!("host-bound {place} ({each} a step)"),
            Bound::Unclear => format!("no clear cause ({each} a step)"),
        }
    };
    format!(
        "The bottleneck changed after {}{}, from {} to {}.",
        duration(shift.seconds),
        shift.step.map(|step| format!(", at about step {step}")).unwrap_or_default(),
        state(shift.bound_before, &shift.span_before, shift.step_time_before),
        state(shift.bound, &shift.span, shift.step_time)
    )
}

/// The idle share and the utilisation of each card.
pub fn cards(bounds: &Bounds<'_>) -> Vec<String> {
    let figures = |card: &CardBounds| {
        let name = match card.number {
            _ if bounds.cards.len() == 1 => String::new(),
            number @ ..Device::FIRST_OF_OTHER_CLOCKS => format!("card {number} "),
            number => format!("device {} ", Device::number_on_other_clock(number)),
        };
        let idle = range([1.0 - card.work[1], 1.0 - card.work[0]]);
        let whose = if card.has_other_process { " with other processes" } else { "" };
        let idle = bounds.evidence.has_gpu_spans().then(|| format!("{name}idle {idle}"));
        let utilization = |all| format!("{name}utilisation {}{whose}", percent(all));
        idle.into_iter().chain(card.utilization.map(utilization))
    };
    bounds.cards.iter().flat_map(figures).collect()
}

fn range([least, most]: Range) -> String {
    if most - least < 0.02 {
        return percent((least + most) / 2.0);
    }
    format!("{:.0}–{}", least * 100.0, percent(most))
}
