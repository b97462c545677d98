//! Empties one queue: encodes its batches at once, and sends several at a time.
//!
//! So during an outage the backlog is bytes, which are a third of the size and can be counted.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::batch::Batch;
use super::queue::{Finished, Queue};
use super::runtime::Task;
use super::sender::Sender;
use super::weight::Weigh;
use crate::base::Loss;

pub fn task<T: Weigh + Send + 'static>(
    queue: Arc<Queue<T>>,
    sender: Sender,
    encode: impl Fn(&mut Vec<T>) -> Batch + Send + 'static,
) -> Task {
    let room = Arc::new(Semaphore::new(queue.limits.bytes));
    let (turns, sender) =
        (Arc::new(Semaphore::new(queue.limits.requests_at_once)), Arc::new(sender));
    Box::pin(async move {
        let mut items = Vec::new();
        loop {
            let ticket = queue.next_batch(&mut items).await;
            let mut batch = encode(&mut items);
            // A batch that is larger than all the room may still have it to itself.
            let size = batch.seal().min(queue.limits.bytes) as u32;
            let Ok(space) = room.clone().try_acquire_many_owned(size) else {
                let (count, loss) = (ticket.count, Loss::QueueFull);
                queue.finish_part(&ticket, Finished { count, lost: count as u64, loss });
                queue.finish(ticket);
                tokio::task::yield_now().await;
                continue;
            };
            let (queue, turns, sender) = (queue.clone(), turns.clone(), sender.clone());
            tokio::spawn(async move {
                // The semaphore is fair, so batches start in their order.
                let (_space, _turn) = (space, turns.acquire().await);
                let finish = |part| queue.finish_part(&ticket, part);
                sender.send(&batch, queue.closing.subscribe(), finish).await;
                queue.finish(ticket);
            });
            tokio::task::yield_now().await;
        }
    })
}
