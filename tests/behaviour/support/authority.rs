//! A new certificate authority, with certificates for a server on loopback and for a client.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use tokio_rustls::TlsAcceptor;

use super::scratch;

pub struct TestAuthority {
    pub pem_file: PathBuf,
    /// The client's certificate and its key.
    pub client_file: PathBuf,
    /// The second insists on a client's certificate.
    pub(super) acceptors: [TlsAcceptor; 2],
}

impl TestAuthority {
    pub fn new() -> Self {
        let mut root = rcgen::CertificateParams::default();
        root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        root.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
        let root =
            rcgen::CertifiedIssuer::self_signed(root, rcgen::KeyPair::generate().unwrap()).unwrap();
        let [(server, server_key), (client, client_key)] = ["127.0.0.1", "client"].map(|name| {
            let key = rcgen::KeyPair::generate().unwrap();
            (
                rcgen::CertificateParams::new([name.into()])
                    .unwrap()
                    .signed_by(&key, &root)
                    .unwrap(),
                key,
            )
        });
        let [pem_file, client_file] =
            ["authority.pem", "client.pem"].map(|name| scratch().join(name));
        std::fs::write(&pem_file, root.pem()).unwrap();
        std::fs::write(&client_file, client.pem() + &client_key.serialize_pem()).unwrap();

        let mut roots = rustls::RootCertStore::empty();
        roots.add(root.der().clone()).unwrap();
        let provider = Arc::new(rustls_graviola::default_provider());
        let insists = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let insists = insists.build().unwrap();
        let acceptors = [WebPkiClientVerifier::no_client_auth(), insists].map(|verifier| {
            let config = rustls::ServerConfig::builder_with_provider(provider.clone());
            let config = config.with_safe_default_protocol_versions().unwrap();
            let config = config.with_client_cert_verifier(verifier);
            let key = PrivateKeyDer::Pkcs8(server_key.serialize_der().into());
            let mut config = config.with_single_cert(vec![server.der().clone()], key).unwrap();
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            Arc::new(config).into()
        });
        Self { pem_file, client_file, acceptors }
    }
}
