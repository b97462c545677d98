//! Brings the ranks' states to rank 0, through the job's MPI.

use std::fmt;
use std::mem::ManuallyDrop;
use std::time::Duration;

use mpi::topology::{Communicator, SimpleCommunicator};

use crate::analysis::{Job, Merger};
use crate::base::Deadline;
use crate::setup::Handle;
use crate::sys::mpi::Transfer;

/// Gathers a [`Job`] on rank 0, with the `mpi` feature.
///
/// It sends single messages, because a collective would wait for ever for a rank that hangs.
///
/// ```no_run
/// use tracing_gpu::{Merger, MpiGather, mpi};
///
/// let (universe, telemetry) = (mpi::initialize().unwrap(), tracing_gpu::init()?);
/// let mut gather = MpiGather::new(&universe.world());
/// // …train, and now and then, on every rank:
/// if let Some(job) = gather.merge(&telemetry, Merger::new(), std::time::Duration::from_secs(10)) {
///     println!("{job}");
/// }
/// # Ok::<(), tracing_gpu::Error>(())
/// ```
pub struct MpiGather {
    /// Never freed: that is a collective, and an error once MPI has been finalised.
    communicator: ManuallyDrop<SimpleCommunicator>,
    /// Each message starts with it, so that a late one is not taken for the next.
    round: u64,
    /// With the rank at the other end.
    transfers: Vec<(i32, Transfer)>,
}

impl MpiGather {
    /// Duplicates `world`, so that our messages never meet yours. That is a collective: call it
    /// once on every rank, at the start.
    pub fn new(world: &impl Communicator) -> Self {
        Self { communicator: ManuallyDrop::new(world.duplicate()), round: 0, transfers: Vec::new() }
    }

    /// Call it on every rank. Rank 0 adds to `merger` the states that arrive within `deadline`, and
    /// gets the job, with the other ranks as missing. They get `None`, also within `deadline`.
    ///
    /// [Flush](Handle::flush) first to include the latest GPU times.
    pub fn merge(&mut self, own: &Handle, merger: Merger, deadline: Duration) -> Option<Job> {
        let deadline = Deadline::after(deadline);
        self.round += 1;
        if self.communicator.rank() == 0 {
            return Some(self.receive(&own.state_bytes(), merger, deadline));
        }
        // While rank 0 takes nothing, more messages would only pile up.
        if self.has_sent_by(deadline) {
            let message = [&self.round.to_le_bytes()[..], &own.state_bytes()].concat();
            self.transfers.push((0, Transfer::send(&self.communicator, 0, message)));
            self.has_sent_by(deadline);
        }
        None
    }

    fn has_sent_by(&mut self, deadline: Deadline) -> bool {
        deadline.poll(|| {
            self.transfers.retain_mut(|(_, transfer)| transfer.poll().is_none());
            self.transfers.is_empty()
        })
    }

    fn receive(&mut self, own: &[u8], mut merger: Merger, deadline: Deadline) -> Job {
        let mut missing = self.communicator.size() - 1;
        merger.expect(self.communicator.size().unsigned_abs());
        merger.add_from(0, own);
        deadline.poll(|| {
            self.transfers.extend(std::iter::from_fn(|| Transfer::receive(&self.communicator)));
            self.transfers.retain_mut(|(rank, transfer)| {
                let Some(message) = transfer.poll() else { return true };
                let Some((round, state)) = message.split_first_chunk() else { return false };
                let round = u64::from_le_bytes(*round);
                if round == self.round {
                    merger.add_from(rank.unsigned_abs(), state);
                    missing -= 1;
                }
                round > self.round
            });
            missing == 0
        });
        merger.finish()
    }
}

impl fmt::Debug for MpiGather {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MpiGather").field("round", &self.round).finish_non_exhaustive()
    }
}
