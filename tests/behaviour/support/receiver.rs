//! An OTLP server on loopback, which speaks HTTP and gRPC on one port.

use std::convert::Infallible;
use std::io::Read;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use prost::Message;
use tokio::net::TcpSocket;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::received::Received;
use super::{TestAuthority, ms};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Accept,
    /// 503, or UNAVAILABLE.
    Busy,
    /// 404, or UNIMPLEMENTED.
    Refuse,
    Never,
    /// Accepts after 100 ms.
    Slowly,
    /// Accepts, and keeps only the number of spans.
    Count,
    /// 400, or INVALID_ARGUMENT.
    Reject,
    KeepAndReject,
    /// 413, or what gRPC for Go says.
    TooLarge,
    /// With a retry hint. In gRPC, 429 is RESOURCE_EXHAUSTED and 503 UNAVAILABLE.
    ComeBack {
        status: u16,
        seconds: u64,
    },
    /// A partial success, whose message repeats the request's token.
    AllBut(usize),
}

/// A request, and how many came before it for its signal.
pub struct Seen {
    pub signal: &'static str,
    pub earlier: usize,
    pub bytes: usize,
}

impl Seen {
    pub fn is(&self, signal: &str, earlier: usize) -> bool {
        (self.signal, self.earlier) == (signal, earlier)
    }
}

type Policy = Arc<dyn Fn(&Seen) -> Answer + Send + Sync>;

pub struct Receiver {
    address: SocketAddr,
    is_secure: bool,
    received: Arc<Mutex<Received>>,
}

impl Receiver {
    pub fn accepting() -> Self {
        Self::answering(|_, _| Answer::Accept)
    }

    pub fn answering(policy: fn(&str, usize) -> Answer) -> Self {
        Self::judging(move |request| policy(request.signal, request.earlier))
    }

    pub fn judging(policy: impl Fn(&Seen) -> Answer + Send + Sync + 'static) -> Self {
        Self::start(Arc::new(policy), None, "127.0.0.1:0", Duration::ZERO)
    }

    pub fn secure(authority: &TestAuthority) -> Self {
        Self::accepting_on(Some(&authority.acceptors[0]), "127.0.0.1:0", Duration::ZERO)
    }

    pub fn mutual(authority: &TestAuthority) -> Self {
        Self::accepting_on(Some(&authority.acceptors[1]), "127.0.0.1:0", Duration::ZERO)
    }

    pub fn on_ipv6() -> Self {
        Self::accepting_on(None, "[::1]:0", Duration::ZERO)
    }

    /// Until then it holds its port, and connections are refused.
    pub fn opening_in(delay: Duration) -> Self {
        Self::accepting_on(None, "127.0.0.1:0", delay)
    }

    fn accepting_on(tls: Option<&TlsAcceptor>, address: &str, delay: Duration) -> Self {
        Self::start(Arc::new(|_| Answer::Accept), tls.cloned(), address, delay)
    }

    fn start(policy: Policy, tls: Option<TlsAcceptor>, address: &str, delay: Duration) -> Self {
        let address: SocketAddr = address.parse().unwrap();
        let socket =
            if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }.unwrap();
        socket.bind(address).unwrap();
        let address = socket.local_addr().unwrap();
        let receiver = Self { address, is_secure: tls.is_some(), received: Arc::default() };
        let (received, _runtime) = (receiver.received.clone(), RUNTIME.enter());
        let listener = if delay.is_zero() { Ok(socket.listen(128).unwrap()) } else { Err(socket) };
        RUNTIME.spawn(async move {
            tokio::time::sleep(delay).await;
            let listener = listener.or_else(|socket| socket.listen(128)).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let (received, tls, policy) = (received.clone(), tls.clone(), policy.clone());
                socket.set_nodelay(true).unwrap();
                tokio::spawn(async move {
                    let service = service_fn(move |request| {
                        answer(request, policy.clone(), received.clone())
                    });
                    let server = auto::Builder::new(TokioExecutor::new());
                    match tls {
                        None => server.serve_connection(TokioIo::new(socket), service).await,
                        Some(tls) => {
                            server
                                .serve_connection(TokioIo::new(tls.accept(socket).await?), service)
                                .await
                        }
                    }
                });
            }
        });
        receiver
    }

    pub fn address(&self) -> String {
        self.address.to_string()
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.is_secure { "https" } else { "http" }, self.address())
    }

    pub fn take(&self) -> Received {
        std::mem::take(&mut self.received.lock().unwrap())
    }
}

