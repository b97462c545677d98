//! Whose a segment is, given the entries that were open in it.
//!
//! On each thread it is the innermost entry's. Events cannot tell which of two threads launched a
//! kernel, so what those entries disagree on is `(shared)`. We never guess a split.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashSet;
use smallvec::SmallVec;

use super::account::Account;
use super::labels::{Division, LabelScope, divide, divide_among_rivals};
use crate::analysis::NameId;

/// An entry, as far as the owners of a segment depend on it.
pub struct Holder {
    pub thread: usize,
    /// When the host recorded its start.
    pub entered: Instant,
    pub name: NameId,
    pub labels: Option<Arc<LabelScope>>,
    pub account: Arc<Account>,
    /// It did not begin during a pause.
    pub is_counted: bool,
}

/// The entries that may have launched a segment's work, as indices into those that were open.
pub struct Owners<'a> {
    open: &'a [Holder],
    pub rivals: SmallVec<[usize; 2]>,
    /// Whether several threads had entries open, rivals or not.
    pub has_several_threads: bool,
}

impl<'a> Owners<'a> {
    /// `open` is in the order of entering.
    pub fn among(open: &'a [Holder]) -> Self {
        let mut rivals = SmallVec::<[usize; 2]>::new();
        for (at, entry) in open.iter().enumerate().rev() {
            if rivals.iter().all(|&inner| open[inner].thread != entry.thread) {
                rivals.push(at);
            }
        }
        let has_several_threads = rivals.len() > 1;
        if has_several_threads {
            // An entry that only encloses another, or waits for its batch, is no rival.
            let mut waiting = HashSet::default();
            for account in rivals.iter().map(|&at| &open[at].account) {
                waiting.extend(account.outwards().skip(1).map(|ancestor| ancestor.span));
                account.visit_requests(|request| _ = waiting.insert(request));
            }
            let works = |at: &usize| !waiting.contains(&open[*at].account.span);
            if rivals.iter().any(works) {
                rivals.retain(|at| works(at));
            }
        }
        Self { open, rivals, has_several_threads }
    }

    fn all(&self) -> impl Iterator<Item = &'a Holder> + Clone {
        self.rivals.iter().map(|&at| &self.open[at])
    }

    /// The timer's name, if they agree on it.
    pub fn name(&self) -> Option<NameId> {
        let first = self.all().next()?.name;
        self.all().all(|rival| rival.name == first).then_some(first)
    }

    /// Whether the work was certainly launched inside some span of this name.
    pub fn are_all_inside(&self, name: NameId) -> bool {
        self.all().all(|rival| {
            let encloses = |outer: &Holder| {
                outer.thread == rival.thread
                    || rival.account.outwards().any(|own| own.span == outer.account.span)
            };
            self.open.iter().any(|outer| outer.name == name && encloses(outer))
        })
    }

    pub fn labels(&self) -> Division {
        divide_among_rivals(self.all().map(|rival| divide(rival.labels.as_deref())).collect())
    }

    /// Adds the segment to the cost of the innermost span that all the rivals are in. As with labels,
    /// one that works for no request is no rival to one that does. Returns false if they work for
    /// different requests, none of which then pays.
    pub fn charge(&self, seconds: f64) -> bool {
        let payer = |own: &Holder| own.account.payer().map(|payer| payer.span);
        let mut accounts = Vec::from_iter(self.all().map(|own| (&own.account, payer(own))));
        if let Some(payer) = accounts.iter().find_map(|&(_, payer)| payer) {
            accounts.retain(|(_, own)| own.is_some());
            if accounts.iter().any(|&(_, own)| own != Some(payer)) {
                return false;
            }
        }
        let has_all = |outer: &&Account| {
            accounts.iter().all(|(inner, _)| inner.outwards().any(|own| own.span == outer.span))
        };
        if let Some(common) = accounts.first().and_then(|(own, _)| own.outwards().find(has_all)) {
            common.add_seconds(self.name(), seconds);
        }
        true
    }
}
