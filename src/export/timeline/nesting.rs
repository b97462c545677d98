//! Keeps the slices of one track nested, since Perfetto drops those that cross.
//!
//! They cross when spans exit out of order, and by microseconds when a device slice is placed by
//! another anchor than its neighbour.

use std::collections::VecDeque;
use std::ops::Range;

/// A parent is stretched around only this many of its latest children.
const REMEMBERED: usize = 4096;

/// The slices that have no parent yet, each with when the host entered it.
#[derive(Default)]
pub struct Nesting(VecDeque<(u64, Range<u64>)>);

impl Nesting {
    /// Stretches `slice` around its children, and starts it after the sibling before it.
    pub fn fit(&mut self, entered: u64, mut slice: Range<u64>) -> Range<u64> {
        let siblings = self.0.iter().rposition(|(theirs, _)| *theirs < entered);
        for (_, child) in self.0.drain(siblings.map_or(0, |last| last + 1)..) {
            // Of two equal slices, Perfetto takes the first for the parent.
            slice = slice.start.min(child.start)..slice.end.max(child.end + 1);
        }
        let start = self.0.back().map_or(slice.start, |(_, before)| slice.start.max(before.end));
        let slice = start..slice.end.max(start);
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back((entered, slice.clone()));
        slice
    }
}
