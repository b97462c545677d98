//! The sums that a verdict rests on. All times are in seconds.

use std::collections::HashMap;
use std::sync::Arc;

use crate::base::Throttle;

#[derive(Clone, Default)]
pub struct Evidence {
    pub steps: u64,
    /// Steps that overlapped another, or whose timeline was spoilt.
    pub steps_left_out: u64,
    pub seconds: f64,
    pub busy: f64,
    pub idle: f64,
    /// `None` is the time between steps.
    pub spans: HashMap<Option<Arc<str>>, Shares>,
    pub queue_delay: Mean,
    pub utilization: Mean,
    /// The time of the steps that a throttle reading covers, and of those that were throttled.
    pub watched: f64,
    pub throttled: f64,
    pub throttle: Throttle,
}

/// The time for which a timer was the innermost one.
#[derive(Clone, Copy, Default)]
pub struct Shares {
    /// On the host, while the GPU had no backlog.
    pub without_backlog: f64,
    /// On the host, until a backlog ended just before the span did.
    pub waiting: f64,
    pub on_device: f64,
}

#[derive(Clone, Copy, Default)]
pub struct Mean {
    count: u64,
    sum: f64,
}

impl Mean {
    pub fn add(&mut self, value: f64) {
        self.count += 1;
        self.sum += value;
    }

    pub fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

impl Evidence {
    pub fn shares(&mut self, name: Option<&Arc<str>>) -> &mut Shares {
        self.spans.entry(name.cloned()).or_default()
    }

    /// The timer with the most of something, and that as a fraction of the steps' time.
    pub fn most(&self, of: fn(&Shares) -> f64) -> (Option<&str>, f64) {
        let each = self.spans.iter().map(|(name, shares)| (name.as_deref(), of(shares)));
        let (name, seconds) = each.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        (name, seconds / self.seconds)
    }
}
