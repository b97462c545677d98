//! The command line.

use std::time::Duration;

use example_support::Result;
use lexopt::prelude::*;

const USAGE: &str = "\
Trains a small network, and prints where the time went and why.

usage: train [--steps N] [--device auto|cpu|cuda|sim] [--input-bound]

  --steps N      how many steps to train (default 300)
  --device       auto  the GPU if there is one, or else the CPU (default)
                 cpu   no GPU, and so host times only
                 cuda  real kernels on CUDA's device 0
                 sim   computes on the CPU, with GPU figures from the simulated driver
  --input-bound  waits 10 ms for each batch, as for a slow disk; the verdict changes

With OTEL_EXPORTER_OTLP_ENDPOINT set, it sends traces, metrics and logs there.";

#[derive(Clone, Copy, PartialEq)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
    Simulated,
}

pub struct Options {
    pub steps: u64,
    pub device: Device,
    /// How long each batch takes to arrive.
    pub read_time: Duration,
}

impl Options {
    pub fn from_arguments() -> Result<Self> {
        let mut options = Self { steps: 300, device: Device::Auto, read_time: Duration::ZERO };
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("steps") => options.steps = steps(&parser.value()?.string()?)?,
                Long("device") => options.device = device(&parser.value()?.string()?)?,
                Long("input-bound") => options.read_time = Duration::from_millis(10),
                Short('h') | Long("help") => {
                    println!("{USAGE}");
                    std::process::exit(0);
                }
                other => return Err(format!("{}; see --help", other.unexpected()).into()),
            }
        }
        Ok(options)
    }
}

fn steps(text: &str) -> Result<u64> {
    let steps = text.parse().ok().filter(|&steps| steps > 0);
    Ok(steps.ok_or_else(|| format!("--steps {text:?}: write a whole number above 0"))?)
}

fn device(text: &str) -> Result<Device> {
    match text {
        "auto" => Ok(Device::Auto),
        "cpu" => Ok(Device::Cpu),
        "cuda" => Ok(Device::Cuda),
        "sim" => Ok(Device::Simulated),
        _ => Err(format!("--device {text:?}: write auto, cpu, cuda or sim").into()),
    }
}
