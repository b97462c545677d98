//! The crate's promises, tested through its public API on what a receiver really gets.
//!
//! The subscriber, the environment and the driver are all global, so each test runs its program
//! in a process of its own; see `support::Program`.

#![cfg(target_os = "linux")]

mod support;

mod accuracy;
mod adoption;
mod ancestry;
mod backends;
mod backlog;
mod batches;
mod burn;
mod busy_queues;
mod capture;
mod cluster;
mod code_settings;
mod command;
mod consumers;
mod costs;
mod deployments;
mod device_faults;
mod device_gauges;
mod dial;
mod doctor;
mod endings;
mod export;
mod fork;
mod gauges;
mod generated_loops;
mod harmlessness;
mod host_gauges;
mod imports;
mod isolation;
mod lifecycle;
mod light_hand;
mod memory;
mod merging;
mod misuse;
mod nvidia;
mod nvtx;
mod one_layer;
mod other_clocks;
mod outages;
mod outside;
mod own_exporter;
mod parts;
mod process_wide;
mod programs;
mod propagation;
mod properties;
mod ranks;
mod raw_streams;
mod reclaim;
mod released;
mod saved_state;
mod service;
mod settings;
mod simulator;
mod soak;
mod stalls;
mod statistics;
mod steps;
mod stragglers;
mod streaming;
mod strict_backends;
mod summary;
mod thread_end;
mod throughput;
mod timeline;
mod timers;
mod usage;
mod verdict;
mod wrong_readings;
