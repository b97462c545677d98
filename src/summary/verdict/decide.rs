//! From the evidence to a verdict in plain words.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use crate::base::printable;
use crate::summary::text::{duration, percent};

/// The GPU is the limit when it has work for this much of the time, and the host when it has work
/// for less than the second. In between, speeding up either would help.
const GPU_BOUND_FROM: f64 = 0.7;
const HOST_BOUND_BELOW: f64 = 0.5;
/// A smaller share of the time is not worth a sentence.
const NOTABLE: f64 = 0.1;

/// What limits the steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bound {
    /// The GPU has work for at least 70% of the time.
    Gpu,
    /// The GPU has work for less than half of the time, or is not used.
    Host,
    /// The figures lie in between, contradict each other or are missing.
    Unclear,
}

/// Why the steps take as long as they do. `Display` says it in plain words, with the figures.
///
/// It covers this process's steps after the [warm-up](crate::Builder::warm_up), and the gaps
/// between them. Fractions are of that time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// What limits the steps.
    pub bound: Bound,
    /// For [`Bound::Gpu`], the timer with the most GPU time. Otherwise, the one that the host was
    /// most often in while the GPU had no backlog, or `None` if that was between steps. Time in a
    /// nested timer counts for that one only.
    pub span: Option<String>,
    /// How many steps were judged.
    pub steps: u64,
    /// The fraction for which a stream certainly had a backlog.
    pub gpu_busy: Option<f64>,
    /// The fraction for which no GPU span was open or unfinished.
    pub gpu_idle: Option<f64>,
    /// The mean of NVML's utilisation, which counts other processes too. It needs 3 s of steps.
    pub gpu_utilization: Option<f64>,
    /// The mean `gpu.queue_delay`, in seconds.
    pub queue_delay: Option<f64>,
    /// The timer in which the host seems to synchronise with the GPU.
    pub waits_in: Option<String>,
    /// The fraction that was in steps during which the GPU was throttled, if NVML says.
    pub throttled: Option<f64>,
    /// Why it was, in the words of `gpu.throttle.reasons`.
    pub throttle_reasons: Vec<String>,
    text: String,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub fn decide(evidence: &Evidence) -> Option<Verdict> {
    let Evidence { steps, steps_left_out, seconds, .. } = *evidence;
    let queue_delay = evidence.queue_delay.get();
    let fraction = |part: f64| queue_delay.map(|_| (part / seconds).clamp(0.0, 1.0));
    let mut verdict = Verdict {
        bound: Bound::Unclear,
        span: None,
        steps,
        gpu_busy: fraction(evidence.busy),
        gpu_idle: fraction(evidence.idle),
        gpu_utilization: evidence.utilization.get(),
        queue_delay,
        waits_in: None,
        throttled: (evidence.watched > 0.0).then(|| evidence.throttled / evidence.watched),
        throttle_reasons: evidence.throttle.names().map(String::from).collect(),
        text: String::new(),
    };
    if steps_left_out > 0 && steps_left_out >= steps {
        verdict.text = format!(
            "The cause is unclear: {steps_left_out} of {} steps overlap another, or have a span \
             that could not be placed on the GPU's timeline.",
            steps + steps_left_out
        );
        return Some(verdict);
    }
    if seconds <= 0.0 {
        return None;
    }

    let finding;
    (verdict.bound, finding) = verdict.find(evidence);
    let (span, _) = match verdict.bound {
        Bound::Gpu => evidence.most(|shares| shares.on_device),
        _ => evidence.most(|shares| shares.without_backlog),
    };
    verdict.span = span.map(String::from);
    let mut sentences = vec![finding];
    let (waits_in, waiting) = evidence.most(|shares| shares.waiting);
    if waiting >= NOTABLE {
        verdict.waits_in = waits_in.map(String::from);
        sentences.push(format!(
            "The host waits for the GPU {} ({} of the time), so something there synchronises.",
            place(waits_in),
            percent(waiting)
        ));
    }
    sentences.extend(verdict.throttling());
    sentences.push(verdict.figures(seconds));
    verdict.text = sentences.join(" ");
    Some(verdict)
}

fn place(span: Option<&str>) -> String {
    span.map_or("between steps".into(), |name| format!("in `{}`", printable(name)))
}

impl Verdict {
    fn find(&self, evidence: &Evidence) -> (Bound, String) {
        let at = |(span, share)| format!("{} ({} of the time)", place(span), percent(share));
        let host = at(evidence.most(|shares| shares.without_backlog));
        let gpu = at(evidence.most(|shares| shares.on_device));
        let (Some(busy), Some(idle)) = (self.gpu_busy, self.gpu_idle) else {
            return (
                Bound::Host,
                format!("Steps are host-bound, {host}: no span is on a GPU stream."),
            );
        };
        let is_in_step = 1.0 - busy - idle > idle;
        // The events give the least and the most that our streams can have worked.
        let other_work = self.gpu_utilization.filter(|&all| all > 1.0 - idle + NOTABLE);
        let ours = self.gpu_utilization.map(|all| all.min(1.0 - idle).max(busy));
        let (least, most) = (ours.unwrap_or(busy), other_work.or(ours).unwrap_or(1.0 - idle));
        let unclear = |why: String| (Bound::Unclear, format!("The cause is unclear: {why}."));
        if least >= GPU_BOUND_FROM {
            (Bound::Gpu, format!("Steps are GPU-bound, {gpu}."))
        } else if most < HOST_BOUND_BELOW {
            let why = if is_in_step { "runs work faster than it is launched" } else { "sits idle" };
            (Bound::Host, format!("Steps are host-bound, {host}, where the GPU {why}."))
        } else if other_work.is_some() {
            unclear(format!(
                "the timed streams sit idle {host}, but the GPU is busy with work that is in no \
                 GPU span, or is another process's"
            ))
        } else if is_in_step && self.gpu_utilization.is_none() {
            unclear(format!(
                "the GPU keeps pace with the host {host}, so either the launches there are too \
                 small to fill it or something synchronises. With 3 s of steps, NVML's \
                 utilisation would decide"
            ))
        } else {
            unclear(format!("both matter, the GPU {gpu} and the host {host}"))
        }
    }

    fn throttling(&self) -> Option<String> {
        self.gpu_busy?;
        Some(match self.throttled {
            None => "Whether the GPU was throttled is not known.".into(),
            Some(0.0) => "The GPU was not throttled.".into(),
            Some(share) => {
                let reasons = self.throttle_reasons.join(", ");
                format!("The GPU was throttled for {} of the time ({reasons}).", percent(share))
            }
        })
    }

    fn figures(&self, seconds: f64) -> String {
        let mut figures = vec![format!("{} each", duration(seconds / self.steps as f64))];
        figures.extend(self.gpu_busy.map(|share| format!("GPU backlog {}", percent(share))));
        figures.extend(self.gpu_idle.map(|share| format!("idle {}", percent(share))));
        figures.extend(self.gpu_utilization.map(|share| format!("utilisation {}", percent(share))));
        figures.extend(self.queue_delay.map(|delay| format!("queue delay {}", duration(delay))));
        format!("Over {} steps: {}.", self.steps, figures.join(", "))
    }
}
