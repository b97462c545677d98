//! OTLP over HTTP, as protobuf or JSON, through reqwest.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use ciborium::Value;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::{Action, Attempt, Policy};

use super::batch::{Batch, Compression, Logs, Metrics, Spans};
use super::destination::{Destination, Protocol};
use super::dns::look_up;
use super::endpoint::Route;
use super::reply::{Failure, MAX_RESPONSE_BYTES, Receipt};
use crate::export::signal::Signal;

struct Resolver;

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move { Ok(Box::new(look_up(name.as_str().into()).await?) as Addrs) })
    }
}

/// Any other redirect would drop the request's body, or take our headers to another server.
fn follow_if_safe(attempt: Attempt<'_>) -> Action {
    let is_same_server =
        attempt.previous().iter().all(|url| url.origin() == attempt.url().origin());
    let is_safe = matches!(attempt.status().as_u16(), 307 | 308) && is_same_server;
    if is_safe && attempt.previous().len() <= 5 { attempt.follow() } else { attempt.stop() }
}

#[derive(Clone)]
pub struct Client {
    client: reqwest::Client,
    /// The URL ends in a slash after OTLP's usual path, and the receiver has answered that with 404.
    has_stray_slash: Arc<AtomicBool>,
}

impl Client {
    pub fn new(destination: &Destination) -> Result<Self, Failure> {
        let builder = (reqwest::Client::builder().http1_only())
            .dns_resolver(Arc::new(Resolver))
            .redirect(Policy::custom(follow_if_safe));
        let builder = match &destination.endpoint.route {
            // reqwest reads the same variables.
            Route::Proxy(_) => builder,
            #[cfg(unix)]
            Route::Socket(path) => builder.no_proxy().unix_socket(path.clone()),
            _ => builder.no_proxy(),
        };
        #[cfg(feature = "tls")]
        let builder = match &destination.tls {
            Some(tls) => builder.use_preconfigured_tls(tls.config()),
            None => builder,
        };
        let client = builder.build().map_err(|error| Failure::of_connection(&error))?;
        Ok(Self { client, has_stray_slash: Arc::default() })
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
        let post = async |url: &str| {
            let request = self.client.post(url).headers(headers.clone()).body(body.clone());
            request.send().await.map_err(|error| Failure::of_connection(&error.without_url()))
        };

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
        let (head, body) = http::Response::from(response).into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
        read(head.status, &head.headers, body.map(|all| all.to_bytes()).unwrap_or_default())
    }
}

/// `opentelemetry-otlp` could write this, but its `http-json` feature would also make JSON the
/// default protocol of the application's own exporters.
fn json(batch: &Batch) -> io::Result<Vec<u8>> {
    /// serde_json writes these as `null`, and a loss that is NaN must not arrive as 0.
    fn spell_out_non_finite(value: &mut Value) {
        match value {
            Value::Float(number) if number.is_nan() => *value = "NaN".into(),
            Value::Float(f64::INFINITY) => *value = "Infinity".into(),
            Value::Float(f64::NEG_INFINITY) => *value = "-Infinity".into(),
            Value::Array(items) => items.iter_mut().for_each(spell_out_non_finite),
            Value::Map(pairs) => {
                pairs.iter_mut().for_each(|pair| spell_out_non_finite(&mut pair.1))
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
    spell_out_non_finite(&mut tree);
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
