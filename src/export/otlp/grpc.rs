//! OTLP over gRPC, through tonic's channel and the generated clients.

use std::error::Error;
use std::time::Duration;

use http::{Response, Uri, header};
use opentelemetry_proto::tonic::collector::logs::v1::logs_service_client::LogsServiceClient;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Request, Status};
use tonic_types::StatusExt;
use tower::ServiceExt;

use super::batch::{Batch, Compression};
use super::connector::connector;
use super::destination::Destination;
use super::reply::{Failure, FailureKind, MAX_RESPONSE_BYTES, Receipt};
use crate::export::signal::Signal;

/// A connection that is silent for this long while a request waits is pinged, and after as long
/// again it is closed. An idle one is left to TCP, since servers hang up on clients that ping then.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Client(Channel);

impl Client {
    /// This must be called inside the runtime. It connects when the first request is sent.
    pub fn new(destination: &Destination) -> Self {
        // tonic is not told the real address. If the application has turned its TLS on, it would
        // insist on doing that itself for https, and it cannot be given our configuration.
        let endpoint = Endpoint::from(Uri::from_static("http://unused"))
            .origin(destination.endpoint.uri.clone())
            .http2_keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE);
        Self(endpoint.connect_with_connector_lazy(connector(destination)))
    }

    pub async fn send(&self, to: &Destination, batch: &Batch) -> Result<Receipt, Failure> {
        let channel = self.0.clone().map_result(insist_on_grpc);
        let metadata = MetadataMap::from_headers(to.request_headers());
        let encoding = match to.compression {
            Compression::Gzip => Some(CompressionEncoding::Gzip),
            #[cfg(feature = "zstd")]
            Compression::Zstd => Some(CompressionEncoding::Zstd),
            _ => None,
        };
        macro_rules! export {
            ($client:ident, $rejected:ident) => {{
                let mut client = $client::with_origin(channel, to.endpoint.uri.clone())
                    .max_decoding_message_size(MAX_RESPONSE_BYTES);
                if let Some(encoding) = encoding {
                    client = client.send_compressed(encoding).accept_compressed(encoding);
                }
                let request = Request::from_parts(metadata, Default::default(), batch.decode()?);
                let response = client.export(request).await.map_err(|status| classify(&status))?;
                let partial = response.into_inner().partial_success.unwrap_or_default();
                Receipt { rejected: partial.$rejected, words: partial.error_message }
            }};
        }
        Ok(match batch.signal {
            Signal::Traces => export!(TraceServiceClient, rejected_spans),
            Signal::Metrics => export!(MetricsServiceClient, rejected_data_points),
            Signal::Logs => export!(LogsServiceClient, rejected_log_records),
        })
    }
}

/// tonic would read an ingress's error page as a damaged message, which is not worth a retry.
fn insist_on_grpc<B>(
    result: Result<Response<B>, tonic::transport::Error>,
) -> Result<Response<B>, Failure> {
    let response = result?;
    let (status, headers) = (response.status(), response.headers());
    let content_type = headers.get(header::CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    let is_grpc = status == 200 && content_type.starts_with(b"application/grpc");
    if is_grpc || headers.contains_key("grpc-status") {
        return Ok(response);
    }
    Err(Failure::of_http(status, headers, String::new()))
}

impl From<tonic::transport::Error> for Failure {
    fn from(error: tonic::transport::Error) -> Self {
        Self::of_connection(&error)
    }
}

fn classify(status: &Status) -> Failure {
    // A status has a source only if it was made on our side.
    if let Some(cause) = status.source() {
        return Failure::of_connection(cause);
    }
    let retry_after =
        status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default());
    let kind = match status.code() {
        // With a hint the receiver is busy. Without, this is how gRPC refuses a large message.
        Code::ResourceExhausted if retry_after.is_some() => FailureKind::Transient { retry_after },
        // Go's, Java's and tonic's words. A spent quota has the same code, and splitting will not help.
        Code::ResourceExhausted | Code::OutOfRange
            if ["large", "size"].iter().any(|word| status.message().contains(word)) =>
        {
            FailureKind::TooLarge
        }
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => FailureKind::Transient { retry_after },
        Code::Unimplemented => FailureKind::Unsupported,
        _ => FailureKind::Rejected,
    };
    let words = status.message().into();
    Failure { kind, status: Some(format!("gRPC status {:?}", status.code())), words }
}
