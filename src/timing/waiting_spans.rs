//! The aggregator's record of each span, from the first news of it until nothing more is to come.
//!
//! A span's results, its close and its exported form arrive in any order. After each of them,
//! `advance` does whatever has become possible.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::cost::Delivery;
use super::gpu_time::GpuTime;
use super::inbox::Freed;
use super::message::{Closed, Ended, Requests};
use super::outgoing::{Outgoing, Results};
use super::output::Output;
use super::recorder::Recorder;
use super::request::{BatchTime, Request};
use super::resolved::Resolution;
use super::their_span::TheirSpan;
use crate::analysis::Throttle;
use crate::base::{UniqueId, Untimed};
use crate::device::Measurement;

#[derive(Default)]
struct Span {
    gpu: GpuTime,
    /// This is taken once the span's GPU time is complete and has been counted.
    closed: Option<Closed>,
    is_counted: bool,
    request: Option<Box<Request>>,
    /// A request's waits here for its shares.
    resolution: Option<Box<Resolution>>,
    export: Export,
    waiting_for_share_since: Option<Instant>,
    has_waited_enough: bool,
}

/// Where a span's exported form is.
#[derive(Default)]
enum Export {
    #[default]
    Expected,
    Held(Box<Ended>),
    /// The application has exported it, and only its child is ours to send.
    Theirs(Box<TheirSpan>),
    Done,
}

/// What one span's progress means for others.
#[derive(Default)]
struct Consequences {
    batch: Option<(Box<Requests>, BatchTime)>,
    inner_cost: Option<Delivery>,
}

pub struct WaitingSpans {
    /// The aggregator gives this room back to the inbox at the end of each round.
    pub freed: Freed,
    /// The boxes keep the table small enough to stay in the processor's cache.
    spans: HashMap<UniqueId, Box<Span>>,
    /// The ended requests that lack only a share, oldest first, and how many there may be.
    requests: BTreeSet<(Instant, UniqueId)>,
    max_requests: usize,
    recorder: Arc<Recorder>,
    output: Arc<Output>,
}

impl WaitingSpans {
    pub fn new(max_requests: usize, recorder: Arc<Recorder>, output: Arc<Output>) -> Self {
        let (freed, spans, requests) = Default::default();
        Self { freed, spans, requests, max_requests, recorder, output }
    }

    pub fn add_entry(
        &mut self,
        id: UniqueId,
        outcome: Result<Measurement, Untimed>,
        own_seconds: f64,
        throttle: Option<Throttle>,
    ) {
        self.update(id, |Span { gpu, .. }| {
            gpu.add(outcome);
            gpu.own_seconds += own_seconds;
            gpu.throttle = throttle.into_iter().chain(gpu.throttle).reduce(|a, b| a | b);
        });
    }

    pub fn close(&mut self, id: UniqueId, closed: Closed) {
        self.update(id, |span| {
            if !closed.is_exported {
                span.export = Export::Done;
            }
            span.closed = Some(closed);
        });
    }

    pub fn hold(&mut self, ended: Ended) {
        self.update(ended.span, |span| span.export = Export::Held(Box::new(ended)));
    }

    pub fn hold_theirs(&mut self, id: UniqueId, theirs: TheirSpan) {
        self.update(id, |span| span.export = Export::Theirs(Box::new(theirs)));
    }

    pub fn skip_export(&mut self, id: UniqueId) {
        self.update(id, |span| span.export = Export::Done);
    }

    pub fn has_waiting_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Sends on, with no share, the requests that have been waiting since `cutoff` or earlier.
    pub fn give_up_requests(&mut self, cutoff: Instant) {
        while let Some(&(_, id)) = self.requests.first().filter(|(since, _)| *since <= cutoff) {
            self.update(id, |span| span.has_waited_enough = true);
        }
    }

    /// Sends on every span that is still held. One that has not closed by now never will here.
    pub fn give_up_all(&mut self) {
        self.give_up_requests(Instant::now());
        for (_, mut span) in std::mem::take(&mut self.spans) {
            if !span.is_counted {
                span.gpu.or_untimed(Some(Untimed::Timeout));
            }
            span.resolve(&self.recorder);
            span.export(&self.output, &self.recorder, &mut self.freed);
        }
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.spans.shrink_to(1024);
    }

    fn update(&mut self, id: UniqueId, change: impl FnOnce(&mut Span)) {
        let Consequences { batch, inner_cost } = self.advance(id, change);
        if let Some((requests, time)) = batch {
            requests.fractions().for_each(|(id, fraction)| self.add_share(id, time, fraction));
        }
        if let Some(delivery) = inner_cost {
            self.add_inner_cost(delivery);
        }
    }

    /// A share never completes a span's own GPU time, so this finishes no further batch.
    fn add_share(&mut self, id: UniqueId, batch: BatchTime, fraction: f64) {
        self.update(id, |span| span.request.get_or_insert_default().add_share(batch, fraction));
    }

    fn add_inner_cost(&mut self, (id, cost): Delivery) {
        if self.spans.contains_key(&id) {
            self.update(id, |span| span.request.get_or_insert_default().add_inner_cost(&cost));
        }
    }

