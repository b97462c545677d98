//! A service that streams tokens from continuous batches, and knows what each tenant cost.
//!
//! docs/services.md goes through it. Its model only spins, for as long as a real one would work.

mod scheduler;

use std::convert::Infallible;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Query, Request, State};
use axum::http::StatusCode;
use axum::routing::post;
use example_support::{Result, open_device, simulator};
use futures_util::StreamExt;
use lexopt::prelude::*;
use serde::Deserialize;
use tower_http::trace::TraceLayer;
use tracing::{Span, info_span};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

use scheduler::{Job, Scheduler};

const USAGE: &str = "\
usage: streaming [--sim] [--port N] [--otlp-endpoint URL]

  curl -X POST -H 'x-tenant: acme' 'http://127.0.0.1:8080/generate?prompt=20&tokens=50'

Each line of the answer is a token, with the size of the batch that made it. Ctrl-C stops it.
Built with `--features prometheus`, it also serves /metrics.

  --sim                runs on the simulated driver, and not on CUDA's device 0
  --port N             default 8080; 0 takes any that is free
  --otlp-endpoint URL  default OTEL_EXPORTER_OTLP_ENDPOINT";

const MAX_WAITING: usize = 1024;
const MAX_TOKENS: u32 = 4096;

#[derive(Deserialize)]
struct Lengths {
    prompt: u32,
    tokens: u32,
}

fn main() -> Result {
    let (mut port, mut endpoint, mut parser) = (8080, String::new(), lexopt::Parser::from_env());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("sim") => simulator::load()?,
            Long("port") => port = parser.value()?.parse()?,
            Long("otlp-endpoint") => endpoint = parser.value()?.string()?,
            Long("help") | Short('h') => {
                println!("{USAGE}");
                return Ok(());
            }
            other => return Err(other.unexpected().into()),
        }
    }

    let (telemetry, layer) = tracing_gpu::builder()
        .endpoint(&endpoint)
        .label("tenant")
        .sample_named("decode", 0.01)
        .sample_named("next_token", 0.0)
        .build_layer()?;
    let console = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(console.with_filter(LevelFilter::INFO)).with(layer).init();

    let (queue, jobs) = mpsc::sync_channel(MAX_WAITING);
    let stream = open_device(0)?.new_stream()?;
    let handle = telemetry.handle();
    let scheduler = std::thread::spawn(move || {
        let outcome = Scheduler::new(stream, handle).and_then(|scheduler| scheduler.run(&jobs));
        outcome.inspect_err(|error| tracing::error!(%error, "the scheduler has stopped"))
    });
    let router = routes(queue);
    #[cfg(feature = "prometheus")]
    let router = router.route("/metrics", metrics(telemetry.handle()));
    tokio::runtime::Runtime::new()?.block_on(serve(port, router))?;
    scheduler.join().map_err(|_| "the scheduler panicked")??;
    println!("{}", telemetry.shutdown(Duration::from_secs(5)).summary);
    Ok(())
}

fn routes(queue: SyncSender<Job>) -> Router {
    let trace = TraceLayer::new_for_http().make_span_with(|request: &Request| {
        let tenant = request.headers().get("x-tenant").and_then(|name| name.to_str().ok());
        info_span!("request", otel.kind = "server", tenant)
    });
    Router::new().route("/generate", post(generate)).layer(trace).with_state(queue)
}

#[cfg(feature = "prometheus")]
fn metrics(telemetry: tracing_gpu::Handle) -> axum::routing::MethodRouter {
    axum::routing::get(async move || telemetry.prometheus_text())
}

async fn serve(port: u16, router: Router) -> Result {
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    let stop = stop_signal()?;
    println!("Listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, router).with_graceful_shutdown(stop).await?)
}

/// Ctrl-C, or the SIGTERM with which Kubernetes ends a pod. Handling it lets the requests finish.
#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use std::pin::pin;
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        futures_util::future::select(pin!(terminate.recv()), pin!(interrupt.recv())).await;
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

async fn generate(
    State(queue): State<SyncSender<Job>>,
    Query(Lengths { prompt, tokens }): Query<Lengths>,
) -> std::result::Result<Body, (StatusCode, String)> {
    if ![prompt, tokens].iter().all(|length| (1..=MAX_TOKENS).contains(length)) {
        let message = format!("prompt and tokens must each be from 1 to {MAX_TOKENS}\n");
        return Err((StatusCode::UNPROCESSABLE_ENTITY, message));
    }
    let (reply, mut lines) = tokio::sync::mpsc::unbounded_channel();
    let job = Job {
        request: Span::current(),
        queued: Some(info_span!("queue")),
        first_token: Some(info_span!("first_token")),
        prompt,
        tokens,
        reply,
    };
    let busy = |_| (StatusCode::SERVICE_UNAVAILABLE, "the model cannot take more; retry\n".into());
    queue.try_send(job).map_err(busy)?;

    let (request, mut left, mut wait) = (Span::current(), tokens, None);
    let lines = futures_util::stream::poll_fn(move |context| lines.poll_recv(context));
    Ok(Body::from_stream(lines.map(move |line| {
        // Each token ends one wait and begins the next.
        left -= 1;
        drop(wait.take());
        wait = (left > 0).then(|| info_span!(parent: &request, "next_token"));
        Ok::<String, Infallible>(line)
    })))
}
