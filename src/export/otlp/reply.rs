//! What a receiver made of a request, in the same terms for every protocol.

use std::error::Error;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use http::{HeaderMap, StatusCode, header};

/// An OTLP response is a count and a message.
pub const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// The receiver took the request, apart from `rejected` of its items.
#[derive(Default)]
pub struct Receipt {
    pub rejected: i64,
    pub words: String,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    /// The receiver's status, if the request got that far.
    pub status: Option<String>,
    /// What the receiver or the connection said. It may hold our secrets.
    pub words: String,
}

#[derive(Clone, Copy, Debug)]
pub enum FailureKind {
    /// It is worth another try.
    Transient {
        retry_after: Option<Duration>,
    },
    TooLarge,
    /// There is nothing at this endpoint that takes this signal.
    Unsupported,
    Rejected,
}

impl Failure {
    pub fn transient(words: String) -> Self {
        Self { kind: FailureKind::Transient { retry_after: None }, status: None, words }
    }

    /// hyper's own message is only "client error"; the cause is at the end of the chain.
    pub fn of_connection(error: &(dyn Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |&error| error.source()).last();
        let cause = cause.unwrap_or(error);
        cause.downcast_ref().cloned().unwrap_or_else(|| Self::transient(cause.to_string()))
    }

    /// An answer that is no OTLP response. A success here is a web page, as from a sign-in proxy.
    pub fn of_http(status: StatusCode, headers: &HeaderMap, words: String) -> Self {
        let kind = match status.as_u16() {
            429 | 502..=504 => FailureKind::Transient { retry_after: retry_after(headers) },
            413 => FailureKind::TooLarge,
            200..=399 | 404 => FailureKind::Unsupported,
            _ => FailureKind::Rejected,
        };
        let page = if status.is_success() { ", with a web page" } else { "" };
        Self { kind, status: Some(format!("HTTP status {status}{page}")), words }
    }
}

/// It is a number of seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?;
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().map(Duration::from_secs).ok().or_else(until_date)
}

/// The request could not be encoded, and another try would not help.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self { kind: FailureKind::Rejected, status: None, words: error.to_string() }
    }
}

/// It leaves the words out, since they have not been censored.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.status.as_deref().unwrap_or("no answer"))
    }
}

impl Error for Failure {}
