//! The aggregator's record of each span, from the first news of it until nothing more is to come.
//!
//! A span's results, its close and its exported form arrive in any order. After each of them,
//! `advance` does whatever has become possible.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::gpu_time::GpuTime;
use super::inbox::Freed;
use super::message::{Closed, Ended, Requests};
use super::output::Output;
use super::recorder::Recorder;
use crate::base::{Throttle, UniqueId, Untimed};
use crate::sys::Measurement;

#[derive(Default)]
struct Span {
    gpu: GpuTime,
    /// This is taken once the span's GPU time is complete and has been counted.
    closed: Option<Closed>,
    /// How many shares it is to get, which is known from then on.
    shares_expected: Option<u64>,
    shares: u64,
    share_seconds: f64,
    /// A sum with a part missing would look like the whole, so the span goes without.
    lacks_a_share: bool,
    export: Export,
    waiting_for_share_since: Option<Instant>,
}

/// Where a span's exported form is.
#[derive(Default)]
enum Export {
    #[default]
    Expected,
    Held(Box<Ended>),
    Done,
}

pub struct WaitingSpans {
    /// The aggregator gives this room back to the inbox at the end of each round.
    pub freed: Freed,
    spans: HashMap<UniqueId, Span>,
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
        throttle: Option<Throttle>,
    ) {
        self.update(id, |Span { gpu, .. }| {
            gpu.add(outcome);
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

    pub fn skip_export(&mut self, id: UniqueId) {
        self.update(id, |span| span.export = Export::Done);
    }

    pub fn has_waiting_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Sends on, with no share, the requests that have been waiting since `cutoff` or earlier.
    pub fn give_up_requests(&mut self, cutoff: Instant) {
        while let Some(&(_, id)) = self.requests.first().filter(|(since, _)| *since <= cutoff) {
            self.update(id, |span| span.lacks_a_share = true);
        }
    }

    /// Sends on every span that is still held. One that has not closed by now never will here.
    pub fn give_up_all(&mut self) {
        self.give_up_requests(Instant::now());
        for (_, mut span) in std::mem::take(&mut self.spans) {
            span.gpu.or_untimed(Some(Untimed::Timeout));
            span.lacks_a_share = true;
            export(&mut span, &self.output, &mut self.freed);
        }
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.spans.shrink_to(1024);
    }

    fn update(&mut self, id: UniqueId, change: impl FnOnce(&mut Span)) {
        let Some((batch, seconds)) = self.advance(id, change) else { return };
        for (request, fraction) in batch.fractions() {
            // A share never completes a span's own GPU time, so this finishes no further batch.
            self.advance(request, |span| {
                span.shares += 1;
                span.share_seconds += seconds.unwrap_or(0.0) * fraction;
                span.lacks_a_share |= seconds.is_none();
            });
        }
    }

    /// If this completes the span's GPU time, it returns that and the requests that share it.
    fn advance(
        &mut self,
        id: UniqueId,
        change: impl FnOnce(&mut Span),
    ) -> Option<(Box<Requests>, Option<f64>)> {
        let (span, mut finished) = (self.spans.entry(id).or_default(), None);
        change(span);
        if let Some(closed) = span.closed.take_if(|closed| closed.entries == span.gpu.entries) {
            let gpu = span.gpu.or_untimed(closed.host.untimed);
            let seconds = gpu.seconds().ok().filter(|_| closed.host.is_on_a_stream);
            finished = closed.requests.map(|requests| (requests, seconds));
            self.recorder.finish(closed.host, gpu);
            span.shares_expected = Some(closed.shares);
            span.lacks_a_share |= closed.lacks_a_share;
        }
        let has_all_shares = span.shares_expected? == span.shares;
        if matches!(span.export, Export::Held(_)) {
            let mut waits = !has_all_shares && !span.lacks_a_share;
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
                    span.lacks_a_share = true;
                }
            }
            if !waits {
                if let Some(since) = span.waiting_for_share_since {
                    self.requests.remove(&(since, id));
                }
                export(span, &self.output, &mut self.freed);
            }
        }
        // A request that has gone without its share is remembered until its batches have finished.
        if has_all_shares && matches!(span.export, Export::Done) {
            self.spans.remove(&id);
        }
        finished
    }
}

/// Annotates the span and sends it on, if it is being held.
fn export(span: &mut Span, output: &Output, freed: &mut Freed) {
    let Export::Held(ended) = std::mem::replace(&mut span.export, Export::Done) else { return };
    let Ended { mut data, annotations, weight, processor, .. } = *ended;
    let share = (span.shares > 0 && !span.lacks_a_share).then_some(span.share_seconds);
    let child = annotations.write(&mut data, &span.gpu, share);
    output.send(data, annotations.source, child, processor);
    freed.spans += 1;
    freed.weight += weight;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::summary::Statistics;
    use crate::timing::message::HostTime;

    #[test]
    fn a_batch_and_its_request_are_counted_once_and_forgotten_in_any_order_of_their_news() {
        for seed in 0..200 {
            let recorder = Recorder::new(Statistics::new(0, None).into(), Arc::default(), None);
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
                    is_on_a_stream,
                    untimed: None,
                };
                let (shares, requests) = (requests.is_none().into(), requests.map(Box::new));
                Closed { host, entries, shares, lacks_a_share: false, requests, is_exported: true }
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
                        Ok(Measurement { seconds: 1.5, entered: now, ran: None }),
                        None,
                    ),
                }
            }
            let gpu = recorder.statistics.timer("batch", false).unwrap().gpu.unwrap();
            assert_eq!((gpu.count, gpu.total, spans.spans.len()), (1, 3.0, 0), "{news:?}");
        }
    }
}
