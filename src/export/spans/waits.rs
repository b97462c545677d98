//! Shows a request's waits and its runs of batches in its trace, as children and a link.

use std::ops::Range;
use std::time::{Instant, SystemTime};

use opentelemetry::trace::{Link, SpanContext, TraceFlags};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::SpanData;

use super::outgoing::child_span;
use crate::base::names::{BATCH_COUNT, REQUEST_BEHIND};
use crate::device::Moment;
use crate::usage::{Wait, Waits};

/// The link from a request to the span that held the GPU during its longest wait.
pub fn link_of(waits: &Waits) -> Option<Link> {
    let wait = waits.longest.as_ref()?;
    link_to_holder(wait, vec![KeyValue::new(REQUEST_BEHIND, wait.behind.clone()?)])
}

fn link_to_holder(wait: &Wait, attributes: Vec<KeyValue>) -> Option<Link> {
    let (trace, span) = wait.link?;
    let holder = SpanContext::new(trace, span, TraceFlags::SAMPLED, false, Default::default());
    Some(Link::new(holder, attributes, 0))
}

/// They have none of the request's attributes, so that no sum over spans counts anything twice.
///
/// OpenTelemetry reads the clock apart from us, so waits are cut to when it says the request was `open`.
pub fn children_of(
    waits: &Waits,
    request: &SpanContext,
    open: Option<(SystemTime, SystemTime)>,
    scope: &InstrumentationScope,
) -> Vec<SpanData> {
    let child = |name: String, time, attributes| {
        Some(child_span(request, name, scope.clone(), wall_times(time)?, attributes))
    };
    let runs = waits.runs.iter().filter_map(|run| {
        let count = KeyValue::new(BATCH_COUNT, run.batches as i64);
        child(format!("{} [batches]", run.name), &run.time, vec![count])
    });
    let long = waits.long.iter().filter_map(|wait| {
        let name = match &wait.behind {
            _ if wait.is_after_last_work => "after last GPU work".into(),
            Some(timer) => format!("wait behind {timer}"),
            None => "wait".into(),
        };
        let mut span = child(name, &wait.time, Vec::new())?;
        if let Some((start, end)) = open {
            span.start_time = span.start_time.max(start);
            span.end_time = span.end_time.min(end).max(span.start_time);
        }
        span.links.links.extend(link_to_holder(wait, Vec::new()));
        Some(span)
    });
    runs.chain(long).collect()
}

fn wall_times(time: &Range<Instant>) -> Option<(SystemTime, SystemTime)> {
    let start = Moment::at(time.start)?.wall;
    Some((start, start.checked_add(time.end - time.start)?))
}
