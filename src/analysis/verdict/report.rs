//! The verdict as users get it: as data, and in plain words.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::evidence::{Evidence, Sides};
use super::finding::{self, Finding, NOTABLE, Part, Place};
use crate::analysis::text::{duration, percent};
use crate::base::printable;

/// How many shares the text lists, and the smallest that it does.
const SHARES_LISTED: usize = 4;
const SMALLEST_LISTED: f64 = 0.02;

/// What limits the steps, or a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bound {
    /// Steps wait for the GPU for at least 70% of the time, or mostly for one span on it. A
    /// service's GPU is saturated: it has work for at least 70% of the time.
    Gpu,
    /// Steps wait for the GPU for less than half of the time, or do not use it. A service's GPU is
    /// idle for more than half of the time.
    Host,
    /// The figures lie in between, can be read in more than one way, or are missing.
    Unclear,
}

/// Why the steps take as long as they do or, if there are none, how busy the busiest GPU is.
/// `Display` says it in plain words, with the figures.
///
/// It covers the time from the end of the [warm-up](crate::Builder::warm_up) to the completion of
/// the last step, on all threads and streams. With no steps, it covers the time since the first GPU
/// span. Pauses are not part of it.
///
/// A step is *complete* when it has ended and the GPU has finished its spans.
/// [Rates](crate::Throughput) count the same time, so the two agree.
///
/// | Verdict | When | The span that it names |
/// |---|---|---|
/// | GPU-bound | Steps wait for the GPU for 70% of the time or more | The one that they wait for most |
/// | Host-bound | They wait for it for less than 50% | The host's that holds them up most, on any thread |
/// | Either of those | In between, one span has a fifth of the time and 1.8 times any other's | That one |
/// | Unclear | Anything else, or such a span is on the other side. It says why | The host's likeliest |
///
/// `shares` has each timer's part of the time, and `left_out` the part that could not be judged;
/// they add up to 1. Time in a nested timer counts for that one only, and hidden work has no share.
///
/// # A service
///
/// With no steps, the verdict reads the busiest GPU, from its first span until now. It is
/// *saturated* (`Bound::Gpu`) with work for 70% of the time, and *mostly idle* (`Bound::Host`) with
/// less than 50%. Spans that run together share the time equally, and a stream that only waits has
/// none. Call `reset()` after each reading to get the latest period and not the whole run.
///
/// # Method
///
/// Each thread and stream is a lane of span edges. From a step's completion we walk back in time,
/// always to what the current edge had to wait for. That is the *critical path*.
///
/// | An edge on | Was held up by |
/// |---|---|
/// | A stream, which reached it late | The stream's work before it. Late is more than the clock's error of 100 µs after it was recorded |
/// | A stream, which reached it at once | The thread that recorded it |
/// | A thread | That thread's span |
/// | Either | Another lane, if the time before it was a wait |
///
/// We see no synchronise, stream wait or channel, so waits are inferred. A wait ends a steady time
/// after the edge that releases it, whereas work has a steady length of its own, and like spans are
/// compared across steps. A span that ends straight after another lane's edge, more often than
/// chance allows, also waited. A *hidden synchronise* is reported when the steps' thread waits for
/// a stream in one span for a tenth of the time.
///
/// Two things can stay in doubt. We then work out the verdict both ways, and say "unclear" if they
/// differ.
///
/// | Doubt | What settles it |
/// |---|---|
/// | A span may have waited and then worked, or only worked | A span around the wait alone |
/// | A GPU span's stream keeps pace with the host: tiny launches, or a kernel and a synchronise | NVML's utilisation, which needs 3 s of steps and counts other processes too |
///
/// Spans are weighed a few thousand at a time, on a thread of ours. `summary()` weighs the latest
/// on its caller's thread, which takes longer the more spans a step has. So do not call it in every
/// step.
///
/// # Blind spots
///
/// - A span that is named may gain less than its share, if other work is hidden only just behind
///   it.
/// - A span that ends within a tenth of its length after another, in most steps, is taken to wait
///   for it, unless their scatter says otherwise.
/// - GPU work outside any GPU span looks like idle time if the host then waits for it, unless
///   NVML's utilisation contradicts that.
/// - A step does not wait for GPU spans of other threads unless it is their parent, or is seen to.
/// - Steps that overlap, or in or after whose time a span was untimed, are left out. So is whatever
///   cannot be weighed within 131,072 spans. With half of the steps or a third of the time left
///   out, the verdict is unclear.
/// - No time is judged in which only some steps are timed.
/// - If the GPU's clock cannot be matched to the host's, a backlog of work in no span may be missed
///   as well.
/// - A span that is still open is not seen. In a service, one that outlasts thousands of spans on
///   other streams can lose up to two seconds.
/// - Between its polls, a future has time only in an async step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// What limits the steps.
    pub bound: Bound,
    /// The timer whose speeding up would shorten the steps most, or `None` if that time is in no
    /// span. For [`Bound::Unclear`] it is only the host's likeliest. With no steps, it is the timer
    /// with the most GPU time. Time in a nested timer counts for that one only.
    pub span: Option<String>,
    /// How many steps were judged.
    pub steps: u64,
    /// The time that it covers, with what was left out.
    #[serde(default)]
    pub seconds: f64,
    /// Where that time went, the largest first. With `left_out`, they add up to 1.
    #[serde(default)]
    pub shares: Vec<Share>,
    /// The fraction that could not be judged: steps overlapped, or GPU work could not be placed.
    #[serde(default)]
    pub left_out: f64,
    /// The fraction of the judged time for which a stream certainly had a backlog.
    pub gpu_busy: Option<f64>,
    /// The fraction for which no GPU span was open or unfinished.
    pub gpu_idle: Option<f64>,
    /// The mean of NVML's utilisation, which counts other processes too. It needs 3 s of steps.
    pub gpu_utilization: Option<f64>,
    /// The mean `gpu.queue_delay`, in seconds.
    pub queue_delay: Option<f64>,
    /// The timer in which the host seems to synchronise with the GPU.
    pub waits_in: Option<String>,
    /// The fraction for which the GPU was throttled, if NVML says.
    pub throttled: Option<f64>,
    /// Why it was, in the words of `gpu.throttle.reasons`.
    pub throttle_reasons: Vec<String>,
    text: String,
}

