//! A program on rustls with ring as its only provider.

fn main() {
    own_tls::between_exports(own_tls::use_rustls);
}
