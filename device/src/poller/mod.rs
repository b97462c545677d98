//! Reads the events of one CUDA context, on a thread of its own.
//!
//! `thread` takes the aggregator's commands, and `pending` keeps their marks in the order of each
//! stream. `reader` measures an entry that has finished, and places it on the host's clock by
//! `anchors` or, failing those, by `brackets`. `overdue` watches marks that were given up, and
//! `pollers` lists the pollers of all contexts.

mod anchors;
pub mod brackets;
mod distances;
mod overdue;
mod pending;
pub mod pollers;
mod reader;
pub mod thread;
