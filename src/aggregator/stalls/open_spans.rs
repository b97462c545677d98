//! Whether a span that stays open on a quiet stream deserves a warning, and whether an alert.
//!
//! Such a span has no end mark yet, so the marks cannot tell a hung kernel from a host that is busy
//! with something else. `Builder::stall_after` has the rules.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::lane_watch::{LaneWatch, Marks};
use crate::analysis::{NameId, Utilization, WaitHint};
use crate::base::UniqueId;
use crate::stats::Statistics;

/// A kernel that hangs keeps its card's utilisation at 100%, so a card below this has none.
const BUSY: f64 = 0.5;
/// With no sample for this many seconds, NVML says nothing of a card.
const SAMPLE_VALID_FOR: f64 = 5.0;

pub struct OpenSpanRules {
    /// The longest that the host has been inside a GPU span of each name.
    longest: HashMap<NameId, Duration>,
    statistics: Arc<Statistics>,
}

fn is_collective(name: NameId, names: &[Arc<str>]) -> bool {
    WaitHint::of(&names[name.index()]) == WaitHint::Collective
}

impl OpenSpanRules {
    pub fn new(statistics: Arc<Statistics>) -> Self {
        Self { longest: HashMap::default(), statistics }
    }

    pub fn note_length(&mut self, name: NameId, length: Duration) {
        let longest = self.longest.entry(name).or_default();
        *longest = length.max(*longest);
    }

    /// It is `None` if no span of that name has ended yet.
    fn is_overdue(&self, name: NameId, after: Duration) -> Option<bool> {
        self.longest.get(&name).map(|&longest| after > 2 * longest)
    }

    /// Whether the `open` entries are work that ends, and not a span around a whole run or a wait for
    /// requests, under which an idle stream is ordinary.
    pub fn should_have_ended(
        &self,
        innermost: Marks,
        open: &[(UniqueId, Marks)],
        quiet: Duration,
        names: &[Arc<str>],
    ) -> bool {
        let is_overdue = |name| self.is_overdue(name, quiet) == Some(true);
        let is_bounded = |Marks { position, .. }: &Marks| {
            position.has_own_stream && (position.step.is_some() || is_overdue(position.name))
        };
        let own = &innermost.position;
        // A lone server's `recv` waits for a request, and not for another rank.
        let may_be_collective =
            own.has_own_stream || own.step.is_some() || self.statistics.rank.is_some();
        may_be_collective && is_collective(own.name, names)
            || own.step.is_some() && is_overdue(own.name)
            || open.iter().any(|(_, entry)| entry.exited.is_none() && is_bounded(entry))
    }

    /// Whether an entry that should have ended is more than slow, as a checkpoint's may be.
    pub fn is_hung(&self, innermost: Marks, stream: &LaneWatch, names: &[Arc<str>]) -> bool {
        let own = &innermost.position;
        let mut spans = own.enclosing().iter().chain([&own.name]);
        spans.any(|&name| is_collective(name, names))
            || self.is_overdue(own.name, innermost.entered.elapsed()) != Some(false)
                && self.may_be_busy(stream)
    }

    /// Whether the stream's card has had work since the stream went quiet, or NVML does not say.
    fn may_be_busy(&self, stream: &LaneWatch) -> bool {
        let now = self.statistics.clock.wall_time();
        let sample = stream.label.device().and_then(|own| self.statistics.latest_utilization(own));
        match sample {
            Some(sample) if now - sample.period.end < SAMPLE_VALID_FOR => {
                let quiet_since = now - stream.quiet.as_secs_f64();
                sample.fraction >= BUSY && sample.period.start - Utilization::LAG > quiet_since
            }
            // The first sample may be on its way.
            _ => now >= SAMPLE_VALID_FOR,
        }
    }
}
