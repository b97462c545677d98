//! The command line.

use example_support::Result;
use lexopt::prelude::*;

const USAGE: &str = "\
Trains a small network, and prints where the time went.

usage: train [--steps N] [--device auto|cpu|cuda|sim]

  --steps N   how many steps to train (default 300)
  --device    auto  the GPU if there is one, or else the CPU (default)
              cpu   no GPU, and so host times only
              cuda  real kernels on CUDA's device 0
              sim   computes on the CPU, with GPU figures from the simulated driver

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
}

impl Options {
    pub fn from_arguments() -> Result<Self> {
        let mut options = Self { steps: 300, device: Device::Auto };
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("steps") => options.steps = steps(&parser.value()?.string()?)?,
                Long("device") => options.device = device(&parser.value()?.string()?)?,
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
