//! Trains a small network with burn on wgpu, and prints the summary and the verdict.

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use burn::backend::Dispatch;
use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::activation::relu;
use burn::tensor::{Device, DeviceType, Distribution, Tensor};
use lexopt::prelude::*;
use tracing_gpu::tracing::info_span;
use tracing_gpu::{Handle, Stream};

const USAGE: &str = "\
train-burn [--steps N] [--width N] [--batch N] [--overhead]

  --steps N    How many steps to train for (60)
  --width N    The size of each layer (128)
  --batch N    The examples in each step (256)
  --overhead   Compare the time of a step with and without GPU timing, and print no summary";
const NO_ADAPTER: &str = "wgpu found no adapter. Install your GPU's Vulkan driver or, for a software \
                          device, lavapipe: `apt install mesa-vulkan-drivers` on Debian and Ubuntu";
const LEARNING_RATE: f64 = 0.5;
/// The first steps compile their kernels.
const WARM_UP_STEPS: u64 = 3;
const OVERHEAD_ROUNDS: usize = 9;

struct Settings {
    steps: u64,
    width: usize,
    batch: usize,
    measures_overhead: bool,
}

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

/// It learns a fixed linear function of random inputs.
struct Training {
    network: Network,
    optimizer: ModuleOptimizer,
    inputs: Tensor<2>,
    targets: Tensor<2>,
    steps_done: u64,
}

impl Training {
    fn new(&Settings { width, batch, .. }: &Settings, device: &Device) -> Self {
        device.seed(1);
        let layer = |outputs| LinearConfig::new(width, outputs).init(device);
        let inputs = Tensor::random([batch, width], Distribution::Normal(0.0, 1.0), device);
        let deviation = (width as f64).sqrt().recip();
        let truth = Tensor::random([width, 16], Distribution::Normal(0.0, deviation), device);
        Self {
            network: Network { hidden: layer(width), output: layer(16) },
            optimizer: SgdConfig::new().init(),
            targets: inputs.clone().matmul(truth),
            inputs,
            steps_done: 0,
        }
    }

    /// Returns the loss, which is still on the device.
    fn step(&mut self, telemetry: &Handle, gpu: &Stream) -> Tensor<1> {
        self.steps_done += 1;
        let _step = telemetry.step(self.steps_done);
        let loss = info_span!("forward", gpu.stream = gpu.id()).in_scope(|| {
            let Network { hidden, output } = &self.network;
            let guesses = output.forward(relu(hidden.forward(self.inputs.clone())));
            (guesses - self.targets.clone()).square().mean()
        });
        let gradients = info_span!("backward", gpu.stream = gpu.id())
            .in_scope(|| GradientsParams::from_grads(loss.backward(), &self.network));
        self.network = info_span!("optimizer", gpu.stream = gpu.id())
            .in_scope(|| self.optimizer.step(LEARNING_RATE, self.network.clone(), gradients));
        loss
    }
}

fn read_settings() -> Result<Settings, lexopt::Error> {
    let mut settings = Settings { steps: 60, width: 128, batch: 256, measures_overhead: false };
    let size = |parser: &mut lexopt::Parser| parser.value()?.parse().map(NonZeroUsize::get);
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Long("steps") => settings.steps = size(&mut parser)? as u64,
            Long("width") => settings.width = size(&mut parser)?,
            Long("batch") => settings.batch = size(&mut parser)?,
            Long("overhead") => settings.measures_overhead = true,
            Long("help") | Short('h') => {
                println!("{USAGE}");
                std::process::exit(0)
            }
            other => return Err(other.unexpected()),
        }
    }
    Ok(settings)
}

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let settings = read_settings().map_err(|error| format!("{error}\n\n{USAGE}"))?;
    let device = Device::enumerate(DeviceType::Wgpu).first().cloned().ok_or(NO_ADAPTER)?.autodiff();
    println!("Training on {}", device.identity().map_or("wgpu".into(), |own| own.name));

    let telemetry = tracing_gpu::init()?;
    let gpu = tracing_gpu_burn::stream::<Dispatch>(&telemetry, device.as_dispatch());
    let mut training = Training::new(&settings, &device);
    for _ in 0..WARM_UP_STEPS {
        training.step(&telemetry, &gpu);
    }
    device.sync()?;
    if settings.measures_overhead {
        return compare(&mut training, settings.steps, &telemetry, &gpu, &device);
    }

    telemetry.flush(Duration::from_secs(5));
    telemetry.reset();
    for n in 1..=settings.steps {
        let loss = training.step(&telemetry, &gpu);
        if n == 1 || n % 20 == 0 {
            let loss: f32 = info_span!("read_loss").in_scope(|| loss.into_scalar());
            println!("step {n}: loss {loss:.4}");
        }
    }
    println!("\n{}", telemetry.shutdown(Duration::from_secs(30)).summary);
    Ok(())
}

/// Runs `steps` steps with the stream and as many with host timers alone, in alternating order.
fn compare(
    training: &mut Training,
    steps: u64,
    telemetry: &Handle,
    gpu: &Stream,
    device: &Device,
) -> Result<(), Box<dyn std::error::Error>> {
    let (streams, mut rounds) = ([gpu, &Stream::host()], Vec::new());
    // The first round compiles the kernels that are fused only when no span's edge divides them.
    for round in 0..=OVERHEAD_ROUNDS {
        let mut seconds = [0.0; 2];
        for side in [round % 2, 1 - round % 2] {
            let began = Instant::now();
            (0..steps).for_each(|_| drop(training.step(telemetry, streams[side])));
            device.sync()?;
            seconds[side] = began.elapsed().as_secs_f64() / steps as f64;
        }
        rounds.extend((round > 0).then_some((seconds[0] / seconds[1], seconds)));
    }
    rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (ratio, [timed, untimed]) = rounds[OVERHEAD_ROUNDS / 2];
    let (least, most) = (rounds[0].0, rounds[OVERHEAD_ROUNDS - 1].0);
    let (timed, untimed) = (timed * 1e3, untimed * 1e3);
    println!("timed {timed:.2} ms, untimed {untimed:.2} ms: {ratio:.3} ({least:.3}–{most:.3})");
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
