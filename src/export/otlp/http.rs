//! OTLP over HTTP, with protobuf bodies.

use std::io::Write;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{self, HeaderValue};
use http::{HeaderMap, Method, Request, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::Connect;

use super::client::{self, Failure, MAX_RESPONSE_BYTES, Reply, Transport, USER_AGENT};
use super::destination::Destination;

pub struct Http<C> {
    client: Client<C, Full<Bytes>>,
    uri: Uri,
    headers: HeaderMap,
    gzip: bool,
}

impl<C: Connect + Clone> Http<C> {
    pub fn new(destination: &Destination, connector: C) -> Self {
        let mut headers = destination.headers.clone();
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        if destination.gzip {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let client = client::builder().build(connector);
        Self { client, uri: destination.uri.clone(), headers, gzip: destination.gzip }
    }
}

/// It is a number of seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().map(Duration::from_secs).ok().or_else(until_date)
}

fn gzip(body: &[u8]) -> Result<Bytes, Failure> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    let compressed = encoder.write_all(body).and_then(|()| encoder.finish());
    compressed.map(Bytes::from).map_err(|error| Failure::Rejected(error.to_string()))
}

impl<C: Connect + Clone + Send + Sync + 'static> Transport for Http<C> {
    fn send(&self, body: Bytes) -> Reply<'_> {
        Box::pin(async move {
            let mut request = Request::new(Full::new(if self.gzip { gzip(&body)? } else { body }));
            *request.method_mut() = Method::POST;
            *request.uri_mut() = self.uri.clone();
            *request.headers_mut() = self.headers.clone();
            let response =
                self.client.request(request).await.map_err(|e| Failure::of_connection(&e))?;
            let (status, retry_after) = (response.status(), retry_after(response.headers()));
            let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
            let answer = || format!("HTTP status {status}");
            match status.as_u16() {
                200..=299 => Ok(body.map(|body| body.to_bytes()).unwrap_or_default()),
                429 | 502..=504 => Err(Failure::Transient { why: answer(), retry_after }),
                413 => Err(Failure::TooLarge),
                404 => Err(Failure::Unsupported(answer())),
                _ => Err(Failure::Rejected(answer())),
            }
        })
    }
}
