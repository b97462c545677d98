//! What the two protocols share: the connection, and the ways a request fails.

use std::error::Error as StdError;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Builder, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};

pub const USER_AGENT: &str = concat!("tracing-gpu/", env!("CARGO_PKG_VERSION"));

/// An OTLP response is a count and a message.
pub const MAX_RESPONSE_BYTES: usize = 1 << 20;

pub type Reply<'a> = Pin<Box<dyn Future<Output = Result<Bytes, Failure>> + Send + 'a>>;

pub trait Transport: Send + Sync {
    /// Sends one encoded request, and returns the encoded response.
    fn send(&self, request: Bytes) -> Reply<'_>;
}

pub enum Failure {
    /// Worth another try.
    Transient {
        why: String,
        retry_after: Option<Duration>,
    },
    TooLarge,
    /// The receiver does not take this signal.
    Unsupported(String),
    Rejected(String),
}

impl Failure {
    pub fn transient(why: String) -> Self {
        Self::Transient { why, retry_after: None }
    }

    /// hyper's own message is only "client error"; the cause is at the end of the chain.
    pub fn of_connection(error: &(dyn StdError + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |&error| error.source()).last();
        Self::transient(cause.unwrap_or(error).to_string())
    }
}

pub fn tcp() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector
}

pub fn builder() -> Builder {
    let mut builder = Client::builder(TokioExecutor::new());
    builder.pool_timer(TokioTimer::new());
    builder
}
