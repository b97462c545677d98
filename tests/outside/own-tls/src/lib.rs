//! What these programs share.

use std::time::Duration;

/// Exports one span before the program's own work, and one after it.
pub fn between_exports(own_work: impl FnOnce()) {
    let telemetry = tracing_gpu::init().unwrap();
    drop(tracing_gpu::tracing::info_span!("work").entered());
    telemetry.flush(Duration::from_secs(5));
    own_work();
    drop(tracing_gpu::tracing::info_span!("work").entered());
}

/// Lets rustls choose its provider, as most programs do, and prints whether that one has a
/// post-quantum key exchange.
#[allow(deprecated)]
#[cfg(feature = "rustls")]
pub fn use_rustls() {
    assert!(rustls::crypto::CryptoProvider::get_default().is_none(), "a provider was installed");
    let builder = rustls::ClientConfig::builder();
    let groups = format!("{:?}", builder.crypto_provider().kx_groups);
    println!("post-quantum: {}", groups.contains("MLKEM"));
}
