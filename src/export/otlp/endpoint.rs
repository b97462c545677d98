//! Where a signal's requests go, and by which way: the endpoint and proxy variables, checked.

use std::net::IpAddr;
use std::path::PathBuf;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use super::secrets::without_secrets;
use crate::base::{Error, Notices, Setting};
use crate::export::options::ExportOptions;
use crate::export::signal::Signal;

/// It has no `Debug`, since its URL may hold secrets.
#[derive(Clone)]
pub struct Endpoint {
    pub uri: Uri,
    pub route: Route,
}

#[derive(Clone)]
pub enum Route {
    Direct,
    Proxy(Box<Intercept>),
    Socket(PathBuf),
}

impl Endpoint {
    pub fn new(
        signal: Signal,
        is_grpc: bool,
        options: &ExportOptions,
        notices: &Notices,
    ) -> Result<Self, Error> {
        let example = format!("http://localhost:{}", if is_grpc { 4317 } else { 4318 });
        let default =
            || Setting { name: "OTEL_EXPORTER_OTLP_ENDPOINT".into(), value: example.clone() };
        let setting = signal.endpoint(options)?.unwrap_or_else(default);
        let reject =
            |remedy: &str| Error::setting(&setting.name, without_secrets(&setting.value), remedy);
        let malformed = || reject(&format!("write a URL such as {example}"));
        let path = if is_grpc { String::new() } else { format!("/v1/{}", signal.name()) };

        if let Some((scheme, socket)) = setting.value.split_once(':')
            && scheme.eq_ignore_ascii_case("unix")
        {
            let socket = socket.strip_prefix("//").unwrap_or(socket);
            if socket.is_empty() || !cfg!(unix) {
                return Err(reject("name a socket, as in unix:///run/otel.sock, and only on Unix"));
            }
            let uri = format!("http://localhost{path}").parse().map_err(|_| malformed())?;
            return Ok(Self { uri, route: Route::Socket(socket.into()) });
        }

        let insecure = signal.shared("INSECURE", notices, Setting::boolean);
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
            _ => return Err(reject("start it with http://, https:// or unix://")),
        }

        // A fragment is never sent, and would take the signal's path with it.
        let rest = rest.split_once('#').map_or(rest, |(rest, _)| rest);
        let (address, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
        let base = address.trim_end_matches('/');
        // The same setting often feeds the application's own exporter, which wants the whole URL.
        let base = base.strip_suffix("/v1/traces").unwrap_or(base);
        let url = if is_grpc {
            // A query would come before the method's name.
            format!("{scheme}://{base}")
        } else if options.endpoint.is_none() && signal.own_setting("ENDPOINT")?.is_some() {
            format!("{scheme}://{rest}")
        } else {
            format!("{scheme}://{base}{path}{query}")
        };
        let uri: Uri = url.parse().map_err(|_| malformed())?;
        let authority = uri.authority().filter(|a| !a.host().is_empty()).ok_or_else(malformed)?;
        if authority.as_str().contains('@') {
            let remedy = "put the credentials in OTEL_EXPORTER_OTLP_HEADERS, not in the URL";
            return Err(reject(remedy));
        }
        // `Uri` accepts a port that is no number, and would then connect to port 80.
        if authority.as_str() != authority.host() && authority.port().is_none() {
            return Err(malformed());
        }
        Ok(Self { route: route(&uri, is_grpc, &Matcher::from_env()), uri })
    }

    pub fn shown(&self) -> String {
        match &self.route {
            Route::Socket(path) => without_secrets(&format!("unix://{}", path.display())),
            _ => without_secrets(&self.uri.to_string()),
        }
    }

    pub fn proxy(&self) -> Option<&Intercept> {
        match &self.route {
            Route::Proxy(proxy) => Some(proxy),
            _ => None,
        }
    }

    /// The proxy, if it reads each request and passes it on. Any other only carries the connection.
    pub fn forwarding_proxy(&self) -> Option<&Intercept> {
        let speaks_http =
            |proxy: &&Intercept| matches!(proxy.uri().scheme_str(), Some("http" | "https"));
        self.proxy().filter(speaks_http).filter(|_| !is_https(&self.uri))
    }
}

pub fn is_https(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

/// The host, without the brackets of an IPv6 address.
pub fn bare_host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn route(uri: &Uri, is_grpc: bool, proxies: &Matcher) -> Route {
    let is_local = |uri: &Uri| {
        let host = bare_host(uri);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|a: IpAddr| a.is_loopback())
    };
    // A proxy on another machine cannot reach a collector on this machine's loopback.
    let proxy = proxies.intercept(uri).filter(|proxy| !is_local(uri) || is_local(proxy.uri()));
    // As in gRPC's own clients, `HTTP_PROXY` is for plain HTTP only: few proxies would tunnel to it.
    let can_tunnel = |proxy: &Intercept| is_https(uri) && proxy.uri().scheme_str() == Some("http");
    let proxy = proxy.filter(|proxy| !is_grpc || can_tunnel(proxy));
    proxy.map_or(Route::Direct, |proxy| Route::Proxy(proxy.into()))
}

#[test]
fn a_proxy_is_used_only_where_it_can_work() {
    for (endpoint, is_grpc, proxy, is_used) in [
        ("http://collector:4318", false, "http://proxy", true),
        ("http://collector:4317", true, "http://proxy", false),
        ("https://collector:4317", true, "http://proxy", true),
        ("https://collector:4317", true, "socks5://proxy", false),
        ("http://localhost:4318", false, "http://proxy", false),
        ("http://[::1]:4318", false, "http://proxy", false),
        ("http://localhost:4318", false, "http://127.0.0.1:3128", true),
    ] {
        let route =
            route(&Uri::from_static(endpoint), is_grpc, &Matcher::builder().all(proxy).build());
        assert_eq!(matches!(route, Route::Proxy(_)), is_used, "{endpoint} {proxy}");
    }
}
