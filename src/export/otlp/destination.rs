//! How one signal is sent: the builder's settings and the `OTEL_EXPORTER_OTLP_*` variables, checked.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use percent_encoding::percent_decode_str;

use super::batch::Compression;
use super::endpoint::Endpoint;
#[cfg(feature = "tls")]
use super::endpoint::is_https;
#[cfg(feature = "tls")]
use super::tls::Tls;
use crate::base::{Error, Notices, Setting};
use crate::export::options::ExportOptions;
use crate::export::signal::Signal;

const USER_AGENT: &str = concat!("tracing-gpu/", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Protobuf,
    Json,
    Grpc,
}

/// It has no `Debug`, since its headers are secrets.
pub struct Destination {
    pub signal: Signal,
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    /// The user's own.
    pub headers: HeaderMap,
    pub compression: Compression,
    #[cfg(feature = "tls")]
    pub tls: Option<Tls>,
    /// For one attempt, and for all attempts at one request.
    pub timeout: Duration,
    pub retry_for: Duration,
}

impl Destination {
    /// Returns `None` if the signal is not to be exported.
    pub fn new(
        signal: Signal,
        options: &ExportOptions,
        notices: &Notices,
    ) -> Result<Option<Self>, Error> {
        let chosen = options.protocol.as_ref().map(protocol).transpose()?;
        let given_headers = given_headers(options)?;
        if !signal.is_requested(options, notices)? {
            return Ok(None);
        }
        let default = default_protocol(signal.endpoint(options)?);
        let protocol =
            chosen.or_else(|| signal.shared("PROTOCOL", notices, protocol)).unwrap_or(default);
        let endpoint = Endpoint::new(signal, protocol == Protocol::Grpc, options, notices)?;
        let mut headers =
            signal.setting("HEADERS")?.map_or(Ok(HeaderMap::new()), |s| headers(&s))?;
        headers.extend(given_headers);
        let retry_for = match signal {
            Signal::Traces => "OTEL_BSP_EXPORT_TIMEOUT",
            Signal::Metrics => "OTEL_METRIC_EXPORT_TIMEOUT",
            Signal::Logs => "OTEL_BLRP_EXPORT_TIMEOUT",
        };
        // Twice the specification's default, so that a collector may be away for half a minute.
        let retry_for = Setting::shared(retry_for, notices, time_limit);
        let retry_for = retry_for.unwrap_or(Duration::from_secs(60));
        let timeout = signal.shared("TIMEOUT", notices, time_limit);
        let compression = signal.shared("COMPRESSION", notices, compression);
        Ok(Some(Self {
            signal,
            protocol,
            headers,
            compression: compression.unwrap_or(Compression::None),
            #[cfg(feature = "tls")]
            tls: match endpoint.forwarding_proxy() {
                _ if is_https(&endpoint.uri) => Some(Tls::from_env(signal)?),
                // A proxy is the cluster's setting, and so must not stop the program.
                Some(proxy) if is_https(proxy.uri()) => Tls::from_env(signal).ok(),
                _ => None,
            },
            endpoint,
            timeout: timeout.unwrap_or(Duration::from_secs(10)).min(retry_for),
            retry_for,
        }))
    }

    pub fn request_headers(&self) -> HeaderMap {
        let mut headers = self.headers.clone();
        headers.entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        headers
    }
}

/// Port 4317 is OTLP's for gRPC. With a path after it, HTTP is what was meant.
fn default_protocol(endpoint: Option<Setting>) -> Protocol {
    let is_for_grpc =
        endpoint.is_some_and(|url| url.value.trim_end_matches('/').ends_with(":4317"));
    let is_grpc = !cfg!(feature = "http") || is_for_grpc && cfg!(feature = "grpc");
    if is_grpc { Protocol::Grpc } else { Protocol::Protobuf }
}

fn protocol(setting: &Setting) -> Result<Protocol, Error> {
    let (http, grpc) = (("http", cfg!(feature = "http")), ("grpc", cfg!(feature = "grpc")));
    let (protocol, (feature, is_built)) = setting.one_of(&[
        ("http/protobuf", (Protocol::Protobuf, http)),
        ("http/json", (Protocol::Json, http)),
        ("grpc", (Protocol::Grpc, grpc)),
    ])?;
    let missing = || setting.reject(format!("enable tracing-gpu's `{feature}` feature"));
    is_built.then_some(protocol).ok_or_else(missing)
}

fn compression(setting: &Setting) -> Result<Compression, Error> {
    match setting.one_of(&Compression::NAMES)? {
        Compression::Zstd if !cfg!(feature = "zstd") => {
            Err(setting.reject("enable tracing-gpu's `zstd` feature, or use gzip"))
        }
        compression => Ok(compression),
    }
}

/// As the specification says, 0 means none.
fn time_limit(setting: &Setting) -> Result<Duration, Error> {
    let milliseconds =
        if setting.value == "0" { u32::MAX } else { setting.positive("milliseconds")? };
    Ok(Duration::from_millis(milliseconds.into()))
}

fn headers(setting: &Setting) -> Result<HeaderMap, Error> {
    let headers = setting.pairs(|name, value| {
        let mut value = HeaderValue::from_bytes(&Vec::from_iter(percent_decode_str(value))).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::from_bytes(name.as_bytes()).ok()?, value))
    });
    Ok(headers?.into_iter().collect())
}

/// A token that was read from a file ends in a line break, so blanks around a value are dropped.
fn given_headers(options: &ExportOptions) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    for (name, value) in &options.headers {
        let reject = |remedy| Error::setting("Builder::header", "…", remedy);
        let name = HeaderName::from_bytes(name.trim().as_bytes())
            .map_err(|_| reject("give the name alone, with no blank or colon".into()))?;
        let mut value = HeaderValue::from_str(value.trim()).map_err(|_| {
            reject(format!("the value of {name} has a line break or control character"))
        })?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}
