//! What a program asks of running telemetry.

use std::path::Path;

use super::Handle;
use crate::aggregator::Status;
use crate::analysis::{Summary, TimerSummary};
use crate::base::names::TARGET;
use crate::base::{Error, Rank};
use crate::gauges::{Memory, Resources};
use crate::stats::StepTotals;

/// Reading. None of these waits for the GPU: a time that is not known yet is in a later reading.
impl Handle {
    /// The statistics of the whole run so far. Spans that await their GPU time show as pending.
    ///
    /// ```
    /// use tracing_gpu::Stream;
    ///
    /// #[tracing::instrument(skip_all, fields(gpu.stream = gpu.id(), gpu.memory.track = true))]
    /// fn forward(gpu: &Stream) { /* launch kernels */ }
    ///
    /// let telemetry = tracing_gpu::builder().hot_from(80.0).init()?;
    /// (0..5).for_each(|_| forward(&Stream::host()));
    ///
    /// let summary = telemetry.summary();
    /// let forward = summary.timer("forward").unwrap().host.unwrap();
    /// println!("on {}: median {} s, p99 {} s", summary.host_name, forward.median, forward.p99);
    /// assert_eq!(forward.count, 5);
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn summary(&self) -> Summary {
        let timing = &self.running().timing;
        timing.statistics().summary(timing.shared.aggregator.is_gpu_quiet())
    }

    /// The statistics of one timer since it was last [taken](Self::take_timer), if there are any.
    /// They leave out a [loaded state](Self::load_state).
    pub fn timer(&self, name: &str) -> Option<TimerSummary> {
        self.running().timing.statistics().timer(name, false)
    }

    /// Reads one [timer](Self::timer) and resets it. The [summary](Self::summary) keeps the whole run.
    pub fn take_timer(&self, name: &str) -> Option<TimerSummary> {
        self.running().timing.statistics().timer(name, true)
    }

    /// [Takes](Self::take_timer) each of `names`, and logs their [line](Summary::line) at INFO
    /// if this is one of the [`log_ranks`](crate::Builder::log_ranks).
    ///
    /// ```
    /// use tracing_gpu::{Stream, tracing::info_span};
    ///
    /// let (telemetry, gpu) = (tracing_gpu::builder().warm_up(2).log_every(50).init()?, Stream::host());
    /// telemetry.set_epoch(1);
    /// for n in 1..=100 {
    ///     let _step = telemetry.step(n);
    ///     telemetry.add_items(32);
    ///     info_span!("fwd", gpu.stream = gpu.id()).in_scope(|| { /* launch kernels */ });
    ///     if n % 40 == 0 {
    ///         telemetry.log_timers(&["fwd", "step"], 40);
    ///     }
    /// }
    /// assert_eq!(telemetry.take_timer("fwd").unwrap().host.unwrap().count, 20);
    /// assert_eq!(telemetry.summary().throughput.unwrap().items, 3200);
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn log_timers(&self, names: &[&str], divisor: u64) {
        let line = self.running().timing.statistics().take_line(names, divisor);
        if self.running().logs {
            tracing::info!(target: TARGET, "{line}");
        }
    }

    /// The totals of each step that has become complete since the last call, in that order. A step
    /// is complete once all its spans have their GPU time. The last 1,024 are kept.
    ///
    /// ```
    /// use tracing_gpu::tracing::{info, info_span};
    /// use tracing_gpu::{MemoryUnit, Stream};
    ///
    /// let (telemetry, gpu) = (tracing_gpu::init()?, Stream::host());
    /// for n in 1..=3 {
    ///     let _step = telemetry.step(n);
    ///     let _gen = info_span!("gen", gpu.stream = gpu.id(), nvtx.color = "red").entered();
    ///     info!("after rollout: {:.1}", telemetry.memory(0).in_unit(MemoryUnit::MiB));
    /// }
    /// let steps = telemetry.take_steps();
    /// for step in &steps {
    ///     println!("step {}: {:?} on the host, {:?} on the GPU", step.number, step.host, step.gpu);
    /// }
    /// assert!(steps.len() == 3 && steps[0].host.contains_key("gen"));
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn take_steps(&self) -> Vec<StepTotals> {
        self.running().timing.statistics().steps.take()
    }

    /// This process's place in its job, if the builder or a launcher gave it one.
    pub fn rank(&self) -> Option<Rank> {
        self.running().timing.statistics().rank
    }

    /// The memory of the GPU that CUDA numbers `device`, now.
    ///
    /// It asks the driver on this thread, and only about a device that has a live
    /// [`Stream`](crate::Stream), so that it never creates a context.
    pub fn memory(&self, device: usize) -> Memory {
        self.running().timing.shared.allocators.memory(device)
    }

