//! Returns cached memory: the application's, the CUDA pools' and the C allocator's.

mod budget;
mod schedule;
mod trim;

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use opentelemetry::metrics::{Counter, Meter};
use opentelemetry::{Array, KeyValue, Value};
use tracing::Span;
use tracing::field::Empty;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub use schedule::Schedule;

use crate::base::names::{GARBAGE_COLLECTION, STEP_TAGS, TARGET};
use crate::base::{Notices, PerProvider, lock, read, write};
use crate::device::{
    DeviceStream, HOST_STREAM_ID, Trim, any_stream, contexts_in_use, drop_device_resources,
    relax_capture_mode,
};
use budget::{Regrowth, TrimBudget};
use trim::{Pools, trim_host};

/// Released memory has to be mapped again, and doing that at every step can double a run's time.
const DEFAULT_EVERY: u64 = 150;

/// `None` is an option that the user has not chosen. A reclaim that nobody asked for holds back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub every: Option<u64>,
    pub interval: Duration,
    pub at_shutdown: Option<bool>,
    pub trims_pools: Option<bool>,
    pub trims_host: Option<bool>,
    pub synchronizes: bool,
    pub holds_memory: bool,
}

impl Options {
    pub fn steps_between(&self) -> u64 {
        self.every.unwrap_or(DEFAULT_EVERY)
    }

    /// Whether the user called for a reclaim with this reason, or chose its cadence.
    fn was_asked_for(&self, reason: Reason) -> bool {
        match reason {
            Reason::Step => self.every.is_some(),
            Reason::Shutdown => {
                self.every.is_some() || self.at_shutdown.is_some() || !self.interval.is_zero()
            }
            Reason::Interval | Reason::Manual => true,
        }
    }

    fn pool_trim(&self, reason: Reason) -> Trim {
        let is_wanted =
            self.was_asked_for(reason) || self.trims_pools.is_some() || self.holds_memory;
        if is_wanted { Trim::All } else { Trim::AboveThreshold }
    }
}

/// What one reclaim gave back. Zero is normal; `None` means that there was nothing to ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reclaimed {
    /// The fall in bytes held by the CUDA pools of the devices with a live
    /// [`Stream`](crate::Stream).
    pub gpu_freed: Option<u64>,
    /// The fall in this process's resident bytes. Only glibc's allocator can be trimmed.
    pub host_freed: Option<u64>,
    /// The sum of what the [hooks](crate::Handle::on_reclaim) said that they freed.
    pub hooks_freed: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Reason {
    Step,
    Interval,
    Manual,
    Shutdown,
}

impl Reason {
    fn as_str(self) -> &'static str {
        match self {
            Self::Step => "step",
            Self::Interval => "interval",
            Self::Manual => "manual",
            Self::Shutdown => "shutdown",
        }
    }
}

pub type Hook = Arc<dyn Fn() -> Option<u64> + Send + Sync>;

pub struct Reclaimer {
    pub options: Options,
    hooks: RwLock<Vec<(Arc<str>, Hook)>>,
    freed: PerProvider<Counter<u64>>,
    budget: Mutex<TrimBudget>,
    regrowth: Mutex<Regrowth>,
    is_process_ending: AtomicBool,
    notices: Arc<Notices>,
}

thread_local! {
    static IS_RECLAIMING: Cell<bool> = const { Cell::new(false) };
}

/// Clears `IS_RECLAIMING` when it is dropped, also if a layer of the application's panics.
struct Reclaiming;

impl Drop for Reclaiming {
    fn drop(&mut self) {
        IS_RECLAIMING.set(false);
    }
}

impl Reclaimer {
    pub fn new(options: Options, notices: Arc<Notices>) -> Self {
        let (hooks, freed, regrowth, is_process_ending) = Default::default();
        let budget = Mutex::new(TrimBudget::new(Instant::now()));
        Self { options, hooks, freed, budget, regrowth, is_process_ending, notices }
    }

    pub fn register_metrics(&self, meter: &Meter) {
        let counter = meter.u64_counter("reclaim.freed").with_unit("By");
        self.freed.add(counter.with_description("Memory given back by reclaims").build());
    }

    pub fn add_hook(&self, name: &str, mut hook: Hook) {
        let mut hooks = write(&self.hooks);
        match hooks.iter_mut().find(|(known, _)| **known == *name) {
            // The old one is dropped after the lock, since that runs the application's code.
            Some((_, known)) => std::mem::swap(known, &mut hook),
            None => hooks.push((name.into(), hook)),
        }
    }

