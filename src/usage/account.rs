//! The GPU time of one span and of those inside it, on its way to whoever pays.
//!
//! Every span with GPU work in it has an account, which points to its parent's. A span may join a
//! batch, and so become a request, after its prefill has closed. So each sum goes up one span at a
//! time, once that span and all those inside it are timed, until it reaches a request or a batch.
//! The times of the work go up with it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::batch::Requests;
use super::cost::{Cost, Estimates, Missing};
use super::work::Work;
use crate::analysis::NameId;
use crate::base::{UniqueId, lock};

/// Some programs chain spans without end, so a search of a span's ancestors stops after so many.
const ANCESTORS_SEARCHED: usize = 64;

pub struct Account {
    pub span: UniqueId,
    /// How many of its span's entries have exited, and wait for the device.
    pub unanswered: AtomicUsize,
    parent: Option<Arc<Account>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cost: Cost,
    work: Work,
    /// Some of its work was given straight to a span further out, before it could pay for itself.
    lacks_work: bool,
    is_request: bool,
    /// Only a batch has these.
    requests: Option<Box<Requests>>,
    /// This is there once its span is timed.
    own: Option<OwnTime>,
    unsettled_children: usize,
}

/// What is known of a span once it has closed and been timed.
#[derive(Clone, Copy, Default)]
pub struct OwnTime {
    pub name: NameId,
    pub is_on_a_stream: bool,
    /// Only some spans were being timed, so its cost may have to stand for others'.
    pub is_sampled: bool,
    pub is_skipped: bool,
    /// Some of its time on a stream is in no account at all.
    pub missing: Option<Missing>,
    /// It is still open at shutdown, so it has only a part of its time.
    pub is_unfinished: bool,
    pub ran: Option<(SystemTime, SystemTime)>,
}

/// A sum that has reached those who pay it.
pub enum Settled {
    Request(Sum),
    Batch(Box<Requests>, Sum),
}

pub struct Sum {
    pub span: UniqueId,
    pub cost: Cost,
    pub work: Work,
    pub ran: Option<(SystemTime, SystemTime)>,
}

impl Account {
    pub fn open(span: UniqueId, parent: Option<Arc<Self>>, is_request: bool) -> Arc<Self> {
        // The parent may have closed on another thread just now.
        let parent = parent.filter(|parent| {
            let mut state = lock(&parent.state);
            let is_open = state.own.is_none();
            state.unsettled_children += usize::from(is_open);
            is_open
        });
        let state = Mutex::new(State { is_request, ..State::default() });
        Arc::new(Self { span, unanswered: 0.into(), parent, state })
    }

    pub fn become_request(&self) {
        lock(&self.state).is_request = true;
    }

    pub fn become_batch(&self) {
        lock(&self.state).requests.get_or_insert_default();
    }

    /// Returns whether the request is listed, and so will get its part.
    pub fn add_request(&self, request: Option<UniqueId>, weight: u64) -> bool {
        lock(&self.state).requests.get_or_insert_default().add(request, weight)
    }

    /// Whether its sum will come as a [`Settled::Request`]. A batch's own requests pay for it instead.
    pub fn is_request(&self) -> bool {
        let state = lock(&self.state);
        state.is_request && state.requests.is_none()
    }

    pub fn add_seconds(&self, name: Option<NameId>, seconds: f64) {
        lock(&self.state).cost.add_seconds(name, seconds);
    }

    pub fn add_work(&self, work: &Work) {
        lock(&self.state).work.add(work);
    }

    pub(super) fn mark_work_incomplete(&self) {
        lock(&self.state).work.is_incomplete = true;
    }

    /// Call this for an entry inside one of its parent's, whose work covers its own. Returns false for a
    /// request or a batch, which needs its own work to find its waits.
    pub fn leave_work_to_parent(&self) -> bool {
        let mut state = lock(&self.state);
        let is_left = !state.is_a_payer();
        state.lacks_work |= is_left;
        is_left
    }

    /// The request that pays for it as things stand, unless a batch is nearer.
    pub fn request(&self) -> Option<UniqueId> {
        self.payer().filter(|own| own.is_request()).map(|own| own.span)
    }

    /// Takes the work that is on its way from here to the span `outer`, before those between close.
    pub fn take_work_up_to(&self, outer: UniqueId, mut take: impl FnMut(&Work)) {
        for own in self.outwards() {
            let mut state = lock(&own.state);
            take(&std::mem::take(&mut state.work));
            if own.span == outer {
                break;
            }
            state.lacks_work = true;
        }
    }

    /// This account and then its ancestors'.
    pub(super) fn outwards(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::successors(Some(self), |own| own.parent.as_deref()).take(ANCESTORS_SEARCHED)
    }

    /// Whether its sum stops here, as that of a request or a batch does.
    pub fn is_a_payer(&self) -> bool {
        lock(&self.state).is_a_payer()
    }

