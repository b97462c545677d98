//! Sends one queue's batches to its destination, and retries those that may yet succeed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper_util::client::legacy::connect::Connect;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;

use super::client::{self, Failure, Transport};
use super::destination::{Destination, Protocol};
use super::queue::{Loss, Queue};
use super::runtime::Task;
use crate::base::{Error, Notices};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const RETRY_FOR: Duration = Duration::from_secs(60);
/// So that a collector that is down does not make every exit take its whole deadline.
const RETRY_WHILE_CLOSING_FOR: Duration = Duration::from_secs(1);

pub struct Delivery {
    destination: Destination,
    transport: Box<dyn Transport>,
    notices: Arc<Notices>,
}

impl Delivery {
    pub fn new(destination: Destination, notices: Arc<Notices>) -> Result<Self, Error> {
        let transport = match destination.is_secure() {
            #[cfg(feature = "tls")]
            true => transport(&destination, super::tls::connector(&destination)?),
            // Without the feature `Destination` refuses https, and so would this connector.
            _ => transport(&destination, client::tcp()),
        };
        Ok(Self { destination, transport, notices })
    }

    pub fn task<T: Send + 'static>(
        mut self,
        queue: Arc<Queue<T>>,
        encode: impl Fn(Vec<T>) -> Vec<u8> + Send + 'static,
    ) -> Task {
        Box::pin(async move {
            loop {
                let batch = queue.next_batch().await;
                let count = batch.len() as u64;
                let request = encode(batch).into();
                let lost = match self.send_with_retries(request, &queue).await {
                    Ok(response) => self.partly_rejected(response),
                    Err(Failure::Transient(_)) => Some((Loss::Unreachable, count)),
                    Err(_) => Some((Loss::Rejected, count)),
                };
                queue.finish(count, lost);
            }
        })
    }

    async fn send_with_retries<T>(
        &mut self,
        request: Bytes,
        queue: &Queue<T>,
    ) -> Result<Bytes, Failure> {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            let timeout = self.destination.timeout;
            let result = tokio::time::timeout(timeout, self.transport.send(request.clone())).await;
            let result = result
                .unwrap_or_else(|_| Err(Failure::Transient(format!("no answer in {timeout:?}"))));
            let Err(failure) = &result else { return result };
            self.explain(failure);
            let has_time = match queue.closing_since() {
                Some(since) => {
                    pause = FIRST_PAUSE;
                    since.elapsed() < RETRY_WHILE_CLOSING_FOR
                }
                None => began.elapsed() < RETRY_FOR,
            };
            if !has_time || !matches!(failure, Failure::Transient(_)) {
                return result;
            }
            // The jitter keeps a thousand ranks from returning to a restarted collector at once.
            queue.pause(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    fn partly_rejected(&self, response: Bytes) -> Option<(Loss, u64)> {
        // The responses of all three signals have this shape.
        let partial = ExportTraceServiceResponse::decode(response).ok()?.partial_success?;
        let count = u64::try_from(partial.rejected_spans).ok().filter(|&count| count > 0)?;
        self.explain(&Failure::Rejected(format!(
            "{count} of a batch: {:?}",
            partial.error_message
        )));
        Some((Loss::Rejected, count))
    }

    fn explain(&self, failure: &Failure) {
        let Destination { signal, protocol, uri, .. } = &self.destination;
        let (name, receiver) = (signal.name(), self.destination.shown());
        let (cause, message) = match failure {
            Failure::Transient(why) => {
                let hint = match (protocol.is_grpc(), uri.port_u16()) {
                    (false, Some(4317)) => {
                        "; port 4317 is usually OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
                    }
                    (true, Some(4318)) => "; gRPC is usually on port 4317",
                    _ => "",
                };
                ("unreachable", format!("cannot send {name} to {receiver} ({why}), retrying{hint}"))
            }
            Failure::Unsupported(why) => {
                let switch = signal.exporter_variable();
                let remedy = format!("check the endpoint, or set {switch}=none");
                ("unsupported", format!("{receiver} does not take {name} ({why}); {remedy}"))
            }
            Failure::Rejected(why) => ("rejected", format!("{receiver} rejected {name} ({why})")),
        };
        self.notices.once(name, cause, message);
    }
}

fn transport<C>(destination: &Destination, connector: C) -> Box<dyn Transport>
where
    C: Connect + Clone + Send + Sync + 'static,
{
    match destination.protocol {
        #[cfg(feature = "http")]
        Protocol::Http => Box::new(super::http::Http::new(destination, connector)),
        #[cfg(feature = "grpc")]
        Protocol::Grpc => Box::new(super::grpc::Grpc::new(destination, connector)),
    }
}
