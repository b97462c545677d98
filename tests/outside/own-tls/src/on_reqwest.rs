//! A program on reqwest with its default TLS. It posts to the URL in its argument.

fn main() {
    own_tls::between_exports(|| {
        let request = reqwest::blocking::Client::new().post(std::env::args().nth(1).unwrap());
        println!("{}", request.header("content-type", "text/plain").send().unwrap().status());
    });
}
