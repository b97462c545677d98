//! Empties one queue: encodes its batches at once, and sends several at a time.
//!
//! So during an outage the backlog is bytes, which are a third of the size and can be counted.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::queue::ExportQueue;
use super::runtime::Task;
use crate::base::{Loss, Weigh};
use crate::export::otlp::{ExportRequest, Sender};

pub fn task<T: Weigh + Send + 'static, R: ExportRequest>(
    queue: Arc<ExportQueue<T>>,
    sender: Sender,
    request: impl Fn(Vec<T>) -> R + Send + 'static,
) -> Task {
    let room = Arc::new(Semaphore::new(queue.limits.bytes));
    let (turns, sender) =
        (Arc::new(Semaphore::new(queue.limits.requests_at_once)), Arc::new(sender));
    Box::pin(async move {
        while let Some((items, in_flight)) = queue.next_batch().await {
            let lost = items.iter().map(T::losses).sum();
            let stored =
                sender.encode(request(items)).map_err(|_| Loss::Rejected).and_then(|batch| {
                    // A batch that is larger than all the room may still have it to itself.
                    let size = batch.body.len().min(queue.limits.bytes) as u32;
                    Ok((
                        room.clone().try_acquire_many_owned(size).map_err(|_| Loss::QueueFull)?,
                        batch,
                    ))
                });
            match stored {
                Ok((space, batch)) => {
                    let (queue, turns, sender) = (queue.clone(), turns.clone(), sender.clone());
                    tokio::spawn(async move {
                        // The semaphore is fair, so batches start in their order.
                        let (_space, _turn) = (space, turns.acquire().await);
                        let finish = |part| queue.finish_part(&in_flight, part);
                        sender.send(batch, queue.closing.subscribe(), finish).await;
                        queue.finish(in_flight);
                    });
                }
                Err(loss) => queue.finish_whole(in_flight, lost, loss),
            }
            tokio::task::yield_now().await;
        }
    })
}
