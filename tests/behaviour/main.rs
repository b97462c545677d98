//! The crate's promises, tested through its public API on what a receiver really gets.
//!
//! The subscriber, the environment and the driver are all global, so each test runs its program
//! in a process of its own; see `support::Program`.

#![cfg(target_os = "linux")]

mod support;

mod accounting;
mod analysis;
mod export;
mod gauges;
mod programs;
mod project;
mod replay;
mod safety;
mod set_up;
mod timing;
