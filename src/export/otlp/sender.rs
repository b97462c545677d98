//! Sends a batch to its destination, in as many requests and attempts as that takes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper_util::client::legacy::connect::Connect;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::batch::Batch;
use super::client::{self, Failure, Transport};
use super::destination::{Destination, Protocol};
use super::queue::{Closing, Finished};
use crate::base::{Error, Loss, Notices, lock};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_HINT: Duration = Duration::from_secs(300);
/// So that a collector that is down does not make every exit take its whole deadline.
const RETRY_WHILE_CLOSING_FOR: Duration = Duration::from_secs(1);
/// Below the 4 MiB that gRPC servers take by default.
const LARGEST_REQUEST: usize = 3 << 20;

pub struct Sender {
    destination: Destination,
    transport: Box<dyn Transport>,
    /// As from `batch::header`.
    resource: Vec<u8>,
    /// It halves when a request is refused for its size, and grows back with each that is taken.
    largest_request: AtomicUsize,
    /// A receiver's hint holds back every request, not only the one that got it.
    not_before: Mutex<Instant>,
    notices: Arc<Notices>,
}

impl Sender {
    pub fn new(
        destination: Destination,
        resource: Vec<u8>,
        notices: Arc<Notices>,
    ) -> Result<Self, Error> {
        let transport = match destination.is_secure() {
            #[cfg(feature = "tls")]
            true => transport(&destination, super::tls::connector(&destination)?),
            // Without the feature `Destination` refuses https, and so would this connector.
            _ => transport(&destination, client::tcp()),
        };
        let (largest_request, not_before) = (LARGEST_REQUEST.into(), Instant::now().into());
        Ok(Self { destination, transport, resource, largest_request, not_before, notices })
    }

    /// Reports each request as it ends, since shutdown may come before the next one does.
    pub async fn send(
        &self,
        batch: &Batch,
        mut closing: watch::Receiver<Closing>,
        finish: impl Fn(Finished),
    ) {
        let mut next = 0;
        while next < batch.len() {
            let count =
                batch.fitting(next..batch.len(), self.largest_request.load(Ordering::Relaxed));
            let request = batch.request(&self.resource, next..next + count);
            let (loss, lost) = match self.send_with_retries(request, &mut closing).await {
                Ok(response) => {
                    let grown = |size: usize| LARGEST_REQUEST.min(size + size.div_ceil(16));
                    self.largest_request.update(Ordering::Relaxed, Ordering::Relaxed, grown);
                    (Loss::Rejected, self.partly_rejected(response).min(count as u64))
                }
                Err(Failure::TooLarge) if batch.fitting(next..next + count, 0) < count => {
                    self.largest_request
                        .fetch_min(batch.size(next..next + count) / 2, Ordering::Relaxed);
                    continue;
                }
                Err(Failure::Transient { .. }) => (Loss::Unreachable, count as u64),
                Err(failure) => {
                    self.explain(&failure);
                    (Loss::Rejected, count as u64)
                }
            };
            finish(Finished { count, lost, loss });
            next += count;
        }
    }

    async fn send_with_retries(
        &self,
        request: Bytes,
        closing: &mut watch::Receiver<Closing>,
    ) -> Result<Bytes, Failure> {
        let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            self.wait_as_hinted(closing).await?;
            let limit = self.destination.timeout;
            let result = timeout(limit, self.transport.send(request.clone())).await;
            let result = result
                .unwrap_or_else(|_| Err(Failure::transient(format!("no answer in {limit:?}"))));
            let Err(failure @ Failure::Transient { retry_after, .. }) = &result else {
                return result;
            };
            self.explain(failure);
            // The jitter keeps a thousand ranks from returning to a restarted collector at once.
            if let Some(hint) = retry_after {
                let wait = (*hint).min(LONGEST_HINT).mul_f64(1.0 + fastrand::f64() / 5.0);
                let mut not_before = lock(&self.not_before);
                *not_before = (*not_before).max(Instant::now() + wait);
            }
            let has_time = match *closing.borrow_and_update() {
                Some((since, _)) => {
                    pause = FIRST_PAUSE;
                    since.elapsed() < RETRY_WHILE_CLOSING_FOR
                }
                None => began.elapsed() < self.destination.retry_for,
            };
            if !has_time {
                return result;
            }
            _ = timeout(pause.mul_f64(0.5 + fastrand::f64()), closing.changed()).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Fails at once if shutdown would end before the wait.
    async fn wait_as_hinted(&self, closing: &mut watch::Receiver<Closing>) -> Result<(), Failure> {
        loop {
            let wait = lock(&self.not_before).saturating_duration_since(Instant::now());
            let time_left = closing.borrow_and_update().map(|(_, deadline)| deadline.remaining());
            match time_left {
                _ if wait.is_zero() => return Ok(()),
                Some(left) if left <= wait => {
                    return Err(Failure::transient("it asked us to wait".into()));
                }
                Some(_) => sleep(wait).await,
                None => _ = timeout(wait, closing.changed()).await,
            }
        }
    }

    fn partly_rejected(&self, response: Bytes) -> u64 {
        // The responses of all three signals have this shape.
        let response = ExportTraceServiceResponse::decode(response).unwrap_or_default();
        let partial = response.partial_success.unwrap_or_default();
        let count = u64::try_from(partial.rejected_spans).unwrap_or(0);
        let (name, words) =
            (self.destination.signal.name(), self.destination.censor(&partial.error_message));
        if count > 0 {
            self.explain(&Failure::Rejected(format!("{count} of a batch: {words:?}")));
        } else if !words.is_empty() {
            let receiver = self.destination.shown();
            self.notices.once(
                name,
                "remark",
                format_args!("{receiver} took the {name}, but says {words:?}"),
            );
        }
        count
    }

    fn explain(&self, failure: &Failure) {
        let Destination { signal, protocol, uri, .. } = &self.destination;
        let (name, receiver) = (signal.name(), self.destination.shown());
        let (cause, message) = match failure {
            Failure::Transient { why, .. } => {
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
            Failure::TooLarge => {
                let remedy = "shorten its fields, or set OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT";
                (
                    "too large",
                    format!("{receiver} refused an item of the {name} for its size; {remedy}"),
                )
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