/// The part of a [`Verdict`]'s time for which the steps were held up by one timer. Work that was
/// hidden behind other work has none. With no steps, it is the timer's part of the GPU's time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Share {
    /// The timer, or `None` for the time in no span. An idle GPU's time is that one's `host`.
    pub span: Option<String>,
    /// The fraction that was its work on the GPU.
    pub gpu: f64,
    /// The fraction that was its work on the host.
    pub host: f64,
    /// The fraction that may have been either, since its stream kept pace with the host.
    pub either: f64,
}

impl Share {
    fn total(&self) -> f64 {
        self.gpu + self.host + self.either
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Place<'_> {
    fn timer(self) -> Option<String> {
        if let Self::Timer(name) = self { Some(name.into()) } else { None }
    }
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

impl Verdict {
    /// Returns `None` if there is nothing to judge yet.
    pub(in crate::analysis) fn of(evidence: &Evidence) -> Option<Self> {
        let seconds = evidence.seconds + evidence.seconds_left_out;
        if seconds <= 0.0 && evidence.steps_lost() == 0 {
            return None;
        }
        let queue_delay = evidence.queue_delay.get();
        let of_judged = |part: f64| {
            (queue_delay.is_some() && evidence.seconds > 0.0)
                .then(|| (part / evidence.seconds).min(1.0))
        };
        let finding = finding::find(evidence);
        let mut verdict = Self {
            bound: match finding {
                Finding::Gpu(_) => Bound::Gpu,
                Finding::Host(_) => Bound::Host,
                _ => Bound::Unclear,
            },
            span: named_place(&finding, evidence).and_then(Place::timer),
            steps: evidence.steps,
            seconds,
            shares: shares(evidence, seconds),
            left_out: if seconds > 0.0 { evidence.seconds_left_out / seconds } else { 1.0 },
            gpu_busy: of_judged(evidence.busy),
            gpu_idle: of_judged(evidence.idle),
            gpu_utilization: evidence.utilization.get(),
            queue_delay,
            waits_in: None,
            throttled: (evidence.watched > 0.0).then(|| evidence.throttled / evidence.watched),
            throttle_reasons: evidence.throttle_reasons.iter().cloned().collect(),
            text: String::new(),
        };
        let mut sentences = vec![verdict.first_sentence(&finding, evidence)];
        if !matches!(finding, Finding::LeftOut) {
            let (place, waiting) = finding::most(evidence, |spent| spent.waiting);
            if waiting >= NOTABLE {
                verdict.waits_in = place.timer();
                let at = verdict.at((place, waiting));
                sentences.push(format!(
                    "The host waits for the GPU {at}, so something there synchronises."
                ));
            }
            sentences.push(verdict.account(evidence));
            sentences.extend(verdict.throttling());
            sentences.push(verdict.figures(evidence));
        }
        verdict.text = sentences.join(" ");
        Some(verdict)
    }

    /// Its text without the sentences that follow the finding.
    pub(in crate::analysis) fn headline(&self) -> &str {
        let rest = [" The host waits for the GPU ", " The time goes to: "];
        &self.text[..rest.iter().find_map(|start| self.text.find(start)).unwrap_or(self.text.len())]
    }

    fn at(&self, (place, of_judged): Part<'_>) -> String {
        format!("{place} ({} of the time)", percent(of_judged * (1.0 - self.left_out)))
    }

    fn first_sentence(&self, finding: &Finding<'_>, evidence: &Evidence) -> String {
        let sentence = if evidence.is_partial && matches!(finding, Finding::LeftOut) {
            format!(
                "{} of the time is not judged, since time_one_in left spans untimed. For a verdict, \
                 call set_time_one_in(1) and then reset()",
                percent(self.left_out)
            )
        } else if evidence.has_steps() {
            self.about_steps(finding, evidence)
        } else {
            self.about_service(finding, evidence)
        };
        match self.bound {
            Bound::Unclear if evidence.has_steps() => format!("The cause is unclear: {sentence}."),
            Bound::Unclear => format!("Whether the GPU is the limit is unclear: {sentence}."),
            _ => format!("{sentence}."),
        }
    }

    fn about_steps(&self, finding: &Finding<'_>, evidence: &Evidence) -> String {
        match *finding {
            Finding::Gpu(part) => format!("Steps are GPU-bound, {}", self.at(part)),
            Finding::Host(part) => {
                let why = match self.gpu_busy.zip(self.gpu_idle) {
                    None => ": no span is on a GPU stream",
                    Some((busy, _)) if busy >= 0.5 => ", which hides the GPU's work",
                    Some((busy, idle)) if 1.0 - busy - idle > idle => {
                        ", where the GPU runs work faster than it is launched"
                    }
                    Some(_) => ", where the GPU sits idle",
                };
                format!("Steps are host-bound, {}{why}", self.at(part))
            }
            Finding::LeftOut => {
                let lost = evidence.steps_lost();
                format!(
                    "{lost} of {} steps overlap another, or have a span that could not be placed on \
                     the GPU's timeline, or too many spans ({} of the time)",
                    lost.saturating_add(self.steps),
                    percent(self.left_out)
                )
            }
            Finding::BothMatter { gpu, host } => {
                format!("both matter, the GPU {} and the host {}", self.at(gpu), self.at(host))
            }
            Finding::KeepsPace(part) => self.keeps_pace(part),
            Finding::DoubtfulWait { without, with } => format!(
                "the time {} is either its own or a wait for the work {}, and the steps vary too \
                 little to tell. A span around the wait alone would decide",
                self.at(without),
                with.0
            ),
            Finding::UntimedWork(part) => format!(
                "the timed streams sit idle {}, but the GPU is busy with work that is in no GPU \
                 span, or is another process's",
                self.at(part)
            ),
            Finding::UnawaitedBacklog(part) => format!(
                "the steps are held up {}, but a stream that they are not seen to wait for always \
                 has a backlog. If that is their work, make the step its spans' parent",
                self.at(part)
            ),
        }
    }

    fn about_service(&self, finding: &Finding<'_>, evidence: &Evidence) -> String {
        let idle = self.shares.iter().map(|share| share.host).sum::<f64>();
        let has_work =
            format!("it has work for {} of the time", percent(1.0 - idle - self.left_out));
        let mostly = named_place(finding, evidence).map(|place| format!(", most of all {place}"));
        let mostly = mostly.unwrap_or_default();
        match *finding {
            Finding::Gpu(_) => format!("The GPU is saturated: {has_work}{mostly}"),
            Finding::Host(_) => format!("The GPU is mostly idle: {has_work}{mostly}"),
            Finding::LeftOut => format!(
                "for {} of the time it had spans that could not be placed on its timeline",
                percent(self.left_out)
            ),
            Finding::KeepsPace(part) => self.keeps_pace(part),
            Finding::UntimedWork(_) => "the timed streams sit idle, but it is busy with work that \
                                        is in no GPU span, or is another process's"
                .into(),
            _ => format!("{has_work}{mostly}"),
        }
    }

    fn keeps_pace(&self, part: Part<'_>) -> String {
        let remedy = match self.gpu_utilization {
            None => "With a CUDA stream, NVML's utilisation would decide after 3 s",
            Some(_) => "NVML's utilisation cannot decide, since the GPU has other work too",
        };
        format!(
            "the GPU keeps pace with the host {}, so either the launches there are too small to fill \
             it or something synchronises. {remedy}",
            self.at(part)
        )
    }

    /// Lists the largest shares, and what is left.
    fn account(&self, evidence: &Evidence) -> String {
        let label = |share: &Share| match &share.span {
            Some(name) => format!("`{}`", printable(name)),
            None if evidence.has_steps() => "no span".into(),
            None if share.host > share.gpu => "idle".into(),
            None => "no span".into(),
        };
        let largest = self.shares.iter().take(SHARES_LISTED);
        let listed = Vec::from_iter(largest.filter(|share| share.total() >= SMALLEST_LISTED));
        let mut parts =
            Vec::from_iter(listed.iter().map(|s| format!("{} {}", label(s), percent(s.total()))));
        let rest: f64 = self.shares[listed.len()..].iter().map(Share::total).sum();
        parts.extend((rest >= 0.005).then(|| format!("the rest {}", percent(rest))));
        if self.left_out > 0.0 {
            parts.push(format!("not judged {}", percent(self.left_out)));
        }
        format!("The time goes to: {}.", parts.join(", "))
    }

    fn throttling(&self) -> Option<String> {
        self.gpu_busy?;
        Some(match self.throttled {
            None => "Whether the GPU was throttled is not known.".into(),
            Some(0.0) => "The GPU was not throttled.".into(),
            Some(share) => {
                let reasons = printable(&self.throttle_reasons.join(", "));
                format!("The GPU was throttled for {} of the time ({reasons}).", percent(share))
            }
        })
    }

    fn figures(&self, evidence: &Evidence) -> String {
        let steps = self.steps.saturating_add(evidence.steps_lost());
        let (over, mut figures) = match steps {
            0 => (duration(self.seconds), Vec::new()),
            _ => {
                let each = duration(self.seconds / steps as f64);
                (format!("{steps} steps"), vec![format!("{each} each")])
            }
        };
        figures.extend(self.gpu_busy.map(|share| format!("GPU backlog {}", percent(share))));
        figures.extend(self.gpu_idle.map(|share| format!("idle {}", percent(share))));
        figures.extend(self.gpu_utilization.map(|share| format!("utilisation {}", percent(share))));
        figures.extend(self.queue_delay.map(|delay| format!("queue delay {}", duration(delay))));
        format!("Over {over}: {}.", figures.join(", "))
    }
}

fn named_place<'a>(finding: &Finding<'a>, evidence: &'a Evidence) -> Option<Place<'a>> {
    Some(match *finding {
        Finding::LeftOut => return None,
        _ if !evidence.has_steps() => {
            let work = finding::work_while_paced(evidence).unwrap_or(1.0);
            let on_gpu = |sides: Sides| sides.gpu + sides.paced * work.max(f64::EPSILON);
            Some(finding::most(evidence, |spent| on_gpu(spent.path[0])))
                .filter(|top| top.1 > 0.0)?
                .0
        }
        Finding::Gpu((place, _))
        | Finding::Host((place, _))
        | Finding::BothMatter { host: (place, _), .. }
        | Finding::KeepsPace((place, _))
        | Finding::DoubtfulWait { without: (place, _), .. }
        | Finding::UntimedWork((place, _))
        | Finding::UnawaitedBacklog((place, _)) => place,
    })
}

fn shares(evidence: &Evidence, seconds: f64) -> Vec<Share> {
    let work = finding::work_while_paced(evidence);
    let share = |span, Sides { gpu, host, paced }| Share {
        span,
        gpu: (gpu + work.map_or(0.0, |work| paced * work)) / seconds,
        host: (host + work.map_or(0.0, |work| paced * (1.0 - work))) / seconds,
        either: work.map_or(paced, |_| 0.0) / seconds,
    };
    let mut in_no_span = evidence.between_steps;
    in_no_span.merge(&evidence.outside_spans);
    let timers =
        evidence.timers.iter().map(|(name, spent)| share(Some(name.clone()), spent.path[0]));
    let mut shares = Vec::from_iter(timers.chain([share(None, in_no_span.path[0])]));
    shares.retain(|share| share.total() > 0.0);
    shares.sort_by(|a, b| b.total().total_cmp(&a.total()));
    shares
}
