//! OTLP over HTTP, as protobuf or JSON, through hyper's client.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use ciborium::Value;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use url::Url;

use super::batch::{Batch, Compression, Logs, Metrics, Spans};
use super::connector::{Connector, connector};
use super::destination::{Destination, Protocol};
use super::reply::{Failure, MAX_RESPONSE_BYTES, Receipt};
use crate::export::signal::Signal;

const MOST_REDIRECTS: usize = 5;

#[derive(Clone)]
pub struct Client {
    client: Arc<legacy::Client<Connector, Full<Bytes>>>,
    /// The URL ends in a slash after OTLP's usual path, and the receiver has answered that with 404.
    has_stray_slash: Arc<AtomicBool>,
}

impl Client {
    pub fn new(destination: &Destination) -> Self {
        let client = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connector(destination));
        Self { client: client.into(), has_stray_slash: Arc::default() }
    }

    pub async fn send(&self, to: &Destination, batch: &Batch) -> Result<Receipt, Failure> {
        let (body, content_type, compression) = match to.protocol {
            Protocol::Json => {
                (to.compression.compress(json(batch)?)?, "application/json", to.compression)
            }
            _ => (batch.body.clone(), "application/x-protobuf", batch.compression),
        };
        let mut headers = to.request_headers();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        if let Some((name, _)) = Compression::NAMES[1..].iter().find(|(_, c)| *c == compression) {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(name));
        }
        if let Some(credentials) = to.endpoint.forwarding_proxy().and_then(|p| p.basic_auth()) {
            headers.entry(header::PROXY_AUTHORIZATION).or_insert(credentials.clone());
        }
        let post = async |url: &str| self.post(url, &headers, &body).await;

        let (url, usual) = (to.endpoint.uri.to_string(), format!("/v1/{}", to.signal.name()));
        let with_slash = format!("{usual}/");
        let response = loop {
            if self.has_stray_slash.load(Ordering::Relaxed) {
                break post(&url.replacen(&with_slash, &usual, 1)).await?;
            }
            let response = post(&url).await?;
            if response.status() != 404 || !to.endpoint.uri.path().ends_with(&with_slash) {
                break response;
            }
            self.has_stray_slash.store(true, Ordering::Relaxed);
        };
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
        read(head.status, &head.headers, body.map(|all| all.to_bytes()).unwrap_or_default())
    }

    /// Follows the redirects that are safe.
    async fn post(
        &self,
        url: &str,
        headers: &HeaderMap,
        body: &Bytes,
    ) -> Result<Response<Incoming>, Failure> {
        let (mut url, mut redirects) = (Url::parse(url).map_err(io::Error::other)?, 0);
        loop {
            let request = Request::post(url.as_str()).body(Full::new(body.clone()));
            let mut request = request.map_err(io::Error::other)?;
            request.headers_mut().clone_from(headers);
            let response = self.client.request(request).await;
            let response = response.map_err(|error| Failure::of_connection(&error))?;
            match safe_redirect(&url, &response) {
                Some(next) if redirects < MOST_REDIRECTS => {
                    (url, redirects) = (next, redirects + 1)
                }
                _ => return Ok(response),
            }
        }
    }
}

/// Any other redirect would drop the request's body, or take our headers to another server.
fn safe_redirect(from: &Url, response: &Response<Incoming>) -> Option<Url> {
    let location = response.headers().get(header::LOCATION)?;
    let to = from.join(str::from_utf8(location.as_bytes()).ok()?).ok()?;
    (matches!(response.status().as_u16(), 307 | 308) && to.origin() == from.origin()).then_some(to)
}

fn json(batch: &Batch) -> io::Result<Vec<u8>> {
    /// The Collector refuses `null` for a number. serde writes that for an absent field, such as an
    /// empty histogram's minimum, and for a number that is not finite.
    fn avoid_null(value: &mut Value) {
        match value {
            Value::Float(number) if number.is_nan() => *value = "NaN".into(),
            Value::Float(f64::INFINITY) => *value = "Infinity".into(),
            Value::Float(f64::NEG_INFINITY) => *value = "-Infinity".into(),
            Value::Array(items) => items.iter_mut().for_each(avoid_null),
            Value::Map(pairs) => {
                pairs.retain(|(_, field)| !field.is_null());
                pairs.iter_mut().for_each(|pair| avoid_null(&mut pair.1))
            }
            _ => {}
        }
    }
    let tree = match batch.signal {
        Signal::Traces => Value::serialized(&batch.decode::<Spans>()?),
        Signal::Metrics => Value::serialized(&batch.decode::<Metrics>()?),
        Signal::Logs => Value::serialized(&batch.decode::<Logs>()?),
    };
    let mut tree = tree.map_err(io::Error::other)?;
    avoid_null(&mut tree);
    Ok(serde_json::to_vec(&tree)?)
}

fn read(status: StatusCode, headers: &HeaderMap, body: Bytes) -> Result<Receipt, Failure> {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is = |format| content_type.is_some_and(|text| text.to_lowercase().contains(format));
    // No OTLP response starts with this byte, though its first may be a newline.
    if body.starts_with(b"<") || is("html") && body.contains(&b'<') {
        return Err(Failure::of_http(status, headers, String::new()));
    }
    let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    if !status.is_success() {
        // A `google.rpc.Status` starts with a number and a text, just as this message does.
        let rpc_status = ExportTracePartialSuccess::decode(&body[..]).ok().filter(|_| !is("text"));
        let words = json["message"].as_str().map(String::from);
        let words = words.or(rpc_status.map(|status| status.error_message));
        let words = words.unwrap_or_else(|| String::from_utf8_lossy(&body).into_owned());
        return Err(Failure::of_http(status, headers, words));
    }
    if let Some(partial) = json["partialSuccess"].as_object() {
        // Each signal has its own name for the count, which may be written as text.
        let count = partial.iter().find(|(name, _)| name.starts_with("rejected"));
        let count = count.and_then(|(_, n)| n.as_i64().or_else(|| n.as_str()?.parse().ok()));
        let words = partial.get("errorMessage").and_then(|words| words.as_str());
        return Ok(Receipt { rejected: count.unwrap_or(0), words: words.unwrap_or("").into() });
    }
    // In protobuf, the responses of all three signals have this shape.
    let response = ExportTraceServiceResponse::decode(body).unwrap_or_default();
    let partial = response.partial_success.unwrap_or_default();
    Ok(Receipt { rejected: partial.rejected_spans, words: partial.error_message })
}
