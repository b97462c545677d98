//! This process's place in a job of several ranks.

#[cfg(feature = "mpi")]
pub mod gather;
mod launcher;
pub mod role;
