//! `opentelemetry-otlp`'s HTTP exporter for spans, with our backlog in the place of its client.

use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response, header};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{self as otlp, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

use super::batch::{Batch, Compression};
use crate::base::lock;
use crate::export::signal::Signal;

/// The exporter's HTTP client. It takes each request for our backlog, and answers at once.
#[derive(Debug, Default)]
struct Backlog(Mutex<Option<Request<Bytes>>>);

#[async_trait::async_trait]
impl HttpClient for Backlog {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        *lock(&self.0) = Some(request);
        Ok(Response::default())
    }
}

pub struct Exporter(Result<otlp::SpanExporter, String>, Arc<Backlog>);

impl Exporter {
    pub fn new(compression: Compression, resource: &Resource) -> Self {
        let backlog = Arc::<Backlog>::default();
        // What it is told wins over the variables, which it would read more strictly than we do.
        let builder = (otlp::SpanExporter::builder().with_http())
            .with_protocol(otlp::Protocol::HttpBinary)
            .with_endpoint("/")
            .with_shared_http_client(backlog.clone())
            .with_retry_policy(RetryPolicy::disabled())
            .with_max_request_body_size(usize::MAX);
        let builder = match compression {
            Compression::None => builder,
            Compression::Gzip => builder.with_compression(otlp::Compression::Gzip),
            Compression::Zstd => builder.with_compression(otlp::Compression::Zstd),
        };
        let mut exporter = builder.build().map_err(|error| error.to_string());
        if let Ok(exporter) = &mut exporter {
            exporter.set_resource(resource);
        }
        Self(exporter, backlog)
    }

    pub fn encode(&self, spans: Vec<SpanData>) -> io::Result<Batch> {
        let exporter = self.0.as_ref().map_err(|error| io::Error::other(error.clone()))?;
        let count = spans.len();
        futures_executor::block_on(exporter.export(spans)).map_err(io::Error::other)?;
        let request = lock(&self.1.0).take().ok_or(io::ErrorKind::NotFound)?;
        // It cannot be told not to compress, and may have read that from a variable.
        let encoding = request.headers().get(header::CONTENT_ENCODING);
        let used = Compression::NAMES.iter().find(|(name, _)| encoding.is_some_and(|e| e == name));
        let compression = used.map_or(Compression::None, |&(_, compression)| compression);
        Ok(Batch { signal: Signal::Traces, body: request.into_body(), compression, count })
    }
}
