//! The aggregator's record of each span, from the first news of it until it is finished.
//!
//! A span's close and the results of its entries come in any order. It is *timed* once it has them
//! all. A *request* then still waits for its shares of batches, and for the spans inside it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::inbox::{ClosedSpan, Inbox};
use super::outputs::Outputs;
use crate::base::{UniqueId, Untimed};
use crate::records::{FinishedEntry, GpuTime, Outcome};
use crate::usage::{Account, Holds, Location, Request, RequestCost, Settled, Work};

#[derive(Default)]
struct WaitingSpan {
    gpu: GpuTime,
    closed: Option<(Box<ClosedSpan>, Instant)>,
    is_timed: bool,
    /// When the first of its holds ended, and the last.
    holds_ended: Option<(Instant, Instant)>,
    request: Option<Box<Request>>,
}

pub struct WaitingSpans {
    /// They are boxed, since a table that has just grown is mostly empty.
    spans: HashMap<UniqueId, Box<WaitingSpan>>,
    /// The requests whose export waits only for their cost, by when they closed.
    requests: BTreeSet<(Instant, UniqueId)>,
    /// The requests that wait only for an estimate: they have a skipped span, and no span of that name
    /// has been timed yet.
    unestimated: BTreeSet<(Instant, UniqueId)>,
    /// How many names had an estimate when those requests were last looked at.
    names_estimated: usize,
    holds: Holds,
    inbox: Arc<Inbox>,
    outputs: Arc<Outputs>,
}

impl WaitingSpans {
    pub fn new(inbox: Arc<Inbox>, outputs: Arc<Outputs>) -> Self {
        let (spans, requests, unestimated, holds) = Default::default();
        Self { spans, requests, unestimated, names_estimated: 0, holds, inbox, outputs }
    }

    /// Notes when an entry had the GPU, for the waits of its own request and of others.
    pub fn add_work(&mut self, account: &Account, entry: &FinishedEntry) {
        let Outcome::Measured(time) = &entry.outcome else { return };
        let is_left = time.parts.is_enclosed && account.leave_work_to_parent();
        let timer = (account.span, entry.position.name, entry.position.depth);
        let location = Location::of(&time.device, time.lane);
        if (!is_left || account.is_child_of_a_request())
            && let Some(end) = self.holds.add(timer, location, &time.measurement)
        {
            let span = self.spans.entry(account.span).or_default();
            let (first, last) = span.holds_ended.unwrap_or((end, end));
            span.holds_ended = Some((first.min(end), last.max(end)));
        }
        if is_left {
            return;
        }
        account.add_work(&Work::of_entry(location, &time.measurement));
        // Work between a request's batches must join them before their gaps are compacted.
        if let Some(id) = account.request()
            && let Some(request) = self.spans.get_mut(&id).and_then(|span| span.request.as_mut())
        {
            account.take_work_up_to(id, |work| request.add_work(work));
        }
    }

    pub fn add_entry(&mut self, id: UniqueId, outcome: &Outcome) {
        self.spans.entry(id).or_default().gpu.add(outcome);
        self.advance(id);
    }

    pub fn add_closed(&mut self, span: Box<ClosedSpan>, now: Instant) {
        let id = span.id;
        self.spans.entry(id).or_default().closed = Some((span, now));
        self.advance(id);
    }

    fn request(&mut self, id: UniqueId) -> &mut Request {
        self.spans.entry(id).or_default().request.get_or_insert_default()
    }

    pub fn add_settled(&mut self, sums: Vec<Settled>) {
        for sum in sums {
            match sum {
                Settled::Request(sum) => {
                    let id = sum.span;
                    self.request(id).add_own(sum);
                    self.advance(id);
                }
                Settled::Batch(requests, sum) => {
                    for (id, fraction) in requests.fractions() {
                        self.request(id).add_share(&sum, fraction);
                        self.advance(id);
                    }
                }
            }
        }
    }

    /// Does whatever has become possible for the span.
    fn advance(&mut self, id: UniqueId) {
        let Some(span) = self.spans.get_mut(&id) else { return };
        let Some((closed, since)) = &mut span.closed else { return };
        if closed.entries != span.gpu.entries {
            return;
        }
        let (estimates, mut settled) = (&self.outputs.estimates, Vec::new());
        if !std::mem::replace(&mut span.is_timed, true) {
            let record = &mut closed.record;
            record.gpu = span.gpu.or_untimed(record.gpu.seconds().err()).clone();
            self.outputs.publish_timed(record);
            if let Some(((first, last), ids)) = span.holds_ended.zip(record.ids) {
                self.holds.set_ids(id, first..=last, ids);
            }
            let has_account = closed.awaits_own_cost();
            if has_account || closed.batching.is_in_a_batch() {
                span.request.get_or_insert_default().close(closed.batching, has_account);
            }
            settled = closed.close_account(estimates, &self.inbox);
        }
        let has_room = self.unestimated.len() < self.inbox.entries.limit;
        match &span.request {
            Some(request) if !request.is_complete() => self.wait_for_cost(id),
            Some(request) if has_room && request.lacks_an_estimate(estimates) => {
                self.unestimated.insert((*since, id));
            }
            _ => self.finish(id),
        }
        self.add_settled(settled);
    }

