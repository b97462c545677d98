//! Notices a subscriber of the application's in which spans can get no GPU time.
//!
//! A filter on the whole subscriber hides a span before any layer hears of it, so the evidence is
//! indirect. `GpuLayer`'s documentation lists what is and is not noticed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tracing::callsite::{DefaultCallsite, Identifier};
use tracing::field::FieldSet;
use tracing::level_filters::LevelFilter;
use tracing::metadata::Kind;
use tracing::{Dispatch, Level, Metadata};

use crate::base::names::TARGET;
use crate::base::{Deadline, Error, JobThread, Notices, finish_by, lock, warn_on_standard_error};
use crate::device::has_had_a_stream;
use crate::layer::{Adopted, FILTER_FIX, SetUpEvidence};
use crate::stats::Statistics;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A filter that comes after our layer hides even the callsites, and silence is then all the evidence.
/// This leaves a service time to load its model.
const SILENCE_TELLS_AFTER: Duration = Duration::from_secs(60);
/// A program that has had GPU spans for this long has loaded its model.
const UNMATCHED_TELLS_AFTER: Duration = Duration::from_secs(30);

/// Which of the builder's three calls started us.
#[derive(Clone, Copy, PartialEq)]
pub enum SetUp {
    Init,
    Layer,
    Parts,
}

pub struct SetUpCheck {
    pub set_up: SetUp,
    pub exports_spans: bool,
    pub evidence: Arc<SetUpEvidence>,
    pub adopted: Arc<Adopted>,
    pub statistics: Arc<Statistics>,
    pub notices: Arc<Notices>,
}

#[derive(Default)]
pub struct CheckThread {
    thread: Arc<JobThread>,
    is_ending: Arc<AtomicBool>,
}

impl CheckThread {
    pub fn start(&self, check: SetUpCheck) -> Result<(), Error> {
        let (is_ending, mut has_checked_steps) = (self.is_ending.clone(), false);
        let (mut had_subscriber, mut was_late, started) = (false, false, Instant::now());
        let (mut was_swapped_in, mut first_gpu_span) = (false, None);
        self.thread.start("tgpu-check", move || {
            let is_last = is_ending.load(Ordering::Relaxed);
            if check.evidence.first_gpu_span.get().is_some() {
                let since = first_gpu_span.get_or_insert_with(Instant::now).elapsed();
                if since > UNMATCHED_TELLS_AFTER || LevelFilter::current() < LevelFilter::DEBUG {
                    check.adopted.report_unmatched(&check.notices);
                }
            }
            if check.evidence.swapped_in.is_set() && !std::mem::replace(&mut was_swapped_in, true) {
                warn_on_standard_error(
                    "nothing is timed: the layer from build_layer was put in by a reload, which does \
                     not introduce it to the subscriber; add it with `.with(layer)`",
                );
            }
            // A new subscriber gets a moment to be installed.
            let is_settled = std::mem::replace(&mut had_subscriber, check.notices.has_subscriber());
            if check.set_up != SetUp::Init && (is_settled || is_last) {
                let has_steps = check.statistics.activity.has_steps();
                let is_late = started.elapsed() > SILENCE_TELLS_AFTER && has_had_a_stream();
                check.look(is_last, has_steps && !has_checked_steps, is_late && !was_late);
                (has_checked_steps, was_late) = (has_steps, is_late);
            }
            Some(LOOK_EVERY)
        })
    }

    /// Looks one last time.
    pub fn finish(&self, deadline: Deadline) {
        self.is_ending.store(true, Ordering::Relaxed);
        self.thread.stop(deadline.within(LOOK_EVERY));
    }

    pub fn stop(&self, deadline: Deadline) {
        self.thread.stop(deadline);
    }
}

impl SetUpCheck {
    fn look(&self, is_last: bool, checks_steps: bool, checks_silence: bool) {
        let SetUpEvidence { subscriber, swapped_in, exported_span, unexported_span, .. } =
            &*self.evidence;
        // `build_parts` may be wanted for its gauges alone, and then needs no subscriber.
        if is_last && self.set_up == SetUp::Layer && !subscriber.is_set() && !swapped_in.is_set() {
            return warn_on_standard_error(
                "nothing was timed: the layer from build_layer was never added to a subscriber; \
                 add it with `.with(layer)`",
            );
        }
        let expects_their_layer = self.set_up == SetUp::Parts && self.exports_spans;
        if expects_their_layer && unexported_span.is_set() && !exported_span.is_set() {
            let message = "no span is exported with its GPU time: Parts found none in a \
                           tracing-opentelemetry layer of our release. If yours is of another, use \
                           Builder::build_layer with trace_ids";
            self.notices.once("set-up", "release", message);
        }
        let hidden = self.notices.with_subscriber(|| {
            let probe = match (is_last, checks_steps || checks_silence) {
                (true, _) => Some(&AT_TRACE),
                (false, is_due) => is_due.then_some(&AT_INFO),
            };
            let of_gpu = match self.evidence.first_gpu_span.get() {
                None => self.hidden_gpu_spans(probe),
                Some(span) => self.hidden_since_reload(span),
            };
            let hides_steps = || checks_steps && is_hidden(&AT_INFO);
            of_gpu
                .or_else(|| hides_steps().then(|| "steps have no span, and timers no step".into()))
        });
        if let Some(outcome) = hidden.flatten() {
            let message = format_args!(
                "{outcome}: a filter on the whole subscriber hides spans; {FILTER_FIX}"
            );
            self.notices.once("set-up", "filter", message);
        }
    }

    fn hidden_since_reload(&self, span: &'static Metadata<'static>) -> Option<String> {
        let is_hidden = || LevelFilter::current() < *span.level() || is_hidden(span);
        let (name, target) = (span.name(), span.target());
        (self.evidence.filters_changed.take() && is_hidden()).then(|| {
            format!("since a filter was reloaded, the span {name:?} of {target} gets no GPU time")
        })
    }

    /// With a `probe`, it is enough that no GPU span has been seen and that the probe is hidden.
    fn hidden_gpu_spans(&self, probe: Option<&'static Metadata<'static>>) -> Option<String> {
        if LevelFilter::current() < LevelFilter::INFO {
            return Some("no INFO span can get GPU time".into());
        }
        let callsites = std::mem::take(&mut *lock(&self.evidence.gpu_callsites));
        if let Some(span) = callsites.into_iter().find(|&span| is_hidden(span)) {
            return Some(format!(
                "the span {:?} of {} gets no GPU time",
                span.name(),
                span.target()
            ));
        }
        (has_had_a_stream() && probe.is_some_and(is_hidden))
            .then(|| "no span with a gpu.stream was seen, and if there were any this is why".into())
    }
}

/// A per-layer filter keeps its answer in a thread-local until the span is made, and this span never
/// is. So each question is asked on a new thread.
fn is_hidden(span: &'static Metadata<'static>) -> bool {
    let subscriber = tracing::dispatcher::get_default(Dispatch::clone);
    finish_by(Deadline::after(LOOK_EVERY), move || subscriber.enabled(span)) == Some(false)
}

/// These describe spans of ours that are never made.
static AT_INFO: Metadata<'static> = own_span(Level::INFO);
static AT_TRACE: Metadata<'static> = own_span(Level::TRACE);
static CALLSITE: DefaultCallsite = DefaultCallsite::new(&AT_INFO);

const fn own_span(level: Level) -> Metadata<'static> {
    let fields = FieldSet::new(&[], Identifier(&CALLSITE));
    Metadata::new("check", TARGET, level, None, None, None, fields, Kind::SPAN)
}
