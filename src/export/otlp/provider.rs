//! Chooses the cryptography for TLS, without changing the application's own.
//!
//! rustls picks the process's provider from its Cargo features, and panics if two are on. So we turn
//! on none and install none. Graviola is a provider that needs no feature of rustls.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// The one that the application installed, or else one that it built in, or else Graviola.
pub fn choose() -> Option<Arc<CryptoProvider>> {
    CryptoProvider::get_default().cloned().or_else(|| built_in().or_else(graviola).map(Arc::new))
}

/// `cfg` cannot ask for another crate's features, and rustls's own way to find this provider
/// installs it, or panics. Name resolution can tell: the glob import hides each stand-in only if
/// rustls has a module of that name.
#[allow(dead_code, deprecated, unused_imports, clippy::useless_conversion)]
fn built_in() -> Option<CryptoProvider> {
    mod absent {
        pub fn default_provider() -> Option<super::CryptoProvider> {
            None
        }
    }
    use absent as aws_lc_rs;
    use absent as ring;
    {
        use rustls::crypto::*;
        Option::from(aws_lc_rs::default_provider()).or_else(|| ring::default_provider().into())
    }
}

/// It would panic on a CPU that lacks its instructions.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn graviola() -> Option<CryptoProvider> {
    graviola::util::is_cpu_supported().then(rustls_graviola::default_provider)
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn graviola() -> Option<CryptoProvider> {
    None
}
