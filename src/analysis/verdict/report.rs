//! The verdict as users get it: as data, and in plain words.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::bounds::{Bounds, Spread};
use super::evidence::{Bound, Evidence, Shift, Sides, Spent};
use super::finding::{self, Finding, NOTABLE, Place, Reason};
use super::wording::{self, Wording};
use crate::analysis::text::{duration, percent};
use crate::base::printable;

/// How many shares the text lists, and the smallest that it does.
const SHARES_LISTED: usize = 4;
const SMALLEST_LISTED: f64 = 0.02;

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
/// Three things can stay in doubt. We then work out the verdict in each way that the evidence allows,
/// and say "unclear" if they differ.
///
/// | Doubt | What settles it |
/// |---|---|
/// | A span may have waited and then worked, or only worked. So may another thread, in no span | A span around the wait alone |
/// | A GPU span's stream keeps pace with the host: tiny launches, or a kernel and a synchronise | That card's utilisation, which needs 3 s of steps. It bounds each span's work by itself: from what the span must have had if all the idle time was its own, to what it can have had if no other span had any |
/// | A card has more utilisation than its spans explain, so the host may be waiting for work in no span | A `gpu.stream` on each span that launches work |
///
/// Kernels that keep up with their launches delay nothing, however full the card is. So paced time
/// counts as a wait for the GPU only if nearly all of it was work. If only some
/// [adopted](crate::Builder::adopt) calls are timed, a sampled span's share is scaled up at the expense
/// of the span around it.
///
/// The run is also judged in up to 32 periods. A [`Shift`] is reported when one lasting bottleneck gave
/// way to another, and the steps' time changed by a fifth or more.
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
///   NVML's utilisation contradicts that. Another process on the card widens every bound.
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
    /// What the evidence shows of that time. It is `None` unless the evidence singles one out.
    #[serde(default)]
    pub reason: Option<Reason>,
    /// When the bottleneck last changed, and to what. The other fields are about the whole run.
    #[serde(default)]
    pub shift: Option<Shift>,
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
    /// The fraction for which the busiest card neither ran this process's work nor had any queued.
    /// It is `None` where that is not known to within five points, and the text then has a range.
    pub gpu_idle: Option<f64>,
    /// The mean of that card's utilisation, which counts other processes too. It needs 3 s of steps.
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
    #[serde(default)]
    headline: String,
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
    /// The fraction that may have been either: its stream kept pace with the host, and the card's
    /// utilisation does not say whether it worked in this timer.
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

impl Verdict {
    /// Returns `None` if there is nothing to judge yet.
    pub(in crate::analysis) fn of(evidence: &Evidence) -> Option<Self> {
        let seconds = evidence.seconds + evidence.seconds_left_out;
        if seconds <= 0.0 && evidence.steps_lost() == 0 {
            return None;
        }
        let bounds = Bounds::new(evidence);
        let (finding, busiest) = (finding::find(&bounds), bounds.busiest());
        let has_backlog = evidence.has_gpu_spans() && evidence.seconds > 0.0;
        let of_any_card = || bounds.cards.iter().filter_map(|c| c.utilization).reduce(f64::max);
        let mut verdict = Self {
            bound: finding.bound(),
            span: finding.place().and_then(Place::timer),
            reason: finding.reason(&bounds),
            shift: evidence.shift.clone(),
            steps: evidence.steps,
            seconds,
            shares: shares(&bounds, seconds),
            left_out: if seconds > 0.0 { evidence.seconds_left_out / seconds } else { 1.0 },
            gpu_busy: has_backlog.then(|| (evidence.busy / evidence.seconds).min(1.0)),
            gpu_idle: busiest.and_then(|card| Some(1.0 - card.work_figure()?)),
            gpu_utilization: busiest.map_or_else(of_any_card, |card| card.utilization),
            queue_delay: evidence.queue_delay.get(),
            waits_in: None,
            throttled: (evidence.watched > 0.0).then(|| evidence.throttled / evidence.watched),
            throttle_reasons: evidence.throttle_reasons.iter().cloned().collect(),
            text: String::new(),
            headline: String::new(),
        };
        let words = Wording { bounds: &bounds, reason: verdict.reason, left_out: verdict.left_out };
        let (headline, advice) = words.finding_and_advice(&finding);
        let mut sentences = Vec::from_iter([headline.clone()].into_iter().chain(advice));
        if !matches!(finding, Finding::LeftOut) {
            sentences.extend(verdict.shift.as_ref().map(wording::shift));
            let (place, waiting) = finding::most(evidence, |spent| spent.waiting);
            if waiting >= NOTABLE {
                verdict.waits_in = place.timer();
                let at = words.at((place, waiting));
                sentences.push(format!(
                    "The host waits for the GPU {at}, so something there synchronises."
                ));
            }
            sentences.push(verdict.account(evidence));
            sentences.extend(verdict.throttling());
            sentences.push(verdict.figures(&bounds));
        }
        (verdict.text, verdict.headline) = (sentences.join(" "), headline);
        Some(verdict)
    }

    /// The finding alone.
    pub(in crate::analysis) fn headline(&self) -> &str {
        if self.headline.is_empty() { &self.text } else { &self.headline }
    }

    /// Lists the largest shares, and what is left.
    fn account(&self, evidence: &Evidence) -> String {
        let label = |share: &Share| match &share.span {
            Some(name) => format!("`{}`", printable(name)),
            None if !evidence.has_steps() && share.host > share.gpu => "idle".into(),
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

    fn figures(&self, bounds: &Bounds<'_>) -> String {
        let steps = self.steps.saturating_add(bounds.evidence.steps_lost());
        let (over, mut figures) = match steps {
            0 => (duration(self.seconds), Vec::new()),
            _ => {
                let each = duration(self.seconds / steps as f64);
                (format!("{steps} steps"), vec![format!("{each} each")])
            }
        };
        figures.extend(self.gpu_busy.map(|share| format!("GPU backlog {}", percent(share))));
        figures.extend(wording::cards(bounds));
        figures.extend(self.queue_delay.map(|delay| format!("queue delay {}", duration(delay))));
        format!("Over {over}: {}.", figures.join(", "))
    }
}

fn shares(bounds: &Bounds<'_>, seconds: f64) -> Vec<Share> {
    let share = |span, spent: &Spent| {
        let Sides { gpu, host, paced, .. } = spent.path[0];
        let [least, most] = [Spread::Least, Spread::Most]
            .map(|spread| paced * bounds.work_while_paced(spent, 0, spread));
        let either = (most - least).max(0.0);
        let (gpu, host) = (gpu + least, host + (paced - least - either).max(0.0));
        Share { span, gpu: gpu / seconds, host: host / seconds, either: either / seconds }
    };
    let mut in_no_span = bounds.evidence.between_steps.clone();
    in_no_span.merge(&bounds.evidence.outside_spans);
    let timers = bounds.evidence.timers.iter().map(|(name, own)| share(Some(name.clone()), own));
    let mut shares = Vec::from_iter(timers.chain([share(None, &in_no_span)]));
    shares.retain(|share| share.total() > 0.0);
    shares.sort_by(|a, b| b.total().total_cmp(&a.total()));
    shares
}