    /// Which span each stream is at, and the [memory](Self::memory) of each device in use: for a
    /// status route, or to print when an allocation fails.
    ///
    /// It usually takes milliseconds, and at most a second whatever the device or the driver does.
    ///
    /// ```
    /// let telemetry = tracing_gpu::init()?;
    /// eprintln!("{}", telemetry.status());
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn status(&self) -> Status {
        self.running().timing.status()
    }

    /// The latest reading of every gauge that is switched on, as a flat map under `prefix`. It
    /// reads nothing anew, so it is empty for a moment after the start.
    ///
    /// ```
    /// let builder = tracing_gpu::builder().reclaim_every(150).hold_memory(true);
    /// let telemetry = builder.system_gauges(true).all_gpus(false).init()?;
    /// for n in 1..=300 {
    ///     let _step = telemetry.step(n);
    ///     if n % 100 == 0 {
    ///         let resources = telemetry.resources("resources");
    ///         for (key, value) in &resources.values {
    ///             println!("{key} {value} {:?}", resources.step); // your writer's add_scalar
    ///         }
    ///     }
    /// }
    /// assert_eq!(telemetry.timer("garbage_collection").unwrap().host.unwrap().count, 2);
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn resources(&self, prefix: &str) -> Resources {
        self.running().gauges.resources(prefix, self.running().progress.last_step())
    }
}

/// What the summary covers. Traces and metrics are not affected.
impl Handle {
    /// Stops the run's clock, and leaves out the spans and steps that begin from now on.
    ///
    /// ```
    /// use tracing_gpu::{Stream, tracing::info_span};
    ///
    /// let (telemetry, gpu) = (tracing_gpu::init()?, Stream::host());
    /// let all_reduce = || info_span!("all_reduce", gpu.stream = gpu.id(), io.sent = 4096).in_scope(|| ());
    /// telemetry.pause();
    /// all_reduce(); // not recorded
    /// telemetry.resume();
    /// all_reduce();
    /// telemetry.add_bytes("broadcast", 0, 1 << 20);
    ///
    /// let summary = telemetry.summary();
    /// println!("{summary}");
    /// assert_eq!(summary.timer("all_reduce").unwrap().bytes_sent, 4096);
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn pause(&self) {
        self.running().timing.statistics().clock.set_paused(true);
    }

    /// Ends a [pause](Self::pause).
    pub fn resume(&self) {
        self.running().timing.statistics().clock.set_paused(false);
    }

    /// Forgets all statistics, the GPU times that are still pending and any loaded state.
    pub fn reset(&self) {
        self.running().timing.statistics().reset();
    }

