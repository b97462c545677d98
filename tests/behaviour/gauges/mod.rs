//! Gauges of the GPUs and the host, memory figures and reclaim.

mod cards;
mod device_gauges;
pub mod host_gauges;
mod memory;
mod reclaim;
mod utilization;
mod wrong_readings;