    pub fn is_child_of_a_request(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.is_request())
    }

    pub(super) fn is_child_of(&self, other: &Self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.span == other.span)
    }

    /// The nearest request or batch, as things stand.
    pub(super) fn payer(&self) -> Option<&Self> {
        self.outwards().find(|own| own.is_a_payer())
    }

    /// Gives `visit` each request of the batches that this span is in.
    pub(super) fn visit_requests(&self, mut visit: impl FnMut(UniqueId)) {
        for own in self.outwards() {
            let state = lock(&own.state);
            state.requests.iter().flat_map(|all| all.fractions()).for_each(|(id, _)| visit(id));
        }
    }

    /// Says that the span is timed, and returns the sums that this completes. Only the first call does
    /// anything.
    pub fn close(&self, own: OwnTime, estimates: &Estimates) -> Vec<Settled> {
        let (mut settled, mut account, mut state) = (Vec::new(), self, lock(&self.state));
        if state.own.is_some() {
            return settled;
        }
        state.own = Some(own);
        while let Some(own) = state.own.filter(|_| state.unsettled_children == 0) {
            let mut cost = state.take_cost(own, estimates);
            let mut work = state.take_work(&cost);
            let mut sum = |work| Sum {
                span: account.span,
                cost: std::mem::take(&mut cost),
                work,
                ran: own.ran,
            };
            match state.requests.take() {
                Some(_) if own.is_unfinished => cost = Cost::default(),
                Some(all) => {
                    let work = std::mem::take(&mut work).into_batch(own.name);
                    settled.push(Settled::Batch(all, sum(work)))
                }
                // A request around this one does not pay for this work, but is not waiting during it.
                None if state.is_request => settled.push(Settled::Request(sum(work.clone()))),
                None => {}
            }
            drop(state);
            let Some(parent) = &account.parent else { break };
            (account, state) = (parent, lock(&parent.state));
            state.cost.add_fraction(&cost, 1.0);
            state.work.add(&work);
            state.unsettled_children -= 1;
        }
        settled
    }
}

impl State {
    fn is_a_payer(&self) -> bool {
        self.is_request || self.requests.is_some()
    }

    fn take_work(&mut self, cost: &Cost) -> Work {
        self.work.is_incomplete |= cost.total().is_none() || self.is_a_payer() && self.lacks_work;
        std::mem::take(&mut self.work)
    }

    /// A batch or a GPU span is one part of a request's cost, whatever is inside it.
    fn take_cost(&mut self, own: OwnTime, estimates: &Estimates) -> Cost {
        let (mut cost, is_batch) = (std::mem::take(&mut self.cost), self.requests.is_some());
        let has_no_gpu_span = is_batch && !own.is_on_a_stream && cost.is_empty();
        cost.mark_incomplete(own.missing.max(has_no_gpu_span.then_some(Missing::Untimed)));
        if own.is_skipped {
            cost.add_skipped(own.name, 1.0);
        }
        if !own.is_on_a_stream && !is_batch {
            return cost;
        }
        if let Some(seconds) = cost.total().filter(|_| own.is_sampled) {
            estimates.add(own.name, seconds);
        }
        cost.into_one_part(own.name)
    }
}

impl Drop for Account {
    /// Dropping a long chain of parents by recursion would overflow the stack.
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut parent) = next.and_then(Arc::into_inner) {
            next = parent.parent.take();
        }
    }
}

#[test]
fn each_second_reaches_the_nearest_request_whichever_span_is_timed_last() {
    let [prefill, copy, vision] = [0, 1, 2].map(NameId::new);
    for seed in 0..50 {
        let open = |parent: Option<&Arc<Account>>, is_request| {
            Account::open(UniqueId::next(), parent.cloned(), is_request)
        };
        let outer = open(None, true);
        let request = open(Some(&outer), false);
        let handler = open(Some(&request), false);
        let of_prefill = open(Some(&handler), false);
        let mut spans = vec![
            (open(Some(&of_prefill), false), Some((copy, 1.0))),
            (open(Some(&request), false), Some((vision, 2.0))),
            (open(Some(&outer), false), Some((vision, 32.0))),
            (of_prefill, Some((prefill, 8.0))),
            (handler, None),
            (request.clone(), None),
            (outer, None),
        ];
        request.become_request();
        fastrand::Rng::with_seed(seed).shuffle(&mut spans);
        let settled = spans.into_iter().flat_map(|(account, time)| {
            time.inspect(|&(name, seconds)| account.add_seconds(Some(name), seconds));
            let (name, is_on_a_stream) = (time.unwrap_or_default().0, time.is_some());
            account.close(
                OwnTime { name, is_on_a_stream, ..OwnTime::default() },
                &Estimates::default(),
            )
        });
        let [Settled::Request(Sum { cost: inner, .. }), Settled::Request(Sum { cost: outer, .. })] =
            &Vec::from_iter(settled)[..]
        else {
            panic!("seed {seed}")
        };
        assert_eq!([inner.total(), outer.total()], [Some(11.0), Some(32.0)]);
        assert!(inner.parts().len() == 2 && inner.parts().contains(&(prefill, 9.0)));
    }
}
