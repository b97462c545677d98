//! Sends a batch to its destination, in as many requests and attempts as that takes.

use std::io;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tokio::time::timeout;

use super::batch::{Batch, Compression, ExportRequest};
use super::destination::{Destination, Protocol};
use super::reply::{Failure, FailureKind, Receipt};
use super::retries::{Closing, Retries};
use super::warnings::ReceiverWarnings;
use crate::base::{Loss, Notices, lock};

/// Below the 4 MiB that gRPC servers take by default.
const LARGEST_REQUEST: usize = 3 << 20;

/// What became of some of a batch's items.
pub struct SendOutcome {
    pub count: usize,
    pub lost: u64,
    pub loss: Loss,
}

#[derive(Clone)]
enum Client {
    #[cfg(feature = "http")]
    Http(super::http::Client),
    #[cfg(feature = "grpc")]
    Grpc(super::grpc::Client),
}

pub struct Sender {
    destination: Destination,
    /// Taking it away makes the next attempt connect anew.
    client: Mutex<Option<Client>>,
    /// It shrinks when a request is refused for its size, and grows back with each that is taken.
    largest_request: Mutex<usize>,
    retries: Retries,
    warnings: ReceiverWarnings,
}

impl Sender {
    pub fn new(destination: Destination, notices: Arc<Notices>) -> Self {
        Self {
            warnings: ReceiverWarnings::new(&destination, notices),
            retries: Retries::new(destination.retry_for),
            destination,
            client: Mutex::default(),
            largest_request: LARGEST_REQUEST.into(),
        }
    }

    pub fn encode(&self, request: impl ExportRequest) -> io::Result<Batch> {
        // The other protocols convert a batch as they send it, and compress it then.
        let is_final = self.destination.protocol == Protocol::Protobuf;
        Batch::of(request, if is_final { self.destination.compression } else { Compression::None })
    }

    /// Reports each request as it ends, since shutdown may come before the next one does.
    pub async fn send(
        &self,
        batch: Batch,
        mut closing: watch::Receiver<Closing>,
        finish: impl Fn(SendOutcome),
    ) {
        let mut parts = vec![batch];
        while let Some(part) = parts.pop() {
            let (count, size) = (part.count, part.body.len());
            if size > *lock(&self.largest_request)
                && let Some([first, second]) = part.halves()
            {
                parts.extend([second, first]);
                continue;
            }
            let outcome = self.retries.run(|| self.attempt(&part), &mut closing).await;
            if let Err(Failure { kind: FailureKind::TooLarge, .. }) = outcome
                && let Some([first, second]) = part.halves()
            {
                // A little over half, so that two unequal halves are not both halved again.
                let mut largest = lock(&self.largest_request);
                *largest = (*largest).min(size / 5 * 3);
                parts.extend([second, first]);
                continue;
            }
            let (loss, lost) = match outcome {
                Ok(receipt) => {
                    let mut largest = lock(&self.largest_request);
                    *largest = LARGEST_REQUEST.min(*largest + largest.div_ceil(16));
                    self.warnings.of_receipt(&receipt);
                    (Loss::Rejected, receipt.rejected.clamp(0, count as i64) as u64)
                }
                Err(Failure { kind: FailureKind::Transient { .. }, .. }) => {
                    (Loss::Unreachable, count as u64)
                }
                Err(failure) => {
                    self.warnings.of_failure(&failure);
                    (Loss::Rejected, count as u64)
                }
            };
            finish(SendOutcome { count, lost, loss });
        }
    }

    async fn attempt(&self, batch: &Batch) -> Result<Receipt, Failure> {
        let limit = self.destination.timeout;
        let result = timeout(limit, self.request(batch)).await.unwrap_or_else(|_| {
            // A balancer may have forgotten the connection, and then nothing will ever close it.
            lock(&self.client).take();
            Err(Failure::transient(format!("no answer in {limit:?}")))
        });
        if let Err(failure @ Failure { kind: FailureKind::Transient { .. }, .. }) = &result {
            self.warnings.of_failure(failure);
        }
        result
    }

    async fn request(&self, batch: &Batch) -> Result<Receipt, Failure> {
        match self.client() {
            #[cfg(feature = "http")]
            Client::Http(client) => client.send(&self.destination, batch).await,
            #[cfg(feature = "grpc")]
            Client::Grpc(client) => client.send(&self.destination, batch).await,
        }
    }

    fn client(&self) -> Client {
        let mut client = lock(&self.client);
        #[cfg(feature = "tls")]
        match self.destination.tls.as_ref().map_or(Ok(false), |tls| tls.renew()) {
            Ok(is_renewed) => drop(client.take_if(|_| is_renewed)),
            Err(error) => self.warnings.of_renewal(&error),
        }
        if let Some(client) = &*client {
            return client.clone();
        }
        // `Destination` takes only the protocols that are built in.
        let new = match self.destination.protocol {
            #[cfg(all(feature = "grpc", feature = "http"))]
            Protocol::Grpc => Client::Grpc(super::grpc::Client::new(&self.destination)),
            #[cfg(feature = "http")]
            _ => Client::Http(super::http::Client::new(&self.destination)),
            #[cfg(not(feature = "http"))]
            _ => Client::Grpc(super::grpc::Client::new(&self.destination)),
        };
        client.insert(new).clone()
    }
}
