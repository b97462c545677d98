//! A program on rustls with its default features.

fn main() {
    own_tls::between_exports(own_tls::use_rustls);
}
