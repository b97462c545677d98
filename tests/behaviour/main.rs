//! The crate's promises, tested through its public API on what a receiver really gets.
//!
//! The subscriber, the environment and the driver are all global, so each test runs its program
//! in a process of its own; see `support::Program`.

#![cfg(target_os = "linux")]

mod support;

mod accuracy;
mod backends;
mod capture;
mod device_faults;
mod export;
mod gauges;
mod harmlessness;
mod lifecycle;
mod nvidia;
mod parts;
mod programs;
mod settings;
mod simulator;
mod steps;
mod summary;
mod timers;
