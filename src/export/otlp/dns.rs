//! Name lookups that fail when no thread can be started. tokio's own would panic.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use tokio::sync::oneshot;

use crate::base::Worker;

pub async fn look_up(host: String) -> io::Result<std::vec::IntoIter<SocketAddr>> {
    let (answer, answered) = oneshot::channel();
    Worker::spawn("tgpu-dns", move || drop(answer.send((host, 0).to_socket_addrs())))?;
    answered.await.map_err(io::Error::other)?
}
