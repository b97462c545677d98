//! Turns entries into the edges of each thread and stream, in the order in which they happened.

use std::num::NonZeroU32;
use std::ops::Range;

use super::intervals::Interval;
use super::records::{Entry, Lane};
use crate::analysis::names::NameId;
use crate::device::Measurement;

/// The error of a device time on the host's clock.
pub const PLACEMENT_ERROR: f64 = Measurement::ANCHOR_ERROR.as_secs_f64();
/// The edges of an ordinary weighing take less than this. Those after a stall may take 40 MiB.
const ORDINARY_BYTES: usize = 2 << 20;

/// The start or the end of an entry, on one lane. The time from the edge before it on that lane is
/// called its *piece*.
#[derive(Clone, Copy)]
pub struct Edge {
    pub lane: Lane,
    /// When the lane reached it, and when the host recorded it. On a thread the two are the same.
    pub at: f64,
    pub recorded: f64,
    pub name: NameId,
    pub is_end: bool,
    /// The innermost entry during its piece, and the card of that entry if it is on a stream.
    pub inside: Option<NameId>,
    pub card: Option<u32>,
    pub sample: Option<Sample>,
    /// The index of the same edge on its thread.
    pub on_thread: usize,
    entry: usize,
}

/// Says that an entry is one of `one_in` adopted calls, and where the time of the others goes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sample {
    pub one_in: NonZeroU32,
    /// The innermost entry around it that is no sample.
    pub around: Option<NameId>,
    pub is_on_loop: bool,
}

impl Edge {
    pub fn is_idle_worker(&self) -> bool {
        self.inside.is_none() && matches!(self.lane, Lane::Thread(_))
    }

    pub fn is_on_stream(&self) -> bool {
        matches!(self.lane, Lane::Stream(_))
    }

    /// Whether its stream certainly had other work to do when it was recorded.
    pub fn is_late(&self) -> bool {
        self.at > self.recorded + PLACEMENT_ERROR
    }
}

/// All edges, sorted by lane and then by time.
pub struct Lanes {
    pub edges: Vec<Edge>,
}

impl Lanes {
    /// The entries of `loop_threads`, which is sorted, go to the loop's lane.
    pub fn new(entries: &[&Entry], loop_threads: &[usize]) -> Self {
        let mut edges = Vec::with_capacity(entries.len() * 4);
        for (index, entry) in entries.iter().enumerate() {
            let thread = match entry.thread {
                Lane::Thread(thread) if loop_threads.binary_search(&thread).is_ok() => Lane::Loop,
                other => other,
            };
            edges.extend(both_edges(index, entry, thread, &entry.host));
        }
        for (index, entry) in entries.iter().enumerate() {
            if let Some(device) = &entry.device {
                edges.extend(both_edges(index, entry, Lane::Stream(device.stream), &device.ran));
            }
        }
        // A stream reaches its marks in the order in which they were recorded.
        // A stable sort would need no last key, but at least half as much memory again.
        edges.sort_unstable_by(|a, b| {
            (a.lane.cmp(&b.lane).then_with(|| a.recorded.total_cmp(&b.recorded)))
                .then_with(|| (a.entry, a.is_end).cmp(&(b.entry, b.is_end)))
        });

        // Threads are sorted before streams, so a stream's edges find theirs listed here.
        let (mut on_thread, mut index) = (vec![[0; 2]; entries.len()], 0);
        for lane in edges.chunk_by_mut(|a, b| a.lane == b.lane) {
            find_innermost(lane, entries);
            for edge in lane {
                let listed = &mut on_thread[edge.entry][usize::from(edge.is_end)];
                if !edge.is_on_stream() {
                    *listed = index;
                }
                (edge.on_thread, index) = (*listed, index + 1);
            }
        }
        Self { edges }
    }

    /// The edge before the one at `index`, on the same lane.
    pub fn before(&self, index: usize) -> Option<&Edge> {
        self.edges.get(index.checked_sub(1)?).filter(|edge| edge.lane == self.edges[index].lane)
    }

    pub fn after(&self, index: usize) -> Option<&Edge> {
        self.edges.get(index + 1).filter(|edge| edge.lane == self.edges[index].lane)
    }

    pub fn indices_of(&self, lane: Lane) -> Range<usize> {
        let first = self.edges.partition_point(|edge| edge.lane < lane);
        first..self.edges.partition_point(|edge| edge.lane <= lane)
    }

    /// The index of the first edge that `lane` reached after `moment`, or the one past its last.
    pub fn first_after(&self, lane: Lane, moment: f64) -> usize {
        self.edges.partition_point(|edge| (edge.lane, edge.at) <= (lane, moment))
    }

    /// The part of its piece for which the lane of the edge at `index` was certainly taken up. A
    /// stream may have been idle until the edge was recorded.
    pub fn occupied(&self, index: usize) -> Interval {
        let edge = &self.edges[index];
        let before = self.before(index).map_or(f64::NEG_INFINITY, |before| before.at);
        (if edge.is_on_stream() { before.max(edge.recorded) } else { before })..edge.at
    }
}

impl Drop for Lanes {
    /// Once glibc has freed a large block, it lets every thread's arena keep twice that much, which
    /// no trim gives back. A block that is shrunk first goes back to the system without that effect.
    fn drop(&mut self) {
        self.edges.clear();
        self.edges.shrink_to(ORDINARY_BYTES / size_of::<Edge>());
    }
}

fn both_edges(index: usize, entry: &Entry, lane: Lane, reached: &Interval) -> [Edge; 2] {
    let edge = |at, recorded, is_end| Edge {
        lane,
        at,
        recorded,
        name: entry.name,
        is_end,
        inside: None,
        card: None,
        sample: None,
        on_thread: 0,
        entry: index,
    };
    [edge(reached.start, entry.host.start, false), edge(reached.end, entry.host.end, true)]
}

/// Also keeps the lane's times in order, which the errors of two anchors could reverse.
fn find_innermost(lane: &mut [Edge], entries: &[&Entry]) {
    // Of two futures that are awaited together, the step waits for the one that ends last.
    // Depths on different threads say nothing of each other, so a stream is in the latest entry.
    let is_stream = lane[0].is_on_stream();
    let order = |&index: &usize| {
        let Entry { depth, host, .. } = entries[index];
        (is_stream.then_some(host.start.to_bits()), *depth, host.end.to_bits(), index)
    };
    let (mut open, mut now) = (Vec::<usize>::new(), f64::NEG_INFINITY);
    for edge in lane {
        now = now.max(edge.at);
        edge.at = now;
        if let Some(&innermost) = open.last() {
            let innermost: &Entry = entries[innermost];
            edge.inside = Some(innermost.name);
            edge.card = innermost.device.as_ref().map(|device| device.ordinal as u32);
            edge.sample = innermost.sampled_one_in.map(|one_in| {
                let mut outwards = open.iter().rev().map(|&index| entries[index]);
                let around = outwards.find(|outer| outer.sampled_one_in.is_none());
                let is_on_loop = edge.lane == Lane::Loop;
                Sample { one_in, around: around.map(|outer| outer.name), is_on_loop }
            });
        }
        match open.binary_search_by_key(&order(&edge.entry), order) {
            Ok(position) => _ = open.remove(position),
            Err(position) => open.insert(position, edge.entry),
        }
    }
}
