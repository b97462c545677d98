//! An OTLP/HTTP server on loopback that only counts. Under `/slow` it takes 25 ms for each request,
//! and under `/silent` it never answers.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use example_support::Result;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use prost::Message;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

// Only the way to the spans' names, so that decoding takes little from what is being measured.
#[derive(Message)]
struct Export {
    #[prost(message, repeated, tag = "1")]
    resources: Vec<Resource>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "2")]
    scopes: Vec<Scope>,
}

#[derive(Message)]
struct Scope {
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(Message)]
struct Span {
    #[prost(bytes = "bytes", tag = "5")]
    name: Bytes,
}

/// Spans, by name.
#[derive(Debug, Default)]
pub struct Arrived {
    pub work: u64,
    pub work_on_gpu: u64,
    pub requests: u64,
    pub batches: u64,
    pub layers: u64,
}

pub struct Receiver {
    port: u16,
    arrived: Arc<Mutex<Arrived>>,
    _runtime: Runtime,
}

impl Receiver {
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
        let (port, arrived) = (listener.local_addr()?.port(), Arc::<Mutex<Arrived>>::default());
        let counts = arrived.clone();
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (counts, _) = (counts.clone(), socket.set_nodelay(true));
                let service = service_fn(move |request| answer(request, counts.clone()));
                let server = auto::Builder::new(TokioExecutor::new());
                tokio::spawn(async move {
                    server.serve_connection(TokioIo::new(socket), service).await
                });
            }
        });
        Ok(Self { port, arrived, _runtime: runtime })
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn take(&self) -> Arrived {
        std::mem::take(&mut self.arrived.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

async fn answer(
    request: Request<Incoming>,
    counts: Arc<Mutex<Arrived>>,
) -> Result<Response<Empty<Bytes>>> {
    let (head, body) = request.into_parts();
    let (path, body) = (head.uri.path(), body.collect().await?.to_bytes());
    if path.starts_with("/silent") {
        std::future::pending::<()>().await;
    } else if path.starts_with("/slow") {
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
    if path.ends_with("/traces") {
        let scopes = Export::decode(body)?.resources.into_iter().flat_map(|all| all.scopes);
        let mut counts = counts.lock().unwrap_or_else(PoisonError::into_inner);
        for span in scopes.flat_map(|scope| scope.spans) {
            match &span.name[..] {
                b"work" => counts.work += 1,
                b"work [gpu]" => counts.work_on_gpu += 1,
                b"POST /embed" => counts.requests += 1,
                b"batch" => counts.batches += 1,
                b"layer" => counts.layers += 1,
                _ => {}
            }
        }
    }
    Ok(Response::new(Empty::new()))
}
