//! Trains a small network with tracing-gpu's timers around it. See `--help`.

mod options;

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use example_support::{
    Backend, Cpu, Cuda, Dataset, Network, Paced, Result, open_device, simulator,
};
use options::{Device, Options};
use tracing::info_span;
use tracing_gpu::{Stream, Telemetry};

fn train(telemetry: &Telemetry, backend: &impl Backend, gpu: &Stream, options: &Options) -> Result {
    let (mut data, mut network) = (Dataset::default(), Network::new(backend)?);
    for n in 1..=options.steps {
        let _step = telemetry.step(n);
        let on_gpu = gpu.id();
        let batch = info_span!("load").in_scope(|| {
            std::thread::sleep(options.read_time);
            data.next_batch(backend)
        })?;
        telemetry.add_items(Dataset::BATCH_SIZE as u64);
        let pass =
            info_span!("forward", gpu.stream = on_gpu).in_scope(|| network.forward(&batch))?;
        let gradients = info_span!("backward", gpu.stream = on_gpu)
            .in_scope(|| network.backward(&batch, &pass))?;
        info_span!("update", gpu.stream = on_gpu).in_scope(|| network.update(&gradients))?;

        // Reading the loss waits for the GPU, so it is done only now and then.
        if n == 1 || n == options.steps || n % options.steps.div_ceil(6).min(1000) == 0 {
            let loss = info_span!("read_loss").in_scope(|| network.loss(&pass))?;
            writeln!(stdout(), "step {n:>4}/{}  loss {loss:.4}", options.steps)?;
        }
    }
    Ok(())
}

/// Returns the stream, since a device has pool gauges only while it has a live `Stream`.
fn choose_device_and_train(telemetry: &Telemetry, options: &Options) -> Result<Stream> {
    let context = match options.device {
        Device::Cpu => Err("Training on the CPU, so there are host times only.".into()),
        Device::Cuda | Device::Simulated => Ok(open_device(0)?),
        Device::Auto => open_device(0).map_err(|no_gpu| {
            format!(
                "Training on the CPU, because {}.\nTo see GPU time, run this on an NVIDIA GPU, or \
                 add `-- --device sim` for a simulated one.",
                no_gpu.cause
            )
        }),
    };
    let stream = match context {
        Ok(context) => context.new_stream()?,
        Err(explanation) => {
            writeln!(stdout(), "{explanation}")?;
            return train(telemetry, &Cpu, &Stream::host(), options).map(|()| Stream::host());
        }
    };
    let gpu = Stream::new(&stream).named("compute");
    if options.device == Device::Simulated {
        writeln!(stdout(), "Training on the CPU. All GPU figures are simulated.")?;
        train(telemetry, &Paced::new(&stream)?, &gpu, options)?;
    } else {
        writeln!(stdout(), "Training on {}.", stream.context().name()?)?;
        train(telemetry, &Cuda::new(&stream)?, &gpu, options)?;
    }
    Ok(gpu)
}

fn run() -> Result {
    let options = Options::from_arguments()?;
    if options.device == Device::Simulated {
        simulator::load()?;
    }
    let telemetry = tracing_gpu::init()?;
    let _gpu = choose_device_and_train(&telemetry, &options)?;

    let report = telemetry.shutdown(Duration::from_secs(5));
    writeln!(stdout(), "\n{}", report.summary)?;
    if report.spans_lost > 0 {
        writeln!(stdout(), "{} spans were not delivered.", report.spans_lost)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("train: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
