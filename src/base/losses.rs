//! Counts of what was never exported, by reason.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy)]
pub enum Loss {
    QueueFull,
    Rejected,
    Unreachable,
    Shutdown,
}

impl Loss {
    pub const ALL: [Self; 4] = [Self::QueueFull, Self::Rejected, Self::Unreachable, Self::Shutdown];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::QueueFull => "queue_full",
            Self::Rejected => "rejected",
            Self::Unreachable => "unreachable",
            Self::Shutdown => "shutdown",
        }
    }
}

#[derive(Default)]
pub struct Losses([AtomicU64; Loss::ALL.len()]);

impl Losses {
    pub fn add(&self, loss: Loss, count: u64) {
        self.0[loss as usize].fetch_add(count, Ordering::Relaxed);
    }

    pub fn of(&self, loss: Loss) -> u64 {
        self.0[loss as usize].load(Ordering::Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|count| count.load(Ordering::Relaxed)).sum()
    }
}
