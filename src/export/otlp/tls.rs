//! TLS for `https` endpoints.

use std::sync::Arc;

use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::client;
use super::destination::Destination;
use crate::base::{Error, Setting};
use crate::export::signal::Signal;

pub fn connector(destination: &Destination) -> Result<HttpsConnector<HttpConnector>, Error> {
    let mut tcp = client::tcp();
    tcp.enforce_http(false);
    let builder =
        HttpsConnectorBuilder::new().with_tls_config(config(destination.signal)?).https_only();
    Ok(if destination.protocol.is_grpc() {
        builder.enable_http2().wrap_connector(tcp)
    } else {
        builder.enable_http1().wrap_connector(tcp)
    })
}

fn config(signal: Signal) -> Result<ClientConfig, Error> {
    // Named outright, since rustls panics when it has to choose between two that are compiled in.
    let provider = CryptoProvider::get_default().cloned();
    // ring lacks post-quantum key exchange, but builds with nothing beyond a C compiler. Older
    // rustls releases do not deprecate it, so this cannot be an `expect`.
    #[allow(deprecated)]
    let provider = provider.unwrap_or_else(|| Arc::new(ring::default_provider()));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::setting("the default rustls provider", "…", error.to_string()))?
        .with_root_certificates(roots(signal)?);
    match (signal.setting("CLIENT_CERTIFICATE")?, signal.setting("CLIENT_KEY")?) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(chain), Some(key)) => {
            let secret =
                PrivateKeyDer::from_pem_file(&key.value).map_err(|e| unreadable(&key, e))?;
            (builder.with_client_auth_cert(certificates(&chain)?, secret))
                .map_err(|error| key.reject(format!("name the key of {} ({error})", chain.name)))
        }
        (Some(half), None) | (None, Some(half)) => Err(Error::setting(
            half.name,
            "…",
            "set OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY together",
        )),
    }
}

fn roots(signal: Signal) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    if let Some(file) = signal.setting("CERTIFICATE")? {
        for certificate in certificates(&file)? {
            roots.add(certificate).map_err(|error| unreadable(&file, error))?;
        }
        return Ok(roots);
    }
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        let remedy =
            "this system has no trusted certificates; install them, or name a PEM file here";
        return Err(Error::setting("OTEL_EXPORTER_OTLP_CERTIFICATE", "", remedy));
    }
    Ok(roots)
}

fn certificates(file: &Setting) -> Result<Vec<CertificateDer<'static>>, Error> {
    let text = std::fs::read(&file.value).map_err(|error| unreadable(file, error))?;
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    match CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(unreadable(file, "it holds no certificate")),
        found => found.map_err(|error| unreadable(file, error)),
    }
}

fn unreadable(file: &Setting, cause: impl std::fmt::Display) -> Error {
    // People paste the key itself where its path belongs.
    let shown = if file.value.contains("-----") { "…" } else { &file.value };
    Error::setting(&file.name, shown, format!("give the path of a PEM file ({cause})"))
}
