//! OTLP over gRPC.

use std::error::Error;

use bytes::{Buf, BufMut, Bytes};
use http::HeaderMap;
use http::header::{self, HeaderValue};
use http::uri::PathAndQuery;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::Connect;
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::metadata::MetadataMap;
use tonic::{Code, Request, Status};
use tonic_types::StatusExt;

use super::client::{self, Failure, MAX_RESPONSE_BYTES, Reply, Transport, USER_AGENT};
use super::destination::Destination;
use crate::export::signal::Signal;

pub struct Grpc<C> {
    client: tonic::client::Grpc<Client<C, tonic::body::Body>>,
    method: PathAndQuery,
    headers: HeaderMap,
}

impl<C: Connect + Clone> Grpc<C> {
    pub fn new(destination: &Destination, connector: C) -> Self {
        let http2 = client::builder().http2_only(true).build(connector);
        let mut client = tonic::client::Grpc::with_origin(http2, destination.uri.clone())
            .max_decoding_message_size(MAX_RESPONSE_BYTES);
        if destination.gzip {
            client = client.send_compressed(CompressionEncoding::Gzip);
            client = client.accept_compressed(CompressionEncoding::Gzip);
        }
        let mut headers = destination.headers.clone();
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        let method = PathAndQuery::from_static(match destination.signal {
            Signal::Traces => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            Signal::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
            Signal::Logs => "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
        });
        Self { client, method, headers }
    }
}

impl<C: Connect + Clone + Send + Sync + 'static> Transport for Grpc<C> {
    fn send(&self, message: Bytes) -> Reply<'_> {
        Box::pin(async move {
            let mut request = Request::new(message);
            *request.metadata_mut() = MetadataMap::from_headers(self.headers.clone());
            let mut client = self.client.clone();
            client.ready().await.map_err(|error| Failure::of_connection(&error))?;
            let response = client.unary(request, self.method.clone(), Encoded).await;
            response.map(tonic::Response::into_inner).map_err(|status| classify(&status))
        })
    }
}

fn classify(status: &Status) -> Failure {
    // A status has a source only if it was made here, from a failed connection.
    if let Some(cause) = status.source() {
        return Failure::of_connection(cause);
    }
    // The receiver's own message is left out: some repeat the token that they refuse.
    let answer = format!("gRPC status {:?}", status.code());
    let retry_after =
        status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default());
    match status.code() {
        // With a hint the receiver is busy. Without, this is how gRPC refuses a large message.
        Code::ResourceExhausted if retry_after.is_some() => {
            Failure::Transient { why: answer, retry_after }
        }
        // Go's, Java's and tonic's words. A spent quota has the same code, and splitting will not help.
        Code::ResourceExhausted | Code::OutOfRange
            if ["large", "size"].iter().any(|word| status.message().contains(word)) =>
        {
            Failure::TooLarge
        }
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => Failure::Transient { why: answer, retry_after },
        Code::Unimplemented => Failure::Unsupported(answer),
        _ => Failure::Rejected(answer),
    }
}

/// Passes messages through, so that one encoding serves both protocols and every retry.
#[derive(Clone, Copy)]
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        *self
    }

    fn decoder(&mut self) -> Self {
        *self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
