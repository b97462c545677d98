//! Sends batches to an OTLP receiver, and finds out what became of every item in them.
//!
//! The wire belongs to `opentelemetry-otlp`, `opentelemetry-proto`, reqwest and tonic. What is
//! here is what they leave out: checked settings, long retries, splitting and the receiver's words.

// Each file imports only those above it.
mod batch;
mod dns;
mod reply;
mod secrets;
#[cfg(feature = "tls")]
mod tls;

mod endpoint;
#[cfg(feature = "http")]
mod stock;

mod destination;

mod complaints;
mod encode;
#[cfg(feature = "grpc")]
mod grpc;
#[cfg(feature = "http")]
mod http;

mod sender;

pub use batch::{Batch, data_points};
pub use destination::Destination;
pub use encode::Encoder;
pub use sender::{Closing, Finished, Sender};