    /// Looks again at the requests that lack an estimate, if there is a new one.
    pub fn finish_newly_estimated(&mut self) {
        let names = self.outputs.estimates.name_count();
        if std::mem::replace(&mut self.names_estimated, names) != names {
            std::mem::take(&mut self.unestimated).into_iter().for_each(|(_, id)| self.advance(id));
        }
    }

    /// Finishes, with no cost, the requests that lack an estimate and closed at `cutoff` or earlier.
    pub fn finish_unestimated_since(&mut self, cutoff: Instant) {
        while let Some(&(since, id)) = self.unestimated.first().filter(|own| own.0 <= cutoff) {
            self.unestimated.remove(&(since, id));
            self.finish(id);
        }
    }

    /// The request stays until its cost is complete, but its export waits only within limits.
    fn wait_for_cost(&mut self, id: UniqueId) {
        let Some(WaitingSpan { closed: Some((closed, since)), request: Some(request), .. }) =
            self.spans.get(&id).map(Box::as_ref)
        else {
            return;
        };
        let limit = self.inbox.entries.limit;
        if closed.export.is_none() || request.lacks_a_share() {
            self.export(id);
        } else if self.requests.len() < limit || self.requests.contains(&(*since, id)) {
            self.requests.insert((*since, id));
        } else {
            let message = format_args!(
                "requests have no share of GPU time: {limit} are already waiting for their batches"
            );
            self.outputs.notices.once("batches", "overflow", message);
            self.export(id);
        }
    }

    /// Brings the span's record up to date, and sends its exported form on if that is still here.
    fn export(&mut self, id: UniqueId) {
        let Some(WaitingSpan { closed: Some((closed, since)), request, .. }) =
            self.spans.get_mut(&id).map(Box::as_mut)
        else {
            return;
        };
        self.requests.remove(&(*since, id));
        let Outputs { estimates, statistics, .. } = &*self.outputs;
        closed.record.request =
            request.as_ref().and_then(|own| own.cost(estimates, &statistics.rows)).map(Box::new);
        if let Some(export) = closed.export.take() {
            self.inbox.release(&export);
            let record = &mut closed.record;
            if let Some((cost, request)) = record.request.as_mut().zip(request.as_ref()) {
                let closed_at = record.created + Duration::from_secs_f64(record.host_seconds);
                cost.waits =
                    request.waits(record.created..closed_at, &self.holds, &statistics.rows);
            }
            let (outgoing, to) =
                export.finish(&closed.record.gpu, closed.record.request.as_deref());
            self.outputs.delivery.send_without_blocking(outgoing, to);
        }
    }

    fn finish(&mut self, id: UniqueId) {
        self.export(id);
        if let Some((closed, _)) = self.spans.remove(&id).and_then(|span| span.closed) {
            self.outputs.publish_complete(&closed.record);
        }
    }

    pub fn has_waiting_requests(&self) -> bool {
        !self.requests.is_empty() || !self.unestimated.is_empty()
    }

    /// Exports, with no share, the requests that closed at `cutoff` or earlier.
    pub fn export_requests_waiting_since(&mut self, cutoff: Instant) {
        while let Some(&(_, id)) = self.requests.first().filter(|(since, _)| *since <= cutoff) {
            self.export(id);
        }
        self.finish_unestimated_since(cutoff);
    }

    /// Finishes every span that has closed, and the requests among the `open` ones, whose costs it returns.
    pub fn finish_all(&mut self, open: Vec<ClosedSpan>) -> HashMap<UniqueId, RequestCost> {
        let (outputs, mut costs) = (self.outputs.clone(), HashMap::default());
        for span in &open {
            self.add_settled(span.close_account(&outputs.estimates, &self.inbox));
        }
        for ClosedSpan { id, mut record, batching, .. } in open {
            let Some(mut request) = self.spans.remove(&id).and_then(|span| span.request) else {
                continue;
            };
            request.cut_short(batching);
            if let Some(cost) = request.cost(&outputs.estimates, &outputs.statistics.rows) {
                record.request = Some(Box::new(cost.clone()));
                outputs.publish_complete(&record);
                costs.insert(id, cost);
            }
        }
        for span in self.spans.values_mut().filter(|span| !span.is_timed) {
            if let Some((closed, _)) = &mut span.closed {
                closed.record.gpu.or_untimed(Some(Untimed::Timeout));
                self.outputs.publish_timed(&mut closed.record);
            }
        }
        Vec::from_iter(self.spans.keys().copied()).into_iter().for_each(|id| self.finish(id));
        (self.requests, self.unestimated) = Default::default();
        costs
    }