    /// Writes the summary's totals to `path`, as JSON, replacing the file atomically.
    ///
    /// Spans that await their GPU time are saved as untimed; [`flush`](Self::flush) first to
    /// include it.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. One that was there is then unchanged.
    ///
    /// # Format
    ///
    /// A BOM, CRLF, UTF-16 or reformatting changes nothing. Every release reads every earlier
    /// version. Version 7 is JSON:
    ///
    /// | Key | Value |
    /// |---|---|
    /// | `format`, `version` | `"tracing-gpu-state"`, `7` |
    /// | `run`, `host_name` | A random id of the process that saved it, and its machine |
    /// | `rank` | If it has one: `rank`, `local_rank` and `world_size` |
    /// | `totals.run_time`, `.peak_host_memory` | Seconds, and bytes or `null` |
    /// | `totals.work` | `steps`, `items`, `epoch`, `warm_up_steps`, and `after_warm_up` with its `steps`, `items` and `seconds` |
    /// | `totals.stretches` | If there are any, those same steps in up to 32 consecutive parts, each with its `steps`, `items` and `seconds` |
    /// | `totals.timers.NAME` | The series `host` and `gpu`; `untimed`, `bytes_sent`, `bytes_received`; `skipped` if any were, and `sampled_one_in` if that was chosen; `surplus`, the seconds of `gpu` that are not in its share; and `devices.ID`, its card time on each |
    /// | Its `warm_up_host`, `warm_up_gpu` | In a run with steps, the series of those spans that began before the first step after the warm-up, if any did |
    /// | Its `host_self`, `gpu_self` | The `total` self time of `count` spans |
    /// | Its `left_out` | The `count` of adopted entries that were not timed. Each is taken to last `host` or `gpu`, divided by `weight` |
    /// | Its `memory_change`, `memory_growth` | If it tracks memory, the bytes left allocated; and if those keep growing, the `bytes` of its latest `spans` |
    /// | `totals.layers` | A list of the outermost adopted spans, in the order in which they were made. Each has its timer's `name`, the `layers` inside it, and for `host` and `gpu` the `count`, `total`, `self_time`, `min`, `max` and `self_time_of_max` |
    /// | `totals.devices.ID` | `name`, `ordinal`, the series `temperature`, `peak_used`, `peak_allocated`, `peak_reserved`, and `throttle`: how many `readings`, and how many had each of the `reasons`; and `time`, the card time of the whole card |
    /// | `totals.step_times` | If there are any, the series of times from one step's completion to the next |
    /// | `totals.verdict` | If there is one, its sums in seconds: how many `steps` were judged, left out and unfinished; the `seconds` judged and left out, and `is_partial` if `time_one_in` was a cause; `busy` and `idle`; `queue_delay` and, from older files, `utilization`, each a `count` and a `sum`; the time `watched` and `throttled`, and `throttle_reasons`; `has_stream` if there was one; and the last [`shift`](crate::Shift), if any |
    /// | Its `cards.ORDINAL` | The time that the card was `busy` with a backlog, `held`, and `overlapped` by two streams in doubt; the time that utilisation was `sampled`, its `work`, and the `shared_work` that may have been another process's |
    /// | Its `timers.NAME`, `between_steps` and `outside_spans` | The time `waiting` for a stream, and `path`: the `gpu`, `host` and `paced` time on the critical path, without the doubtful waits and with them. Each of the two adds up to `seconds`, and `hidden` is its host time beside a backlog. `paced_on` has the paced time by card |
    /// | `resumed` | If it has a rank and has loaded a state: `own_totals`, the part of `totals` that it measured itself, and `has_foreign_totals`, whether the rest includes another rank's |
    /// | A card time | The seconds `held`, and those of them that are known to have been `active` and `idle` |
    /// | A series | `count`, `total`, `sum_of_squares` (about the mean), `min`, `max`, and the `counts` of the buckets from `first_bucket` on. Bucket k is from γᵏ up to γᵏ⁺¹, with γ = 1.009 / 0.991. Samples in no bucket were 0 |
    ///
    /// Version 6 has no `stretches`, `warm_up_steps`, `warm_up_host` or `warm_up_gpu`.
    /// Version 5 also has no `layers`, and its timers no self time, `left_out` or memory.
    /// Version 4 also has no `surplus` or card times, and its verdict no `cards`, `has_stream`, `shift`,
    /// `hidden` or `paced_on`.
    /// Version 3 also has no `resumed`. Version 2 also has no `skipped`, `step_times` or `verdict`.
    /// Version 1 also has no `rank` or `throttle`, and its series have `buckets`, a list of
    /// `[k, count]`.
    pub fn save_state(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let timing = &self.running().timing;
        timing.statistics().save(path.as_ref(), timing.shared.aggregator.is_gpu_quiet())
    }

    /// What [`save_state`](Self::save_state) writes, to gather for a [`Merger`](crate::Merger).
    ///
    /// ```
    /// let telemetry = tracing_gpu::builder().rank(0, 0, 2).init()?;
    /// drop(telemetry.step(1));
    ///
    /// let mut merger = tracing_gpu::Merger::new().waiting_phase("optimizer_sync");
    /// merger.add_bytes(&telemetry.state_bytes()); // and those of the other ranks
    /// let job = merger.finish();
    ///
    /// let steps = job.timer("step").unwrap().host.as_ref().unwrap();
    /// println!("rank {} took {} s; tail share {}", steps.max_rank, steps.max, steps.tail_share(10.0));
    /// let hottest = job.across(|rank| Some(rank.devices.first()?.temperature?.max));
    /// assert_eq!(job.gaps[0].to_string(), "there is no state of rank 1");
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn state_bytes(&self) -> Vec<u8> {
        let timing = &self.running().timing;
        timing.statistics().state_bytes(timing.shared.aggregator.is_gpu_quiet())
    }

    /// Carries on from a [saved state](Self::save_state): its totals and run time are added to
    /// this process's, in place of any state loaded before.
    ///
    /// A state that this same process saved is a rollback, and replaces everything.
    ///
    /// Every rank may load the state that one of them saved. The timers, steps and items then carry
    /// on, but not that rank's devices, memory or verdict, and a [`Merger`](crate::Merger) looks for
    /// stragglers only in what the ranks have measured since.
    ///
    /// ```
    /// # let path = std::env::temp_dir().join(format!("timers-{}.json", std::process::id()));
    /// let telemetry = tracing_gpu::init()?;
    /// if path.exists() {
    ///     telemetry.load_state(&path)?; // totals and run time carry on
    /// }
    /// drop(telemetry.step(1));
    ///
    /// telemetry.flush(std::time::Duration::from_secs(5)); // or pending spans are saved as untimed
    /// telemetry.save_state(&path)?;
    /// # std::fs::remove_file(path).unwrap();
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the file cannot be read, or is truncated, damaged, foreign, larger than 64 MiB or from
    /// a newer release. The statistics are then unchanged.
    pub fn load_state(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.running().timing.statistics().load(path.as_ref())
    }
}
