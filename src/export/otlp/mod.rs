//! Sends batches to an OTLP receiver, and finds out what became of every item in them.
//!
//! The wire belongs to `opentelemetry-otlp`, `opentelemetry-proto`, reqwest and tonic. What is
//! here is what they leave out: checked settings, long retries, splitting and the receiver's words.
//!
//! | What | Goes through | Because |
//! |---|---|---|
//! | Spans as `http/protobuf` | `opentelemetry-otlp`, whose HTTP client is our backlog, and then reqwest | That client sees every reply, so it can retry, split and count |
//! | Logs and metrics | `opentelemetry-proto`'s conversions, which that exporter would call | Their keys, times and start times need correcting, and the SDK's records are read-only |
//! | `http/json` | The same types' serde form | `opentelemetry-otlp`'s `http-json` feature would make JSON the default of your own exporters, and writes NaN as `null` |
//! | gRPC | tonic's `Channel` and the generated clients | `opentelemetry-otlp` takes a partial success for a whole one and drops a status's message, so losses could not be counted nor batches split |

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
