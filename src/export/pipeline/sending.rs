//! Empties one queue: encodes its batches at once, and sends several at a time.
//!
//! So during an outage the backlog is bytes, which are a third of the size and can be counted.

use std::io;
use std::sync::Arc;

use tokio::sync::Semaphore;

use super::items::Item;
use super::queue::ExportQueue;
use super::runtime::Task;
use crate::base::Loss;
use crate::export::otlp::{Batch, SendOutcome, Sender};

pub fn task<T: Item + Send + 'static>(
    queue: Arc<ExportQueue<T>>,
    sender: Sender,
    encode: impl Fn(Vec<T>) -> io::Result<Batch> + Send + 'static,
) -> Task {
    let room = Arc::new(Semaphore::new(queue.limits.bytes));
    let (turns, sender) =
        (Arc::new(Semaphore::new(queue.limits.requests_at_once)), Arc::new(sender));
    Box::pin(async move {
        while let Some((items, in_flight)) = queue.next_batch().await {
            let lost = items.iter().map(T::losses).sum();
            let stored = encode(items).map_err(|_| Loss::Rejected).and_then(|batch| {
                // A batch that is larger than all the room may still have it to itself.
                let size = batch.body.len().min(queue.limits.bytes) as u32;
                Ok((room.clone().try_acquire_many_owned(size).map_err(|_| Loss::QueueFull)?, batch))
            });
            let (space, batch) = match stored {
                Ok(stored) => stored,
                Err(loss) => {
                    queue.finish_part(
                        &in_flight,
                        SendOutcome { count: in_flight.count, lost, loss },
                    );
                    queue.finish(in_flight);
                    tokio::task::yield_now().await;
                    continue;
                }
            };
            let (queue, turns, sender) = (queue.clone(), turns.clone(), sender.clone());
            tokio::spawn(async move {
                // The semaphore is fair, so batches start in their order.
                let (_space, _turn) = (space, turns.acquire().await);
                let finish = |part| queue.finish_part(&in_flight, part);
                sender.send(batch, queue.closing.subscribe(), finish).await;
                queue.finish(in_flight);
            });
            tokio::task::yield_now().await;
        }
    })
}
