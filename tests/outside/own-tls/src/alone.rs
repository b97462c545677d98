//! A program with no TLS of its own.

fn main() {
    own_tls::between_exports(|| ());
}