    pub fn shrink(&mut self) {
        self.spans.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use opentelemetry::trace::SpanContext;

    use super::*;
    use crate::export::spans::{Annotations, Outgoing, PendingExport, SpanQueue};
    use crate::records::{Consumer, FinishedSpan};
    use crate::stats::Statistics;
    use crate::usage::Batching;

    /// The names of the finished spans with their entries and whether they had a cost, and how many
    /// spans were exported.
    #[derive(Default)]
    struct Seen(Mutex<Vec<(String, u64, bool)>>, Mutex<usize>);

    impl Consumer for Seen {
        fn take_complete_span(&self, span: &FinishedSpan) {
            self.0.lock().unwrap().push((
                span.row.name.to_string(),
                span.gpu.entries,
                span.request.is_some(),
            ));
        }
    }

    impl SpanQueue for Seen {
        fn push(&self, _: Outgoing) {
            *self.1.lock().unwrap() += 1;
        }
    }

    /// Returns a batch with two entries, and its one request.
    fn set_up(seen: &Arc<Seen>) -> (WaitingSpans, [Box<ClosedSpan>; 2]) {
        let outputs =
            Outputs::new(vec![seen.clone()], Statistics::new(0, None).into(), Arc::default());
        let spans = WaitingSpans::new(Arc::new(Inbox::new(1)), Arc::new(outputs));
        let closed = |name, entries, batching| {
            let record = FinishedSpan {
                row: spans.outputs.statistics.rows.named(name),
                generation: None,
                created: Instant::now(),
                host_seconds: 0.0,
                ids: None,
                is_slowed: false,
                self_seconds: 0.0,
                timing_cost: 0.0,
                adopted: None,
                calls: Default::default(),
                memory: None,
                step: None,
                labels: None,
                is_on_a_stream: entries > 0,
                gpu: GpuTime::default(),
                request: None,
                is_unfinished: false,
                was_exported_early: false,
            };
            let export = PendingExport::of_child(
                SpanContext::NONE,
                name.into(),
                Annotations::default(),
                seen.clone(),
            );
            assert!(spans.inbox.admit(&export));
            let (id, account, export) = (UniqueId::next(), None, Some(export));
            let (is_sampled, is_covered) = (false, false);
            Box::new(ClosedSpan {
                id,
                record,
                entries,
                batching,
                account,
                is_sampled,
                is_covered,
                export,
            })
        };
        let request = closed("request", 0, Batching { shares: 1, ..Batching::default() });
        let mut batch = closed("batch", 2, Batching { requests: Some(1), ..Batching::default() });
        batch.account.insert(Account::open(batch.id, None, false)).add_request(Some(request.id), 1);
        (spans, [batch, request])
    }

    const ANSWER: Outcome = Outcome::Unanswered(Untimed::DeviceError);

    #[test]
    fn a_batch_and_its_request_are_counted_once_and_forgotten_in_any_order_of_their_news() {
        for seed in 0..200 {
            let seen = Arc::default();
            let (mut spans, [batch, request]) = set_up(&seen);
            let (id, mut news) = (batch.id, [Some(batch), Some(request), None, None]);
            fastrand::Rng::with_seed(seed).shuffle(&mut news);
            for closed in news {
                match closed {
                    Some(closed) => spans.add_closed(closed, Instant::now()),
                    None => spans.add_entry(id, &ANSWER),
                }
            }
            let expected = [("batch".into(), 2, false), ("request".into(), 0, true)];
            assert_eq!(*seen.0.lock().unwrap(), expected, "seed {seed}");
            assert_eq!((*seen.1.lock().unwrap(), spans.spans.len()), (2, 0), "seed {seed}");
        }
    }

    #[test]
    fn a_request_is_exported_when_its_time_is_up_and_finished_when_its_batch_is() {
        let (seen, closed_at) = (Arc::default(), Instant::now() + Duration::from_secs(3600));
        let (mut spans, [batch, request]) = set_up(&seen);
        let counts = || (*seen.1.lock().unwrap(), seen.0.lock().unwrap().len());
        spans.add_closed(request, closed_at);
        spans.export_requests_waiting_since(closed_at - Duration::from_nanos(1));
        assert_eq!(counts(), (0, 0));
        spans.export_requests_waiting_since(closed_at);
        assert_eq!(counts(), (1, 0));
        (0..2).for_each(|_| spans.add_entry(batch.id, &ANSWER));
        spans.add_closed(batch, closed_at);
        assert_eq!(counts(), (2, 2));
    }
}
