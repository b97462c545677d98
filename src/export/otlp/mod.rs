//! Sends batches to an OTLP receiver, and finds out what became of every item in them.
//!
//! The wire belongs to `opentelemetry-proto`, hyper and tonic. What is here is what they leave out:
//! checked settings, long retries, splitting and the receiver's words.
//!
//! The usual crates are missing on purpose, since Cargo would turn their features on for the
//! application too:
//!
//! | Not used | Because |
//! |---|---|
//! | `opentelemetry-otlp` | Its HTTP features change the default transport of the application's own exporters. Its gRPC exporter takes a partial success for a whole one, so losses could not be counted |
//! | reqwest | It has rustls only with a feature that picks the process's provider, or with one that makes the application's own `Client::new()` panic |

// Each file imports only those above it.
mod batch;
#[cfg(feature = "tls")]
mod provider;
mod reply;
mod secrets;
#[cfg(feature = "tls")]
mod tls;

mod endpoint;

mod destination;
mod retries;

mod connector;
mod warnings;

#[cfg(feature = "grpc")]
mod grpc;
#[cfg(feature = "http")]
mod http;

mod sender;

pub use batch::{ExportRequest, Logs, Metrics, Spans};
pub use destination::Destination;
pub use retries::Closing;
pub use sender::{SendOutcome, Sender};
