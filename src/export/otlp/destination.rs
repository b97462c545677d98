//! Where one signal goes: the `OTEL_EXPORTER_OTLP_*` variables, checked.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use super::settings::{export_timeout, timeout};
use crate::base::{Error, Setting};
use crate::export::signal::Signal;

#[derive(Clone, Copy)]
pub enum Protocol {
    #[cfg(feature = "http")]
    Http,
    #[cfg(feature = "grpc")]
    Grpc,
}

impl Protocol {
    pub fn is_grpc(self) -> bool {
        match self {
            #[cfg(feature = "http")]
            Self::Http => false,
            #[cfg(feature = "grpc")]
            Self::Grpc => true,
        }
    }
}

/// It has no `Debug`, since its headers are secrets.
pub struct Destination {
    pub signal: Signal,
    pub protocol: Protocol,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub gzip: bool,
    /// For one attempt, and for all attempts at one request.
    pub timeout: Duration,
    pub retry_for: Duration,
}

impl Destination {
    /// `None` if the signal is not to be exported.
    pub fn from_env(signal: Signal) -> Result<Option<Self>, Error> {
        if signal.requested_by()?.is_none() {
            return Ok(None);
        }
        let protocol = protocol(signal)?;
        let retry_for = export_timeout(signal)?;
        let compression = signal.setting("COMPRESSION")?;
        Ok(Some(Self {
            signal,
            protocol,
            uri: uri(signal, protocol)?,
            headers: signal.setting("HEADERS")?.map_or(Ok(HeaderMap::new()), |s| headers(&s))?,
            gzip: compression
                .map_or(Ok(false), |s| s.one_of(&[("gzip", true), ("none", false)]))?,
            timeout: timeout(signal.setting("TIMEOUT")?, 10_000)?.min(retry_for),
            retry_for,
        }))
    }

    pub fn is_secure(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    /// A receiver's words, less any of our headers' values that it repeats.
    pub fn censor(&self, words: &str) -> String {
        let values = self.headers.values().map(|value| String::from_utf8_lossy(value.as_bytes()));
        values.fold(words.into(), |words, value| {
            // The token of `Bearer TOKEN` may come back alone.
            value.split_whitespace().fold(words, |words: String, secret| words.replace(secret, "…"))
        })
    }

    pub fn shown(&self) -> String {
        without_secrets(&self.uri.to_string())
    }
}

fn protocol(signal: Signal) -> Result<Protocol, Error> {
    let default =
        || Setting { name: "OTEL_EXPORTER_OTLP_PROTOCOL".into(), value: "http/protobuf".into() };
    let setting = signal.setting("PROTOCOL")?.unwrap_or_else(default);
    match setting.one_of(&[("http/protobuf", "http"), ("grpc", "grpc")])? {
        #[cfg(feature = "http")]
        "http" => Ok(Protocol::Http),
        #[cfg(feature = "grpc")]
        "grpc" => Ok(Protocol::Grpc),
        feature => Err(setting.reject(format!(
            "enable tracing-gpu's `{feature}` feature, or choose the other protocol"
        ))),
    }
}

fn uri(signal: Signal, protocol: Protocol) -> Result<Uri, Error> {
    let port = if protocol.is_grpc() { 4317 } else { 4318 };
    let example = format!("http://localhost:{port}");
    let default = || Setting { name: "OTEL_EXPORTER_OTLP_ENDPOINT".into(), value: example.clone() };
    let setting = signal.setting("ENDPOINT")?.unwrap_or_else(default);
    let reject =
        |remedy: &str| Error::setting(&setting.name, without_secrets(&setting.value), remedy);

    let insecure = signal.setting("INSECURE")?.map(|s| s.boolean()).transpose()?;
    let (scheme, rest) = match (setting.value.split_once("://"), insecure) {
        (Some((scheme, rest)), _) => (scheme.to_lowercase(), rest),
        (None, Some(true)) => ("http".into(), &*setting.value),
        (None, Some(false)) => ("https".into(), &*setting.value),
        (None, None) => {
            return Err(reject(
                "start it with http:// or https://, or set OTEL_EXPORTER_OTLP_INSECURE=true",
            ));
        }
    };
    match &*scheme {
        "http" => {}
        "https" if cfg!(feature = "tls") => {}
        "https" => return Err(reject("https needs tracing-gpu's `tls` feature")),
        _ => return Err(reject("start it with http:// or https://")),
    }

    let (address, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
    let address = address.trim_end_matches('/');
    // In gRPC it would come before the method's name.
    let (mut path, query) = (String::new(), if protocol.is_grpc() { "" } else { query });
    // A signal's own endpoint is used as it is; the common one is a base.
    if !protocol.is_grpc() && signal.own_setting("ENDPOINT")?.is_none() {
        path = format!("/v1/{}", signal.name());
    }
    let malformed = || reject(&format!("write a URL such as {example}"));
    let uri: Uri = format!("{scheme}://{address}{path}{query}").parse().map_err(|_| malformed())?;
    let authority = uri.authority().filter(|a| !a.host().is_empty()).ok_or_else(malformed)?;
    if authority.as_str().contains('@') {
        return Err(reject("put the credentials in OTEL_EXPORTER_OTLP_HEADERS, not in the URL"));
    }
    // `Uri` accepts a port that is no number, and would then connect to port 80.
    if authority.as_str() != authority.host() && authority.port().is_none() {
        return Err(malformed());
    }
    Ok(uri)
}

fn without_secrets(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let (user, rest) = rest.rsplit_once('@').map_or(("", rest), |(_, host)| ("…@", host));
    let (rest, query) = rest.split_once('?').map_or((rest, ""), |(rest, _)| (rest, "?…"));
    format!("{scheme}{user}{rest}{query}")
}

fn headers(setting: &Setting) -> Result<HeaderMap, Error> {
    let headers = setting.pairs(|name, value| {
        let mut value = HeaderValue::from_bytes(&Vec::from_iter(percent_decode_str(value))).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::from_bytes(name.as_bytes()).ok()?, value))
    });
    Ok(headers?.into_iter().collect())
}