async fn answer(
    request: Request<Incoming>,
    policy: Policy,
    received: Arc<Mutex<Received>>,
) -> hyper::Result<Response<Channel<Bytes, Infallible>>> {
    let (head, body) = request.into_parts();
    let (body, path) = (body.collect().await?.to_bytes(), head.uri.path());
    let is_grpc = head.headers["content-type"].as_bytes().starts_with(b"application/grpc");
    let signal = match path.trim_start_matches("/opentelemetry.proto.collector.") {
        "/v1/traces" | "trace.v1.TraceService/Export" => "traces",
        "/v1/metrics" | "metrics.v1.MetricsService/Export" => "metrics",
        "/v1/logs" | "logs.v1.LogsService/Export" => "logs",
        _ => "",
    };
    let decision = {
        let mut received = received.lock().unwrap();
        let earlier = received.requests.iter().filter(|(other, _)| other == path).count();
        received.requests.push((path.into(), head.headers.clone()));
        let seen = Seen { signal, earlier, bytes: body.len() };
        let decision = if signal.is_empty() { Answer::Refuse } else { policy(&seen) };
        take_in(&mut received, decision, signal, || payload(&head.headers, &body, is_grpc));
        decision
    };
    let (mut reply, mut retry_after) = (ExportTraceServiceResponse::default(), None);
    let (http_status, code) = match decision {
        Answer::Accept | Answer::Count => (200, Code::Ok),
        Answer::Busy => (503, Code::Unavailable),
        Answer::Refuse => (404, Code::Unimplemented),
        Answer::Reject | Answer::KeepAndReject => (400, Code::InvalidArgument),
        Answer::TooLarge => (413, Code::ResourceExhausted),
        Answer::Never => std::future::pending().await,
        Answer::Slowly => {
            tokio::time::sleep(ms(100)).await;
            (200, Code::Ok)
        }
        Answer::ComeBack { status, seconds } => {
            retry_after = Some(Duration::from_secs(seconds));
            (status, if status == 429 { Code::ResourceExhausted } else { Code::Unavailable })
        }
        Answer::AllBut(count) => {
            let token =
                head.headers["authorization"].to_str().unwrap().trim_start_matches("Bearer ");
            let error_message = format!("too old, for {token}");
            reply.partial_success =
                Some(ExportTracePartialSuccess { rejected_spans: count as i64, error_message });
            (200, Code::Ok)
        }
    };

    let (mut sender, body) = Channel::new(2);
    let mut response = Response::builder().header("content-type", &head.headers["content-type"]);
    let reply = reply.encode_to_vec();
    if is_grpc {
        if code == Code::Ok {
            sender
                .send_data([&[0], &(reply.len() as u32).to_be_bytes()[..], &reply].concat().into())
                .await
                .unwrap();
        }
        let message = if decision == Answer::TooLarge {
            "grpc: received message larger than max"
        } else {
            ""
        };
        let details = retry_after
            .map_or_else(ErrorDetails::new, |wait| ErrorDetails::with_retry_info(Some(wait)));
        let mut trailers = HeaderMap::new();
        Status::with_error_details(code, message, details).add_header(&mut trailers).unwrap();
        sender.send_trailers(trailers).await.unwrap();
    } else {
        sender.send_data(reply.into()).await.unwrap();
        response
            .headers_mut()
            .unwrap()
            .extend(retry_after.map(|wait| (hyper::header::RETRY_AFTER, wait.as_secs().into())));
    }
    Ok(response.status(if is_grpc { 200 } else { http_status }).body(body).unwrap())
}

fn take_in(received: &mut Received, decision: Answer, signal: &str, payload: impl Fn() -> Vec<u8>) {
    let before = received.spans.len();
    match decision {
        Answer::Count if signal == "traces" => {
            let mut own = Received::default();
            keep(&mut own, signal, &payload());
            received.counted += own.spans.len();
        }
        Answer::Accept | Answer::Slowly => keep(received, signal, &payload()),
        Answer::KeepAndReject => {
            keep(received, signal, &payload());
            received.rejected += received.spans.len() - before;
        }
        Answer::AllBut(count) => {
            keep(received, signal, &payload());
            received.spans.truncate(received.spans.len().saturating_sub(count).max(before));
        }
        _ => {}
    }
}

fn payload(headers: &HeaderMap, body: &[u8], is_grpc: bool) -> Vec<u8> {
    let (is_compressed, body) = if is_grpc {
        (body[0] == 1, &body[5..])
    } else {
        (headers.contains_key("content-encoding"), body)
    };
    if !is_compressed {
        return body.to_vec();
    }
    let mut plain = Vec::new();
    flate2::read::GzDecoder::new(body).read_to_end(&mut plain).unwrap();
    plain
}

fn keep(received: &mut Received, signal: &str, payload: &[u8]) {
    match signal {
        "traces" => {
            for group in ExportTraceServiceRequest::decode(payload).unwrap().resource_spans {
                received.resources.extend(group.resource);
                received.spans.extend(group.scope_spans.into_iter().flat_map(|scope| scope.spans));
            }
        }
        "metrics" => {
            for group in ExportMetricsServiceRequest::decode(payload).unwrap().resource_metrics {
                received.resources.extend(group.resource);
                let metrics = group.scope_metrics.into_iter().flat_map(|scope| scope.metrics);
                received.collections.push(metrics.collect());
            }
        }
        _ => {
            for group in ExportLogsServiceRequest::decode(payload).unwrap().resource_logs {
                received.resources.extend(group.resource);
                received
                    .logs
                    .extend(group.scope_logs.into_iter().flat_map(|scope| scope.log_records));
            }
        }
    }
}
