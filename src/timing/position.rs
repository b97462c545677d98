//! Where in the program an entry was made, in a form that is cheap to send with every entry.

use crate::analysis::{Lane, NameId};

/// A report names at most this many spans around an entry: the innermost ones.
pub const ENCLOSING_KEPT: usize = 8;

#[derive(Clone, Copy)]
pub struct Position {
    pub name: NameId,
    /// The [number](crate::base::thread_number) of its thread, and whether that was running a step.
    pub thread: usize,
    pub is_in_loop: bool,
    /// How many spans its thread was inside already.
    pub depth: u16,
    /// The innermost of those come first, and only as many as `depth` mean anything.
    pub enclosing: [NameId; ENCLOSING_KEPT],
    pub step: Option<i64>,
    /// The span has a `gpu.stream` field, and did not just inherit the stream.
    pub has_own_stream: bool,
}

impl Position {
    pub fn lane(&self) -> Lane {
        if self.is_in_loop { Lane::Loop } else { Lane::Thread(self.thread) }
    }

    /// The spans around it, the innermost first.
    pub fn enclosing(&self) -> &[NameId] {
        &self.enclosing[..ENCLOSING_KEPT.min(self.depth.into())]
    }

    /// Its depth for the verdict. A future's time between its polls comes just below this, and the
    /// step itself at 0.
    pub fn verdict_depth(depth: u16) -> u16 {
        depth.saturating_add(1).saturating_mul(2)
    }
}
