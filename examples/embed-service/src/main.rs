//! Sentence embeddings over HTTP, with a trace of every layer of an unchanged candle model.
//!
//! What it takes to trace it is here, in `api::trace` and in `batcher::run`.

mod api;
mod batcher;
mod model;
mod options;

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt, registry};

use model::Model;
use options::Options;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Together below the 30 s that Kubernetes allows between SIGTERM and SIGKILL.
const FINISH_REQUESTS: Duration = Duration::from_secs(20);
const FLUSH: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    match Options::parse().and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("embed-service: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result {
    let mut builder = tracing_gpu::builder()
        .adopt("candle_transformers")
        .reclaim_interval(options.reclaim_interval);
    if let Some(calls) = options.layers_one_in {
        builder = builder.adopt_one_in(calls);
    }
    let (telemetry, layer) =
        options.has_telemetry.then(|| builder.build_layer()).transpose()?.unzip();
    // On the whole subscriber, this filter would hide the model's TRACE spans from the layer.
    let shown = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let console = fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal());
    registry().with(console.with_filter(shown.from_env_lossy())).with(layer).init();
    // After the subscriber, or the model's spans would be dead; and outside any span, which it would
    // hold open.
    let model = Model::load(&options.model)?;

    tokio::runtime::Runtime::new()?.block_on(serve(Arc::new(model), options))?;

    if let Some(telemetry) = telemetry {
        let report = telemetry.shutdown(FLUSH);
        println!("{}", report.summary);
        if report.spans_lost > 0 {
            println!("{} spans were not delivered", report.spans_lost);
        }
    }
    Ok(())
}

async fn serve(model: Arc<Model>, options: &Options) -> Result {
    let listener = (TcpListener::bind(options.listen).await)
        .map_err(|error| format!("cannot listen on {}: {error}; see --listen", options.listen))?;
    let (queue, batcher) = batcher::start(model.clone(), options.batch_wait)?;
    let (stop, stop_again) = (stop_signal()?, stop_signal()?);
    println!("Listening on http://{}, on the {}", listener.local_addr()?, model.device_name());

    let server = axum::serve(listener, api::router(model, queue)).with_graceful_shutdown(stop);
    let out_of_time = async {
        stop_again.await;
        tokio::time::sleep(FINISH_REQUESTS).await;
    };
    tokio::select! {
        served = server => {
            served?;
            // The last batch's span closes only after its replies.
            batcher.join().map_err(|_| "the batcher panicked")?;
        }
        () = out_of_time => tracing::warn!("stopping with requests unfinished"),
    }
    Ok(())
}

/// SIGTERM or Ctrl-C, from this call on.
#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal::unix::signal(signal::unix::SignalKind::terminate())?;
    let mut interrupt = signal::unix::signal(signal::unix::SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(async { _ = signal::ctrl_c().await })
}