    fn advance(&mut self, id: UniqueId, change: impl FnOnce(&mut Span)) -> Consequences {
        let span = self.spans.entry(id).or_default();
        change(span);
        let mut consequences = span.count_if_timed(id, &self.recorder);
        if !span.is_counted {
            return consequences;
        }
        let is_complete = span.request.as_ref().is_none_or(|request| request.is_complete());
        if let Some(request) = span.request.as_mut().filter(|_| is_complete) {
            consequences.inner_cost = request.pass_on();
            span.resolve(&self.recorder);
        }
        if matches!(span.export, Export::Held(_) | Export::Theirs(_)) {
            let lacks_more = span.request.as_ref().is_some_and(|own| own.is_worth_waiting_for());
            let mut waits = lacks_more && !span.has_waited_enough;
            if waits && span.waiting_for_share_since.is_none() {
                waits = self.requests.len() < self.max_requests;
                if waits {
                    self.requests
                        .insert((*span.waiting_for_share_since.insert(Instant::now()), id));
                } else {
                    let message = format_args!(
                        "requests have no share of GPU time: {} are already waiting for their batches",
                        self.max_requests
                    );
                    self.recorder.notices.once("batches", "overflow", message);
                }
            }
            if !waits {
                if let Some(since) = span.waiting_for_share_since {
                    self.requests.remove(&(since, id));
                }
                span.export(&self.output, &self.recorder, &mut self.freed);
            }
        }
        // A request that has gone without its share is remembered until its batches have finished.
        if is_complete && matches!(span.export, Export::Done) {
            self.spans.remove(&id);
        }
        consequences
    }
}

impl Span {
    /// Counts the span, if it has closed and now has all its own GPU time.
    fn count_if_timed(&mut self, id: UniqueId, recorder: &Recorder) -> Consequences {
        let mut consequences = Consequences::default();
        let Some(closed) = self.closed.take_if(|closed| closed.entries == self.gpu.entries) else {
            return consequences;
        };
        let Closed { host, shares, lacks_a_share, requests, cost, .. } = closed;
        let (name, gpu) = (host.row.id, self.gpu.or_untimed(host.untimed));
        let seconds = gpu.seconds().ok().filter(|_| host.is_on_a_stream);
        let ran = gpu.wall_times();
        consequences.batch = requests.map(|all| (all, BatchTime { name, seconds, ran }));
        let own = host.is_on_a_stream.then_some((name, seconds));
        let resolution = recorder.resolution(&host, gpu);
        recorder.finish(host, gpu);
        if shares > 0 || lacks_a_share {
            self.request.get_or_insert_default().close(id, (shares, lacks_a_share), own, cost);
            self.resolution = resolution.map(Box::new);
        } else {
            consequences.inner_cost = cost.pass_on(own);
            recorder.resolve(resolution);
        }
        self.is_counted = true;
        consequences
    }

    /// Gives a request to the application's callback, once.
    fn resolve(&mut self, recorder: &Recorder) {
        if let Some((resolution, request)) = self.resolution.take().zip(self.request.as_ref()) {
            let (share, request_gpu_time) = (request.share(), request.whole_cost());
            recorder.resolve(Some(Resolution { share, request_gpu_time, ..*resolution }));
        }
    }

    /// Sends the span on, if it is being held.
    fn export(&mut self, output: &Output, recorder: &Recorder, freed: &mut Freed) {
        let request = self.request.as_deref();
        let results = || Results {
            gpu: self.gpu.clone(),
            of_request: request.map_or(Vec::new(), |own| own.attributes(&recorder.statistics)),
        };
        match std::mem::replace(&mut self.export, Export::Done) {
            Export::Held(mut ended) => {
                freed.spans += 1;
                freed.weight += ended.weight;
                let processor = ended.processor.take();
                output.send(Outgoing::Held(ended, results()), processor);
            }
            Export::Theirs(span) => {
                let batches = request.and_then(|own| own.ran);
                output.send(Outgoing::child_of(*span, results(), batches), None);
            }
            Export::Expected | Export::Done => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::Statistics;
    use crate::timing::message::HostTime;

    #[test]
    fn a_batch_and_its_request_are_counted_once_and_forgotten_in_any_order_of_their_news() {
        for seed in 0..200 {
            let statistics = Statistics::new(0, None).into();
            let recorder = Recorder::new(statistics, Arc::default(), None, Default::default());
            let (output, now) = (Output::new(Arc::default()), Instant::now());
            let mut spans = WaitingSpans::new(1, recorder.into(), output.into());
            let (batch, request, recorder) =
                (UniqueId::next(), UniqueId::next(), spans.recorder.clone());
            let closed = |name, entries, requests: Option<Requests>| {
                let row = recorder.row(name);
                let generation = recorder.record_host(&row, Some(now), 0.0, entries > 0);
                let is_on_a_stream = entries > 0;
                let host = HostTime {
                    row,
                    generation,
                    seconds: 0.0,
                    step: None,
                    labels: None,
                    is_on_a_stream,
                    untimed: None,
                };
                let (shares, requests) = (requests.is_none().into(), requests.map(Box::new));
                let (lacks_a_share, cost) = Default::default();
                Closed { host, entries, shares, lacks_a_share, requests, is_exported: true, cost }
            };
            let mut news = [0, 1, 2, 3, 4, 5];
            fastrand::Rng::with_seed(seed).shuffle(&mut news);
            for kind in news {
                let mut requests = Requests::default();
                requests.add(Some(request), 1);
                match kind {
                    0 => spans.close(batch, closed("batch", 2, Some(requests))),
                    1 => spans.close(request, closed("request", 0, None)),
                    2 => spans.skip_export(batch),
                    3 => spans.skip_export(request),
                    _ => spans.add_entry(
                        batch,
                        Ok(Measurement {
                            seconds: 1.5,
                            entered: now,
                            ran: None,
                            placement_error: None,
                        }),
                        1.5,
                        None,
                    ),
                }
            }
            let gpu = recorder.statistics.timer("batch", false).unwrap().gpu.unwrap();
            assert_eq!((gpu.count, gpu.total, spans.spans.len()), (1, 3.0, 0), "{news:?}");
        }
    }
}
