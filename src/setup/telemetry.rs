//! The guard that owns the background work.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::handle::Handle;
use super::running::Running;
use super::timing::Ending;
use crate::analysis::Summary;
use crate::base::Deadline;

const DEADLINE_ON_DROP: Duration = Duration::from_secs(5);

/// Keeps telemetry running, and has the methods of [`Handle`]. Dropping it is
/// [`shutdown`](Self::shutdown) with a deadline of 5 s.
///
/// # Endings
///
/// If anything is exported (over OTLP, or to a timeline, a callback, an exporter or a span processor
/// of yours), a process that ends without dropping the guard still delivers what it has. That takes
/// at most 3 s, even if the receiver or the driver hangs, and runs no reclaim. The exit status is as
/// it would be without us.
///
/// | Ending | What happens |
/// |---|---|
/// | `process::exit`, or the guard is in a static | An exit handler delivers, on Unix. After it we call no driver |
/// | SIGTERM, SIGINT or SIGHUP, with no handler of yours | We deliver, and the process then dies of that signal. Your threads run on meanwhile, but one that meets a broken pipe or aborts only waits. See [`flush_on_signal`](crate::Builder::flush_on_signal) |
/// | The same, in the first second | It dies at once, since we leave the signals free for your start-up |
/// | The same, as process 1 of a container | Such a process ignores them, so we flush and it carries on |
/// | The same, in a forked child | It dies at once |
/// | A signal for which you have a handler | We do nothing. Drop the guard, or call `exit` |
/// | SIGKILL, `_exit` or an abort, as with `panic = "abort"` | Nothing of ours runs. Open spans are lost, with about the last second of spans and logs, and the metrics since their last export, which is every 10 s |
///
/// With [`Parts`](crate::Parts) we flush your span processor, but only you can flush your metrics
/// and logs.
#[derive(Debug)]
#[must_use = "telemetry stops when this is dropped; bind it, as in `let telemetry = …`"]
pub struct Telemetry {
    handle: Handle,
    is_running: bool,
}

/// How a run ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The final statistics.
    pub summary: Summary,
    /// Sampled spans, device children included, that the receiver did not acknowledge; 0 when nothing
    /// is exported. With [`Parts`](crate::Parts), it is those that your span processor was too slow
    /// to be given, or panicked at.
    pub spans_lost: u64,
    /// Log records that the receiver did not acknowledge.
    pub logs_lost: u64,
    /// Slices that did not get into the [timeline](crate::Builder::timeline), since it was full or
    /// could not be written.
    pub slices_lost: u64,
    /// Spans that the [callback](crate::Builder::on_resolved) was too slow to be given, or panicked at.
    pub resolved_lost: u64,
    /// Whether every dropped stream [from a raw handle](crate::Stream::from_raw), and its context,
    /// may now be destroyed. It is false only if the driver is still blocking one of our calls.
    pub streams_released: bool,
}

impl Telemetry {
    pub(super) fn new(running: Arc<Running>) -> Self {
        Self { handle: Handle::new(running), is_running: true }
    }

    /// A handle for other threads and tasks.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Exports what is left and stops. It returns within `deadline`, whatever the device, NVML or
    /// the receiver do.
    ///
    /// The [last reclaim](crate::Builder::reclaim_at_shutdown) gets up to a quarter of that time.
    /// The device gets half of the rest, or all but 2 s if that is more. Spans that it
    /// has not finished by then are exported with `gpu.untimed = "timeout"`. Spans that are still
    /// open are exported with `timer.unfinished = true`; with [`Parts`](crate::Parts), when your
    /// provider shuts down. Only the safety of [`Stream::from_raw`](crate::Stream::from_raw) comes
    /// before the deadline: a call of ours on such a stream gets up to 250 ms more to return.
    pub fn shutdown(mut self, deadline: Duration) -> Report {
        self.is_running = false;
        let Ending { lost, slices_lost, resolved_lost, holds_streams } =
            self.handle.running().shutdown(Deadline::after(deadline));
        Report {
            summary: self.summary(),
            spans_lost: lost.spans,
            logs_lost: lost.logs,
            slices_lost,
            resolved_lost,
            streams_released: !holds_streams,
        }
    }
}

impl Deref for Telemetry {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if self.is_running {
            self.handle.running().shutdown(Deadline::after(DEADLINE_ON_DROP));
        }
    }
}