    /// Reclaims on this thread, in a span under `step` or else under the current span. It does
    /// nothing while a graph is being captured, whose memory must stay where it is, during a panic,
    /// from inside a hook, or once the process is ending.
    pub fn reclaim(&self, reason: Reason, step: Option<&Span>) -> Option<Reclaimed> {
        let is_ending = std::thread::panicking() || self.is_process_ending.load(Ordering::Relaxed);
        if is_ending || is_capturing() || IS_RECLAIMING.replace(true) {
            return None;
        }
        let reclaiming = Reclaiming;
        // A capture may begin at any moment, or be on a stream that we were never shown.
        let _relaxed = relax_capture_mode();
        let span = tracing::info_span!(
            target: TARGET,
            parent: step.map_or_else(|| Span::current().id(), Span::id),
            GARBAGE_COLLECTION,
            gpu.stream = HOST_STREAM_ID,
            reclaim.reason = reason.as_str(),
            reclaim.gpu.before = Empty,
            reclaim.gpu.after = Empty,
            reclaim.gpu.freed = Empty,
            reclaim.gpu.skipped = Empty,
            reclaim.host.before = Empty,
            reclaim.host.after = Empty,
            reclaim.host.freed = Empty,
            reclaim.host.skipped = Empty,
            reclaim.hooks.freed = Empty,
        );
        let reclaimed = span.in_scope(|| self.release(reason, &span));
        drop(reclaiming);
        if step.is_some() {
            tag(&span);
        }
        Some(reclaimed)
    }

    fn release(&self, reason: Reason, span: &Span) -> Reclaimed {
        // Measured first: a hook, or the synchronise, can make a pool shed memory by itself.
        let pools = Pools::measure(&self.options);
        // The hooks come before the trims, as what they free goes to the pools and the allocator.
        let hooks = read(&self.hooks).clone();
        let hooks_freed = hooks
            .iter()
            .filter_map(|(name, hook)| self.run_hook(name, hook))
            .reduce(u64::saturating_add);
        span.record("reclaim.hooks.freed", hooks_freed);
        let trimmed =
            pools.and_then(|pools| pools.trim(&self.options, self.options.pool_trim(reason)));
        if let (Reason::Step | Reason::Interval, Ok(sizes)) = (reason, &trimmed)
            && self.options.trims_pools.is_none()
            && !self.options.holds_memory
        {
            lock(&self.regrowth).note_trim(sizes.after, sizes.freed());
        }
        let gpu_freed = trim::record(span, "gpu", trimmed);
        let host_freed = self.release_host(reason, span);
        self.count("gpu".into(), gpu_freed);
        self.count("host".into(), host_freed);
        Reclaimed { gpu_freed, host_freed, hooks_freed }
    }

    fn release_host(&self, reason: Reason, span: &Span) -> Option<u64> {
        if self.options.was_asked_for(reason) || self.options.trims_host.is_some() {
            return trim::record(span, "host", trim_host(&self.options));
        }
        let began = Instant::now();
        if !lock(&self.budget).allows(began) {
            return trim::record(span, "host", Err("too_costly"));
        }
        let freed = trim::record(span, "host", trim_host(&self.options));
        lock(&self.budget).charge(began.elapsed(), freed.unwrap_or(0));
        freed
    }

    /// Call this one step, or about a second, after a periodic reclaim.
    pub fn look_for_regrowth(&self) {
        let Some(trim @ (_, freed)) = lock(&self.regrowth).take_trim() else { return };
        let Ok(pools) = Pools::measure(&self.options) else { return };
        if lock(&self.regrowth).keeps_growing_back(trim, pools.held()) {
            let message = format!(
                "the CUDA pools keep growing straight back after a reclaim ({} MiB the last time), \
                 which slows the next step; if that memory is kept on purpose, use \
                 Builder::trim_pools(false)",
                freed >> 20
            );
            self.notices.once("reclaim", "regrowth", message);
        }
    }

    fn run_hook(&self, name: &Arc<str>, hook: &Hook) -> Option<u64> {
        let span = tracing::info_span!(
            target: TARGET,
            "reclaim_hook",
            otel.name = &**name,
            otel.status_code = Empty,
            reclaim.freed = Empty,
        );
        let outcome = span.in_scope(|| self.notices.catch_panic("reclaim hook", name, &**hook));
        span.record("otel.status_code", outcome.is_none().then_some("error"));
        span.record("reclaim.freed", outcome.flatten());
        self.count(name.clone(), outcome.flatten());
        outcome.flatten()
    }

    fn count(&self, source: Arc<str>, freed: Option<u64>) {
        if let Some(bytes) = freed {
            let source = [KeyValue::new("reclaim.source", source)];
            self.freed.iter().for_each(|counter| counter.add(bytes, &source));
        }
    }

    /// Lets go of whatever the hooks have captured.
    fn clear_hooks(&self) {
        let hooks = std::mem::take(&mut *write(&self.hooks));
        if !hooks.is_empty() {
            drop_device_resources(hooks);
        }
    }
}

fn is_capturing() -> bool {
    any_stream(DeviceStream::is_capturing)
        || contexts_in_use().iter().any(|context| context.has_blocking_capture())
}

/// Not a field, since a `tracing` field cannot hold a list.
pub fn tag(span: &Span) {
    span.set_attribute(STEP_TAGS, Value::Array(Array::String(vec![GARBAGE_COLLECTION.into()])));
}
