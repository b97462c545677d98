//! A private tokio runtime, so that export works inside any runtime or none.

use std::pin::Pin;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::base::{Deadline, Error, Worker, mark_export_thread};

pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

pub struct Runtime {
    handle: Handle,
    stop: Arc<Notify>,
    worker: Worker,
}

/// Dropping a tokio runtime waits for its blocking tasks, and panics inside another runtime.
struct NeverBlocks(Option<tokio::runtime::Runtime>);

impl Drop for NeverBlocks {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl Runtime {
    pub fn start(tasks: Vec<Task>) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("tgpu-blocking")
            .on_thread_start(mark_export_thread)
            .build()
            .map_err(Error::Thread)?;
        tasks.into_iter().for_each(|task| drop(runtime.spawn(task)));
        let (handle, runtime) = (runtime.handle().clone(), NeverBlocks(Some(runtime)));
        let stop = Arc::new(Notify::new());
        let stopped = stop.clone();
        let worker = Worker::spawn("tgpu-export", move || {
            mark_export_thread();
            if let Some(runtime) = &runtime.0 {
                runtime.block_on(stopped.notified());
            }
            drop(runtime);
        })
        .map_err(Error::Thread)?;
        Ok(Self { handle, stop, worker })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    pub fn stop(&self, deadline: Deadline) {
        self.stop.notify_one();
        self.worker.join(deadline);
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.stop.notify_one();
    }
}
