//! What a program tells running telemetry.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tracing_subscriber::layer::Filter;

use super::running::Running;
use crate::base::Deadline;
use crate::gauges::Memory;
use crate::reclaim::Reclaimed;
use crate::step::{self, Step};

/// Running telemetry, for any thread or task. [`Telemetry`](crate::Telemetry) has the same methods.
///
/// A handle does not keep telemetry running, and is harmless after shutdown and in a forked child.
#[derive(Clone)]
pub struct Handle(Arc<Running>);

impl Drop for Handle {
    fn drop(&mut self) {
        // In a forked child, the last handle would stop threads that are not there.
        if !std::ptr::eq(self.running(), &*self.0) {
            std::mem::forget(self.0.clone());
        }
    }
}

impl Handle {
    pub(super) fn new(running: Arc<Running>) -> Self {
        Self(running)
    }

    pub(super) fn watch_for_ending(&self) {
        if let Err(error) = self.0.watch_for_ending() {
            let message =
                format!("spans will be lost if the process ends with no shutdown: {error}");
            self.0.timing.notices().once("export", "ending", message);
        }
    }

    pub(super) fn running(&self) -> &Running {
        self.0.usable()
    }

    /// Enters a span named `step`, until the result is dropped.
    ///
    /// The step starts a trace of its own, linked to any span around it, and every timer inside it
    /// gets `step.number`. Dropping one step in
    /// [`reclaim_every`](crate::Builder::reclaim_every) also [reclaims](Self::reclaim).
    pub fn step(&self, number: u64) -> Step {
        Step::begin(number, self.running().progress.clone())
    }

    /// Runs `work` as a [step](Self::step), from its first poll on. A cancelled step does not
    /// reclaim, or count towards throughput.
    pub fn in_step<F: Future>(
        &self,
        number: u64,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        step::in_step(number, self.running().progress.clone(), work)
    }

    /// Counts `count` items (samples, tokens, requests) towards throughput. They belong to the step
    /// that this thread is inside, or else to the next step that ends. A program with no steps, such as
    /// a service, gets their total and their [rates](crate::Throughput) too.
    pub fn add_items(&self, count: u64) {
        self.running().progress.add_items(count);
    }

    /// Gives the steps that begin from now on, and the timers inside them, this `step.epoch`.
    pub fn set_epoch(&self, epoch: u64) {
        self.running().progress.set_epoch(epoch);
    }

    /// Changes [`time_one_in`](crate::Builder::time_one_in), for the spans that open from now on.
    pub fn set_time_one_in(&self, count: u64) {
        self.running().timing.set_time_one_in(count);
    }

    /// Counts bytes under a timer's name, whether or not there is a span of that name. A span can
    /// also carry its own, as the fields `io.sent` and `io.received`.
    pub fn add_bytes(&self, name: &str, sent: u64, received: u64) {
        let shared = &self.running().timing.shared;
        shared.row(name).add_bytes([sent, received], !shared.statistics().clock.is_paused());
    }

    /// Reports an allocator that bypasses the driver's pool, on the GPU that CUDA numbers `device`.
    ///
    /// `fill_in` sets whichever figures it knows. They get `gpu.memory.pool.*` gauges under `name`,
    /// and are added to the pool's in [`memory`](Self::memory) and on spans. It is called every
    /// second on our thread, and by whoever asks for those, so it must not wait for the GPU. It
    /// runs in relaxed capture mode, so its CUDA calls break no graph capture. It replaces any of
    /// the same name and device, and is dropped at shutdown.
    ///
    /// ```
    /// use std::sync::{Arc, Mutex};
    /// use tracing_gpu::MemoryUnit;
    ///
    /// let telemetry = tracing_gpu::init()?;
    /// let cached = Arc::new(Mutex::new(64u64 << 20)); // stands for your allocator
    ///
    /// let cache = cached.clone();
    /// telemetry.add_allocator("arena", 0, move |memory| memory.reserved = cache.lock().ok().map(|c| *c));
    /// telemetry.on_reclaim("arena", move || Some(std::mem::take(&mut *cached.lock().ok()?)));
    ///
    /// let line = format!("{:.0}", telemetry.memory(0).in_unit(MemoryUnit::MiB));
    /// assert!(line.contains("reserved 64 MiB"));
    /// assert_eq!(telemetry.reclaim().unwrap().hooks_freed, Some(64 << 20));
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn add_allocator(
        &self,
        name: &str,
        device: usize,
        fill_in: impl Fn(&mut Memory) + Send + Sync + 'static,
    ) {
        self.running().timing.shared.allocators.add(name, device, Box::new(fill_in));
    }

    /// Runs `hook` at the start of every [reclaim](Self::reclaim), in a span called `name`.
    ///
    /// It returns the bytes that it freed, if it knows. Hooks run in the order in which they were
    /// added, and on our own thread when the timer or shutdown reclaims, always in relaxed capture
    /// mode. It replaces any of the same name, and is dropped at shutdown. If it panics, the rest of
    /// the reclaim goes on.
    pub fn on_reclaim(&self, name: &str, hook: impl Fn() -> Option<u64> + Send + Sync + 'static) {
        self.running().progress.reclaimer.add_hook(name, Arc::new(hook));
    }

    /// A filter for an OpenTelemetry layer of your own, which [adoption](crate::Builder::adopt)
    /// needs there: `.with_filter(LevelFilter::INFO.or(telemetry.span_filter()))`. It passes our
    /// timers and no event, and for each stored span only what stands in for it.
    pub fn span_filter<S>(&self) -> impl Filter<S> + Clone + Send + Sync + use<S> {
        self.running().timing.shared.selection.without_events()
    }

    /// Waits, for at most `deadline`, until the spans that have closed have their GPU time and have
    /// been exported, with the logs and the current metrics. Returns whether all that happened.
    /// It leaves out a request whose [batch](crate::share_batch) is still open, and a timeline
    /// that has ended.
    ///
    /// It blocks this thread, but does not synchronise with the device. With
    /// [`build_parts`](crate::Builder::build_parts), flush your own providers afterwards.
    pub fn flush(&self, deadline: Duration) -> bool {
        self.running().flush(Deadline::after(deadline))
    }

    /// Our metrics in Prometheus's text format, for a `/metrics` route of your own. Serve it as
    /// `text/plain; version=0.0.4`.
    ///
    /// It needs no endpoint, and no `OTEL_*` variable changes it. The names are those of the shipped
    /// Collector, and every series has `host_name` and, in a job, the rank. This format has no
    /// exemplars. It waits for neither the GPU nor NVML, and is empty in a forked child.
    ///
    /// ```
    /// let telemetry = tracing_gpu::init()?;
    /// drop(tracing_gpu::tracing::info_span!("request"));
    ///
    /// assert!(telemetry.prometheus_text().contains("timer_duration_seconds_count{"));
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    #[cfg(feature = "prometheus")]
    pub fn prometheus_text(&self) -> String {
        self.running().prometheus.collect()
    }

    /// Runs the [hooks](Self::on_reclaim), then returns the CUDA pools' spare memory to their
    /// devices and the C allocator's to the system, in a span named `garbage_collection`.
    ///
    /// It runs on this thread. While a stream is capturing a graph, or this thread is panicking or
    /// inside a hook, it does nothing and returns `None`.
    pub fn reclaim(&self) -> Option<Reclaimed> {
        self.running().progress.reclaim_now()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
