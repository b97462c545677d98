//! An OTLP server on loopback, which speaks HTTP and gRPC on one port.

use std::convert::Infallible;
use std::io::Read;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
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
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use prost::Message;
use serde_json::json;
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
    /// An ingress's web page with this status, whatever the protocol.
    Page(u16),
    /// A `Status` with these words and the request's token. In gRPC, 400 is RESOURCE_EXHAUSTED and
    /// 401 UNAUTHENTICATED.
    Because(u16, &'static str),
    /// A redirect to this place.
    Moved(u16, &'static str),
    /// 401 or UNAUTHENTICATED, with the request's path and query as they came, decoded and encoded
    /// again, and with its credentials for a proxy.
    Echo,
}

/// A request, and how many came before it for its signal.
pub struct Seen {
    pub signal: &'static str,
    pub earlier: usize,
    pub bytes: usize,
    pub path: String,
    /// As in the request line, which for a proxy is a whole URL.
    pub target: String,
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

    /// On gRPC's own port, at a loopback address that nothing else is likely to have.
    pub fn on_port_4317() -> Self {
        let address = format!("127.43.{}.{}:4317", fastrand::u8(..), fastrand::u8(1..255));
        Self::accepting_on(None, &address, Duration::ZERO)
    }

    /// It also listens on a Unix socket at `path`.
    pub fn on_socket(path: &std::path::Path) -> Self {
        let (receiver, _runtime) = (Self::accepting(), RUNTIME.enter());
        let (listener, port) = (tokio::net::UnixListener::bind(path).unwrap(), receiver.address);
        RUNTIME.spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let mut far = tokio::net::TcpStream::connect(port).await.unwrap();
                tokio::spawn(
                    async move { tokio::io::copy_bidirectional(&mut near, &mut far).await },
                );
            }
        });
        receiver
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
    let is_json = head.headers["content-type"] == "application/json";
    let under_tenant =
        path.strip_prefix("/tenant/").and_then(|rest| Some(&rest[rest.find('/')?..]));
    let signal =
        match under_tenant.unwrap_or(path).trim_start_matches("/opentelemetry.proto.collector.") {
            "/v1/traces" | "/otlp/traces/" | "trace.v1.TraceService/Export" => "traces",
            "/v1/metrics" | "metrics.v1.MetricsService/Export" => "metrics",
            "/v1/logs" | "logs.v1.LogsService/Export" => "logs",
            _ => "",
        };
    let decision = {
        let mut received = received.lock().unwrap();
        let earlier = received.requests.iter().filter(|(other, _)| other == path).count();
        received.requests.push((path.into(), head.headers.clone()));
        let (path, target) = (path.into(), head.uri.to_string());
        let seen = Seen { signal, earlier, bytes: body.len(), path, target };
        let decision = if signal.is_empty() { Answer::Refuse } else { policy(&seen) };
        take_in(&mut received, decision, signal, || {
            let payload = payload(&head.headers, &body, is_grpc);
            if is_json { from_json(signal, &payload) } else { payload }
        });
        decision
    };
    let (mut reply, mut retry_after) = (ExportTraceServiceResponse::default(), None);
    let token = || head.headers["authorization"].to_str().unwrap().trim_start_matches("Bearer ");
    let (mut sender, body) = Channel::new(2);
    let mut message = String::new();
    let (http_status, code) = match decision {
        Answer::Page(status) | Answer::Moved(status, _) => {
            sender.send_data("<html><h1>Sign in</h1></html>".into()).await.unwrap();
            let mut page = Response::builder().status(status).header("content-type", "text/html");
            if let Answer::Moved(_, place) = decision {
                page = page.header("location", place);
            }
            return Ok(page.body(body).unwrap());
        }
        Answer::Because(status, words) => {
            message = format!("{words} (request {} of {})", fastrand::u32(..), token());
            (status, if status == 401 { Code::Unauthenticated } else { Code::ResourceExhausted })
        }
        Answer::Echo => {
            let target = head.uri.path_and_query().unwrap().as_str();
            let decoded = percent_decode_str(target).decode_utf8_lossy();
            let encoded = utf8_percent_encode(&decoded, NON_ALPHANUMERIC);
            let proxy =
                head.headers.get("proxy-authorization").map(|value| value.to_str().unwrap());
            let pair = proxy.map(|value| BASE64_STANDARD.decode(&value["Basic ".len()..]).unwrap());
            let pair = pair.map(String::from_utf8);
            message = format!("denied {proxy:?} {pair:?} {target} {decoded} {encoded}");
            (401, Code::Unauthenticated)
        }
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
            let error_message = format!("too old, for {}", token());
            reply.partial_success =
                Some(ExportTracePartialSuccess { rejected_spans: count as i64, error_message });
            (200, Code::Ok)
        }
    };

    let mut response = Response::builder().header("content-type", &head.headers["content-type"]);
    let reply = match (is_json, message.is_empty()) {
        (false, true) => reply.encode_to_vec(),
        (false, false) => {
            tonic_types::Status { code: code.into(), message: message.clone(), details: Vec::new() }
                .encode_to_vec()
        }
        // As the specification has it, a count is text.
        (true, true) => {
            let ExportTracePartialSuccess { rejected_spans, error_message } =
                reply.partial_success.unwrap_or_default();
            let partial =
                json!({"rejectedSpans": rejected_spans.to_string(), "errorMessage": error_message});
            json!({"partialSuccess": partial}).to_string().into()
        }
        (true, false) => json!({"code": i32::from(code), "message": message}).to_string().into(),
    };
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
            &message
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

fn from_json(signal: &str, text: &[u8]) -> Vec<u8> {
    fn convert<R: Message + serde::de::DeserializeOwned>(text: &[u8]) -> Vec<u8> {
        serde_json::from_slice::<R>(text).unwrap().encode_to_vec()
    }
    match signal {
        "traces" => convert::<ExportTraceServiceRequest>(text),
        "metrics" => convert::<ExportMetricsServiceRequest>(text),
        _ => convert::<ExportLogsServiceRequest>(text),
    }
}

fn keep(received: &mut Received, signal: &str, payload: &[u8]) {
    match signal {
        "traces" => {
            for group in ExportTraceServiceRequest::decode(payload).unwrap().resource_spans {
                received.resources.extend(group.resource);
                received.schema_urls.push(group.schema_url);
                received.spans.extend(group.scope_spans.into_iter().flat_map(|scope| scope.spans));
            }
        }
        "metrics" => {
            for group in ExportMetricsServiceRequest::decode(payload).unwrap().resource_metrics {
                received.resources.extend(group.resource);
                received.schema_urls.push(group.schema_url);
                let metrics = group.scope_metrics.into_iter().flat_map(|scope| scope.metrics);
                received.collections.push(metrics.collect());
            }
        }
        _ => {
            for group in ExportLogsServiceRequest::decode(payload).unwrap().resource_logs {
                received.resources.extend(group.resource);
                received.schema_urls.push(group.schema_url);
                received
                    .logs
                    .extend(group.scope_logs.into_iter().flat_map(|scope| scope.log_records));
            }
        }
    }
}
