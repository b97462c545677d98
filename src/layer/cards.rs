//! Follows a span that inherits its stream to the card on which its thread really works.
//!
//! A model on two cards has one GPU span around it, whose stream all its layers inherit. Which card a
//! layer used shows only at its exit, in the thread's current context, and its start has been recorded
//! by then. So we remember the card of each call site, and time the next call there.

use std::hash::BuildHasher;
use std::sync::{Arc, RwLock};

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::analysis::NameId;
use crate::base::{read, write};
use crate::device::{DeviceStream, has_had_several_devices, only_stream_on};

/// When so many sites are known, all are forgotten and learnt again.
const MAX_SITES: usize = 65_536;
/// Only this many entries inside one span are told apart by position. Under a span that lasts for the
/// whole run, no position would ever come again.
const MAX_SIBLINGS: u32 = 1024;

/// What makes an entry the same one in the model's next call.
#[derive(Clone, Copy)]
pub struct Site {
    /// A hash of the stored span, or else of the names and positions of the entries that lead to it.
    exact: Option<u64>,
    /// A hash of the timer's name, which is looked up while the exact key has no card yet.
    by_name: u64,
}

impl Site {
    /// `card` has the stream that the entry names or inherits. It is part of the keys, since threads may
    /// each run the model on a card of their own. `outer` is the enclosing site and the position in it.
    pub fn new(
        card: usize,
        name: NameId,
        outer: Option<(Self, u32)>,
        stored: Option<usize>,
    ) -> Self {
        let hasher = FixedState::default();
        let by_name = hasher.hash_one((card, name));
        let exact = match (stored, outer) {
            (Some(stored), _) => Some(hasher.hash_one((by_name, stored))),
            (None, None) => Some(by_name),
            (None, Some((outer, sibling))) => (outer.exact.filter(|_| sibling < MAX_SIBLINGS))
                .map(|outer| hasher.hash_one((by_name, outer, sibling))),
        };
        Self { exact, by_name }
    }
}

/// The card on which each site worked last.
#[derive(Default)]
pub struct Cards(RwLock<HashMap<u64, usize>>);

impl Cards {
    /// The stream to time an entry on, if that is not the one that it has `inherited`.
    pub fn follow(&self, site: Site, inherited: &DeviceStream) -> Option<Arc<DeviceStream>> {
        let known = read(&self.0);
        let card = *site.exact.iter().chain([&site.by_name]).find_map(|key| known.get(key))?;
        drop(known);
        (card != inherited.label.device()?.number()).then(|| only_stream_on(card))?
    }

    /// Call this at the exit of an entry that was timed on `stream` without naming it. Returns the card
    /// on which it really worked, if that is another.
    ///
    /// A span that calls nothing leaves the context as it found it. So a `leftover` card, which the thread
    /// had from its earlier work, is no evidence against a site that is known to work on `stream`'s.
    pub fn check(
        &self,
        site: Option<Site>,
        stream: &DeviceStream,
        leftover: Option<usize>,
    ) -> Option<usize> {
        let (other, own) = (stream.other_current_device(), stream.label.device()?.number());
        let is_known_here = || {
            site.and_then(|site| site.exact)
                .is_some_and(|key| read(&self.0).get(&key) == Some(&own))
        };
        if other.is_some() && other == leftover && is_known_here() {
            return None;
        }
        let card = other.unwrap_or(own);
        let keys = site.into_iter().flat_map(|site| site.exact.into_iter().chain([site.by_name]));
        for key in keys {
            if read(&self.0).get(&key) != Some(&card) {
                let mut known = write(&self.0);
                if known.len() >= MAX_SITES {
                    known.clear();
                }
                known.insert(key, card);
            }
        }
        other
    }
}

/// The card of `stream`, if there is another that its spans could be followed to.
pub fn card_among_several(stream: &DeviceStream) -> Option<usize> {
    stream.label.device().filter(|_| has_had_several_devices()).map(|device| device.number())
}
