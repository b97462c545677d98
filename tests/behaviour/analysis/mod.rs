//! Summaries, steps, verdicts, saved state, and comparisons of runs and ranks.

mod command;
mod gate;
mod generated_loops;
mod merging;
mod ranks;
mod saved_state;
mod simulated_loop;
mod statistics;
mod steps;
mod stragglers;
mod summary;
mod throughput;
mod verdict;
mod verdict_doubts;
