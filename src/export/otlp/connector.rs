//! Opens a connection to the receiver, for HTTP and gRPC alike: by TCP, a Unix socket or a proxy,
//! and then through TLS for `https`.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::proxy::{SocksV4, SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Intercept;
use tokio::sync::oneshot;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt, service_fn};

use super::destination::Destination;
use super::endpoint::{Endpoint, Route, bare_host, is_https};
use crate::base::Worker;

/// TCP probes an idle connection this often, and gives it up after three times as long.
const PROBE_EVERY: Duration = Duration::from_secs(10);

type Socket = Box<dyn Io>;
type Connecting = Pin<Box<dyn Future<Output = Result<Socket, BoxError>> + Send>>;

/// Whatever address it is called with, it connects to its own endpoint.
pub type Connector = BoxCloneSyncService<Uri, Transport, BoxError>;

pub fn connector(destination: &Destination) -> Connector {
    let dialer = Arc::new(Dialer {
        endpoint: destination.endpoint.clone(),
        #[cfg(feature = "tls")]
        tls: tls_config(destination),
    });
    Connector::new(service_fn(move |_| dialer.clone().connect()))
}

struct Dialer {
    endpoint: Endpoint,
    #[cfg(feature = "tls")]
    tls: Result<Arc<rustls::ClientConfig>, &'static str>,
}

impl Dialer {
    async fn connect(self: Arc<Self>) -> Result<Transport, BoxError> {
        let Endpoint { uri, route } = &self.endpoint;
        let stream = match route {
            Route::Direct => tcp(uri.clone()).await?,
            Route::Proxy(proxy) => self.through(proxy).await?,
            #[cfg(unix)]
            Route::Socket(path) => {
                Box::new(hyper_util::rt::TokioIo::new(tokio::net::UnixStream::connect(path).await?))
            }
            #[cfg(not(unix))]
            Route::Socket(_) => return Err("only Unix has such sockets".into()),
        };
        let socket = self.secure_if_https(stream, uri).await?;
        Ok(Transport { socket, is_forwarded: self.endpoint.forwarding_proxy().is_some() })
    }

    async fn through(self: &Arc<Self>, proxy: &Intercept) -> Result<Socket, BoxError> {
        let (uri, address) = (&self.endpoint.uri, proxy.uri().clone());
        let this = self.clone();
        let to_proxy = service_fn(move |address: Uri| -> Connecting {
            let this = this.clone();
            Box::pin(
                async move { this.secure_if_https(tcp(address.clone()).await?, &address).await },
            )
        });
        if self.endpoint.forwarding_proxy().is_some() {
            return dial(to_proxy, address).await;
        }
        // As for curl, only `socks4a` and `socks5h` leave the host's name to the proxy.
        let target = match proxy.uri().scheme_str() {
            Some("socks4") => resolved(uri, SocketAddr::is_ipv4).await?,
            Some("socks5") => resolved(uri, |_| true).await?,
            _ => uri.clone(),
        };
        let connecting = match proxy.uri().scheme_str() {
            Some("socks4" | "socks4a") => dial(SocksV4::new(address, to_proxy), target),
            Some("socks5" | "socks5h") => {
                let mut socks = SocksV5::new(address, to_proxy);
                if let Some((user, password)) = proxy.raw_auth() {
                    socks = socks.with_auth(user.into(), password.into());
                }
                dial(socks, target)
            }
            _ => {
                let mut tunnel = Tunnel::new(address, to_proxy);
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                dial(tunnel, target)
            }
        };
        connecting.await
    }

    async fn secure_if_https(&self, stream: Socket, peer: &Uri) -> Result<Socket, BoxError> {
        if !is_https(peer) {
            return Ok(stream);
        }
        #[cfg(feature = "tls")]
        {
            use hyper_util::rt::TokioIo;
            let connector = tokio_rustls::TlsConnector::from(self.tls.clone()?);
            let name = bare_host(peer).to_owned().try_into()?;
            Ok(Box::new(TokioIo::new(connector.connect(name, TokioIo::new(stream)).await?)))
        }
        #[cfg(not(feature = "tls"))]
        Err("an https proxy needs tracing-gpu's `tls` feature".into())
    }
}

/// The box hides the service's type, for which rustc cannot prove that an `async fn` is `Send`.
fn dial<S>(service: S, address: Uri) -> Connecting
where
    S: Service<Uri, Response = Socket, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    Box::pin(async move { service.oneshot(address).await.map_err(Into::into) })
}

#[cfg(feature = "tls")]
fn tls_config(destination: &Destination) -> Result<Arc<rustls::ClientConfig>, &'static str> {
    let tls = destination.tls.as_ref().ok_or("the certificates for an https proxy did not load")?;
    let mut config = tls.config().ok_or(
        "on this CPU, https needs a rustls provider in the program: \
         cargo add rustls@0.23 --no-default-features --features ring",
    )?;
    if destination.protocol == super::destination::Protocol::Grpc {
        config.alpn_protocols = vec![b"h2".into()];
    }
    Ok(config.into())
}

async fn tcp(address: Uri) -> Result<Socket, BoxError> {
    let mut tcp =
        HttpConnector::new_with_resolver(service_fn(|name: Name| look_up(name.to_string())));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(PROBE_EVERY));
    tcp.set_keepalive_interval(Some(PROBE_EVERY));
    tcp.set_keepalive_retries(Some(3));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(PROBE_EVERY * 3));
    Ok(Box::new(tcp.oneshot(address).await?))
}

/// The URL's host as an address. hyper's SOCKS clients would block the runtime to look it up.
async fn resolved(uri: &Uri, is_usable: fn(&SocketAddr) -> bool) -> Result<Uri, BoxError> {
    let mut found = look_up(bare_host(uri).into()).await?;
    let mut address =
        found.find(is_usable).ok_or("the host has no address that the proxy takes")?;
    address.set_port(uri.port_u16().unwrap_or(if is_https(uri) { 443 } else { 80 }));
    Ok(address.to_string().parse()?)
}

/// tokio's own lookup would panic when no thread can be started.
async fn look_up(host: String) -> io::Result<std::vec::IntoIter<SocketAddr>> {
    let (answer, answered) = oneshot::channel();
    Worker::spawn("tgpu-dns", move || drop(answer.send((host, 0).to_socket_addrs())))?;
    answered.await.map_err(io::Error::other)?
}

trait Io: Read + Write + Send + Unpin {}

impl<T: Read + Write + Send + Unpin> Io for T {}

/// A connection of any of those kinds.
pub struct Transport {
    socket: Socket,
    /// A proxy reads the requests, so each must name its whole URL.
    is_forwarded: bool,
}

impl Connection for Transport {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_forwarded)
    }
}

impl Read for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl Write for Transport {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
