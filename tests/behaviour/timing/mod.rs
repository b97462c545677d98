//! Which spans get which times, and whose they are.

mod accuracy;
mod adoption;
mod ancestry;
mod backlog;
mod batches;
mod busy_queues;
mod costs;
mod layers;
mod other_clocks;
mod properties;
mod sampling;
mod streaming;
mod timers;
mod usage;
