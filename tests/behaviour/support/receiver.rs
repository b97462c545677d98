//! An OTLP server on loopback, which speaks HTTP and gRPC on one port.

use std::convert::Infallible;
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Channel};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use rustls::pki_types::PrivateKeyDer;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::received::Received;
use super::scratch;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Accept,
    /// 503, or UNAVAILABLE.
    Busy,
    /// 404, or UNIMPLEMENTED.
    Refuse,
    Never,
}

/// Decides from the signal, and from how many requests for it came before.
type Policy = fn(&str, usize) -> Answer;

pub struct Receiver {
    port: u16,
    is_secure: bool,
    received: Arc<Mutex<Received>>,
}

impl Receiver {
    pub fn accepting() -> Self {
        Self::answering(|_, _| Answer::Accept)
    }

    pub fn answering(policy: Policy) -> Self {
        Self::start(policy, None)
    }

    pub fn secure(authority: &TestAuthority) -> Self {
        Self::start(|_, _| Answer::Accept, Some(authority.acceptor.clone()))
    }

    fn start(policy: Policy, tls: Option<TlsAcceptor>) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let receiver = Self { port, is_secure: tls.is_some(), received: Arc::default() };
        let received = receiver.received.clone();
        RUNTIME.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (received, tls) = (received.clone(), tls.clone());
                socket.set_nodelay(true).unwrap();
                tokio::spawn(async move {
                    let service =
                        service_fn(move |request| answer(request, policy, received.clone()));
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
        format!("127.0.0.1:{}", self.port)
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
        let decision = if signal.is_empty() { Answer::Refuse } else { policy(signal, earlier) };
        if decision == Answer::Accept {
            keep(&mut received, signal, &payload(&head.headers, &body, is_grpc));
        }
        decision
    };
    let (http_status, grpc_status) = match decision {
        Answer::Accept => (200, 0),
        Answer::Busy => (503, 14),
        Answer::Refuse => (404, 12),
        Answer::Never => std::future::pending().await,
    };

    let (mut sender, body) = Channel::new(2);
    let response = Response::builder().header("content-type", &head.headers["content-type"]);
    if is_grpc {
        if grpc_status == 0 {
            sender.send_data(Bytes::from_static(&[0; 5])).await.unwrap();
        }
        let status = [("grpc-status".parse().unwrap(), grpc_status.into())];
        sender.send_trailers(HeaderMap::from_iter(status)).await.unwrap();
    }
    Ok(response.status(if is_grpc { 200 } else { http_status }).body(body).unwrap())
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

/// A new certificate authority, and a server certificate from it for loopback.
pub struct TestAuthority {
    pub pem_file: PathBuf,
    acceptor: TlsAcceptor,
}

impl TestAuthority {
    pub fn new() -> Self {
        let mut root = rcgen::CertificateParams::default();
        root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        root.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        let root =
            rcgen::CertifiedIssuer::self_signed(root, rcgen::KeyPair::generate().unwrap()).unwrap();
        let pem_file = scratch().join("authority.pem");
        std::fs::write(&pem_file, root.pem()).unwrap();

        let key = rcgen::KeyPair::generate().unwrap();
        let server = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
        let chain = vec![server.signed_by(&key, &root).unwrap().der().clone()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        #[expect(deprecated, reason = "it uses ring, the only provider that is compiled in")]
        let config = rustls::ServerConfig::builder().with_no_client_auth();
        let mut config = config.with_single_cert(chain, key).unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Self { pem_file, acceptor: Arc::new(config).into() }
    }
}
