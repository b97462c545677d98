//! TLS for `https` endpoints, with certificate files that may be replaced while we run.

use std::sync::Mutex;
use std::time::SystemTime;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::provider;
use crate::base::{Error, Setting, lock};
use crate::export::signal::Signal;

/// The authorities, the client's certificate and its key.
type Files = [Option<Setting>; 3];
/// When each file was written and its size, and whether the application has installed a provider.
type Versions = ([Option<(SystemTime, u64)>; 3], bool);

pub struct Tls {
    files: Files,
    loaded: Mutex<(Versions, Option<ClientConfig>)>,
}

impl Tls {
    pub fn from_env(signal: Signal) -> Result<Self, Error> {
        let [roots, chain, key] =
            ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].map(|name| signal.setting(name));
        let files = [roots?, chain?, key?];
        Ok(Self { loaded: Mutex::new((versions(&files), config(&files)?)), files })
    }

    /// Returns `None` while there is no [provider](provider::choose).
    pub fn config(&self) -> Option<ClientConfig> {
        lock(&self.loaded).1.clone()
    }

    /// Loads anew if a file or the provider has changed, and returns whether it did. After an error,
    /// as when only the key has been replaced so far, the earlier ones stay in use.
    pub fn renew(&self) -> Result<bool, Error> {
        let (now, mut loaded) = (versions(&self.files), lock(&self.loaded));
        let has_changed = now != loaded.0;
        if has_changed {
            *loaded = (now, config(&self.files)?);
        }
        Ok(has_changed)
    }
}

fn versions(files: &Files) -> Versions {
    let written = files.each_ref().map(|file| {
        let metadata = std::fs::metadata(&file.as_ref()?.value).ok()?;
        Some((metadata.modified().ok()?, metadata.len()))
    });
    (written, CryptoProvider::get_default().is_some())
}

fn config([authorities, chain, key]: &Files) -> Result<Option<ClientConfig>, Error> {
    let roots = roots(authorities.as_ref())?;
    // That depends on the machine, so it is no error: the same program must start on all of them.
    let Some(provider) = provider::choose() else { return Ok(None) };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::setting("the default rustls provider", "…", error.to_string()))?
        .with_root_certificates(roots);
    match (chain, key) {
        (None, None) => Ok(Some(builder.with_no_client_auth())),
        (Some(chain), Some(key)) => {
            let secret =
                PrivateKeyDer::from_pem_file(&key.value).map_err(|e| unreadable(key, e))?;
            (builder.with_client_auth_cert(certificates(chain)?, secret).map(Some))
                .map_err(|error| key.reject(format!("name the key of {} ({error})", chain.name)))
        }
        (Some(half), None) | (None, Some(half)) => Err(Error::setting(
            &half.name,
            "…",
            "set OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY together",
        )),
    }
}

fn roots(file: Option<&Setting>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    if let Some(file) = file {
        for certificate in certificates(file)? {
            roots.add(certificate).map_err(|error| unreadable(file, error))?;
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
