//! The builder's calls for timers, ranks, the timeline, reclaim and gauges.

use std::path::PathBuf;
use std::time::Duration;

use crate::base::{Rank, Ranks};
use crate::device::Timeout;
use crate::setup::Builder;

/// Timers and steps.
impl Builder {
    /// How many span entries may be open or waiting for the device, each with two CUDA events.
    /// Past that, new spans get `gpu.untimed = "overflow"`. The default is 65,536, far more than
    /// a stream holds before launches block.
    pub fn max_pending(mut self, entries: usize) -> Self {
        self.options.timing.max_pending = entries;
        self
    }

    /// How long after its exit a span waits for the device, before it is exported with
    /// `gpu.untimed = "timeout"`. By default it waits until its stream has reached no event for 30 s. So
    /// a long queue loses no time, and a hung stream shows up while someone is still looking. Set this if
    /// one span runs longer than that with no other span inside it.
    pub fn pending_timeout(mut self, timeout: Duration) -> Self {
        self.options.timing.pending_timeout =
            Timeout { after: timeout, restarts_on_progress: false };
        self
    }

    /// For how long a stream with unfinished work may make no progress, before a warning names its
    /// span and `gpu.stall.age` appears; zero turns that off. The default is
    /// `TRACING_GPU_STALL_AFTER`, or else 30 s. Raise it if one span runs longer than
    /// that with no other span inside it.
    ///
    /// Progress is the stream reaching the start or end of any GPU span. We look once a second, so
    /// a report can be 3 s late. Time for which the process was stopped does not count. A stall
    /// outlasts `pending_timeout`.
    ///
    /// | The warning says | Because | `SpanProgress` |
    /// |---|---|---|
    /// | The device has not begun the span | Its start is unreached: the stream is in earlier work with no span, or waits for another stream | `Queued` |
    /// | It has begun it and not finished | Its start is reached, and its end is not | `Running` |
    /// | It has begun it, and the host is still inside | The span has no end yet | `Open` |
    /// | The driver does not answer | Our own calls are blocked | `Unknown` |
    ///
    /// An open span cannot be told from an idle stream. Querying the stream, or recording an event
    /// on it, could break a graph capture that you begin at that moment, so we do neither. Such a
    /// span is a stall only if it should have ended:
    ///
    /// - it, or a span around it, has its own `gpu.stream` field, and is in a step or *overdue*:
    ///   quiet for twice as long as any earlier span of its name took; or
    /// - it is in a step and overdue; or
    /// - its name is [a collective's](crate::Straggler), and it has a step, a rank or that field.
    ///
    /// Any other open span, such as one around a whole server, gets one line at INFO, and no
    /// warning or gauge. So wait for requests outside steps, and outside the spans that name a
    /// stream.
    ///
    /// The gauge is what raises an alert, and it asks more of an open span than the warning does, since
    /// a healthy checkpoint looks the same. The span must be a collective or inside one. Or else it must
    /// have lasted twice as long as any earlier span of its name, on a card that NVML does not show to
    /// be idle. A kernel that hangs keeps its card busy.
    ///
    /// A rank that is stuck on the host has no unfinished GPU work, so it is the one with no
    /// warning. A collective is watched only if its span is on a stream.
    ///
    /// The warning for the first error that ends a context names up to eight spans that had not
    /// been seen to finish. The driver answers no query after such an error, so those of the last
    /// 30 ms may be among them. `synchronize_spans(true)` finds the very span.
    pub fn stall_after(mut self, patience: Duration) -> Self {
        self.options.stall_after = Some(patience);
        self
    }

    /// Times only one step in `count` on the GPU or, outside steps, one request: a root span with all
    /// that is inside it. 0 times none. The default is `TRACING_GPU_TIME_ONE_IN`, or else 1, which
    /// times all. [`Handle::set_time_one_in`](crate::Handle::set_time_one_in) changes it while running.
    ///
    /// Events cost the device some microseconds each, and with `CUDA_DEVICE_MAX_CONNECTIONS=1` they
    /// can keep streams from overlapping. The other spans make no driver call: they keep their host
    /// time, and get `gpu.untimed = "skipped"`. GPU totals and `gpu.time` then cover only what was
    /// timed, and the verdict is unclear.
    ///
    /// One of each `count` step numbers is timed, the same on every rank. Its place among them
    /// varies, so that the sample does not fall in with a rhythm of your loop. Outside steps, one
    /// *request* in `count` is timed: a root span, with all that opens inside it in its first 10 s.
    /// A batch counts as a request of its own.
    ///
    /// | Of what is left out | Becomes |
    /// |---|---|
    /// | A span | It has its host time and `gpu.untimed = "skipped"`. It makes no driver call, unless `gpu.memory.track` or `synchronize_spans` asks for one |
    /// | The summary | `skipped` counts the spans, and the table says how many the GPU times cover. There is no GPU share, `step_time` or job-wide GPU total. `compare` allows for it |
    /// | Metrics | GPU durations, `gpu.time` and `gpu.stream.busy` cover the timed spans. Divide a rate by `tracing_gpu.timed` for an estimate of all |
    /// | A request | Its cost counts each such span or batch at the recent mean of that name, and it has `request.estimated`. It waits for one of that name to be timed, within `pending_timeout` |
    /// | The verdict | It judges none of that time, since untimed work would pass for an idle GPU. For a verdict, call `set_time_one_in(1)` and `reset()` |
    /// | A stall | It is seen only from the next timed span on |
    pub fn time_one_in(mut self, count: u64) -> Self {
        self.options.timing.time_one_in = Some(count);
        self
    }

    /// For debugging: waits for a span's stream when the span is created and at each exit, so that
    /// its host time includes its GPU work and a failing kernel fails inside it. This **stalls the
    /// GPU**, and is off by default. A stream that is capturing is not waited for.
    pub fn synchronize_spans(mut self, on: bool) -> Self {
        self.options.timing.synchronizes = on;
        self
    }

    /// How many steps at the start of this process are left out of the rates, the verdict, and what
    /// is compared between runs or ranks. The timers' own totals have them. The default is 2,
    /// since the first steps load modules and grow pools.
    pub fn warm_up(mut self, steps: u64) -> Self {
        self.options.warm_up = steps;
        self
    }

    /// Logs the throughput once in so many `steps`, chosen as for a [reclaim](Self::reclaim_every), if there are
    /// [items](crate::Handle::add_items); 0 turns that off. The default is 50.
    pub fn log_every(mut self, steps: u64) -> Self {
        self.options.log_every = steps;
        self
    }
}

/// Other people's spans.
impl Builder {
    /// Also times the DEBUG and TRACE spans of `target`, a crate or module such as
    /// `"candle_transformers"`, even though it makes them once and enters them on every call.
    ///
    /// Each entry becomes a span of its own, under whatever this thread is inside and on its
    /// stream. Load the model after telemetry has started, and outside any span. It is for
    /// synchronous code: a future would get a span for each poll. Call it once for each target.
    ///
    /// # Which calls are timed
    ///
    /// A *call* of the model is its outermost spans on one thread, until one of them comes again or
    /// the span around them changes. It is timed whole or not at all. Unless you choose
    /// [`adopt_one_in`](Self::adopt_one_in), the first 16 calls are timed, and after them as many as cost
    /// about 1% of the model's time, by what timing has cost in the latest eight. That is at least one in
    /// 10,000 on average. If a timed call is over 5% slower than the others, fewer than one in 200 are timed, and
    /// no span that they may have lengthened by 5%, on any thread, is an exemplar.
    ///
    /// The others cost no CUDA events, and are in no trace or metric, since the span around them has
    /// their time. The summary marks those timers with `*`. Their counts and totals are those of the timed
    /// calls, and only their shares and the verdict are scaled up, less the cost of timing.
    ///
    /// [`Summary::layers`](crate::Summary::layers) tells apart the spans that share a name.
    ///
    /// # Special cases
    ///
    /// `TRACING_GPU_FILTER=candle_transformers::models::with_tracing=off` leaves one module out.
    ///
    /// | If | Then |
    /// |---|---|
    /// | The model was loaded before the subscriber was set, or a filter on the whole subscriber hides TRACE | Its spans are dead. A target that has not matched gets a warning, about 30 s after the first span with a `gpu.stream` or at shutdown |
    /// | No span is around a call, and the model has none around its layers | We give the call a root, `model_call`, so that it is one trace. That is exported when the next call begins, or after two idle seconds |
    /// | The model was loaded inside a span | `tracing` keeps that span open until the model is dropped. You get one warning. No trace, stream or step is inherited from it, but console lines may name it |
    /// | Threads share the model, or a span is entered inside itself | Each entry has its own span |
    /// | The model hands work to other threads | Entries there are under what those threads are inside |
    /// | The span instruments a future | One span for each poll. Adopt only synchronous code |
    /// | A layer of yours sees TRACE spans | It sees both the stored span's entry and the span that stands in for it |
    ///
    /// ```
    /// use tracing_gpu::tracing::{info_span, trace_span};
    ///
    /// let telemetry = tracing_gpu::builder().adopt("some_model").init()?;
    /// let layer = trace_span!(target: "some_model::bert", "layer"); // as a model does at load
    ///
    /// for _ in 0..3 {
    ///     let _request = info_span!("request").entered(); // with a GPU, give it a gpu.stream
    ///     layer.in_scope(|| { /* launch kernels */ });
    /// }
    /// assert_eq!(telemetry.summary().timer("layer").unwrap().host.unwrap().count, 3);
    /// # Ok::<(), tracing_gpu::Error>(())
    /// ```
    pub fn adopt(mut self, target: &str) -> Self {
        self.options.timing.adopted.push(target.trim().trim_end_matches("::").to_owned());
        self
    }

    /// Times one call in `calls` of what is [adopted](Self::adopt), whatever that costs; 1 times them all.
    /// By default the [cost of timing](Self::adopt) decides.
    ///
    /// A model's first call is then chosen at random.
    pub fn adopt_one_in(mut self, calls: u64) -> Self {
        self.options.timing.adopts_one_in = Some(calls);
        self
    }
}

/// Jobs of many ranks.
impl Builder {
    /// This process's place in its job. By default it comes from the variables of torchrun, Open
    /// MPI, PMI or Slurm, whichever is the first to give a rank.
    ///
    /// The first source that has a rank gives all three figures, which become `dl.rank`,
    /// `dl.local_rank` and `dl.world_size` on the resource. Under `srun torchrun`, that source is
    /// torchrun. A value that is no whole number, or a rank that is not below the world size, gets a
    /// warning, and that source is passed over. So, silently, are `RANK=-1` and the variables that
    /// `sbatch` gives a script with no `srun`.
    ///
    /// | Source | Rank | Local rank | World size |
    /// |---|---|---|---|
    /// | torchrun | `RANK` | `LOCAL_RANK` | `WORLD_SIZE` |
    /// | Open MPI | `OMPI_COMM_WORLD_RANK` | `OMPI_COMM_WORLD_LOCAL_RANK` | `OMPI_COMM_WORLD_SIZE` |
    /// | PMI | `PMI_RANK` | `MPI_LOCALRANKID`, `PMI_LOCAL_RANK` or `SLURM_LOCALID` | `PMI_SIZE` |
    /// | Slurm | `SLURM_PROCID` | `SLURM_LOCALID` | `SLURM_STEP_NUM_TASKS` or `SLURM_NTASKS` |
    pub fn rank(mut self, rank: u32, local_rank: u32, world_size: u32) -> Self {
        let (local_rank, world_size) = (Some(local_rank), Some(world_size));
        self.options.role.rank = Some(Rank { rank, local_rank, world_size });
        self
    }

    /// Which ranks export spans. Metrics, logs and the summary come from all. The default is
    /// `TRACING_GPU_SPAN_RANKS`, or else all.
    pub fn span_ranks(mut self, ranks: Ranks) -> Self {
        self.options.role.span_ranks = Some(ranks);
        self
    }

    /// Which ranks log the [throughput](Self::log_every) and [timers](crate::Handle::log_timers).
    /// Warnings come from all. The default is `TRACING_GPU_LOG_RANKS`, or else rank 0.
    pub fn log_ranks(mut self, ranks: Ranks) -> Self {
        self.options.role.log_ranks = Some(ranks);
        self
    }

    /// Puts all ranks' steps of one number and epoch into one trace, with no communication. The
    /// default is `TRACING_GPU_SHARED_STEPS`, or else off. It does nothing outside a job.
    ///
    /// With shared steps, each rank derives the trace id from the run, the epoch and the step
    /// number, and puts its `step` under a root named `job step`. The lowest rank that exports
    /// spans emits that root, with its own step's times. Every rank applies `OTEL_TRACES_SAMPLER`
    /// to the same id, so they agree.
    ///
    /// The run is your run id, if any, together with what the launcher says:
    ///
    /// | Launcher | Names the job | Tells a restart |
    /// |---|---|---|
    /// | torchrun | `TORCHELASTIC_RUN_ID` unless it is `none`; `SLURM_JOB_ID` | `SLURM_RESTART_COUNT`; `SLURM_STEP_ID` if that step has all the job's nodes |
    /// | Open MPI | Its random key for the launch; `PMIX_NAMESPACE` | The same |
    /// | PMI, Slurm | `SLURM_JOB_ID`; for PMI also `PMI_JOBID` | `SLURM_RESTART_COUNT`, `SLURM_STEP_ID` |
    ///
    /// If nothing names the job, `init` asks for a run id. A launch that changes none of these,
    /// such as torchrun started again by hand with the same `--rdzv-id`, needs a new run id. If
    /// ranks disagree on any, their steps are in different traces. A step number that comes twice
    /// in an epoch shares a trace, as it does after one of torchrun's own restarts: each node counts
    /// those by itself, so the ranks could not agree on them.
    pub fn shared_steps(mut self, on: bool) -> Self {
        self.options.role.shares_steps = Some(on);
        self
    }

    /// Names this launch for [shared steps](Self::shared_steps), together with the launcher's job
    /// id. Where it has none, give one that is the same on all ranks and new for
    /// each launch. The default is `TRACING_GPU_RUN_ID`.
    pub fn run_id(mut self, id: &str) -> Self {
        self.options.role.run_id = Some(id.into());
        self
    }
}

/// The timeline file.
impl Builder {
    /// Writes a timeline that Perfetto opens to `path`, in which `{pid}` and `{rank}` stand for
    /// this process's, and a leading `~` for the home folder. Missing folders are made. It needs no
    /// backend, and never replaces a file that is no timeline. The default is
    /// `TRACING_GPU_TIMELINE`, or none.
    ///
    /// | With `timeline.json` | The file is |
    /// |---|---|
    /// | Rank 2 of a job, unless the path has a placeholder or `rank2` | `timeline.rank2.json` |
    /// | Another process is writing it | `timeline.pid4711.json` |
    /// | The timeline that was there before | `timeline.previous.json` |
    ///
    /// A killed process loses only the last 200 ms, and the spans that were still open. A gauge
    /// that is no longer known stays at its last value. Perfetto needs the slices of a track to
    /// nest, so where spans exit out of order, the later one is drawn from where the earlier one
    /// ends.
    pub fn timeline(mut self, path: impl Into<PathBuf>) -> Self {
        self.options.timeline.path = Some(path.into());
        self
    }

    /// The size at which the timeline ends. The default is `TRACING_GPU_TIMELINE_LIMIT`, or
    /// else 256 MiB: over a million slices.
    pub fn timeline_limit(mut self, bytes: u64) -> Self {
        self.options.timeline.limit = Some(bytes);
        self
    }
}

/// Reclaim.
impl Builder {
    /// [Reclaims](crate::Handle::reclaim) once in so many `steps`;
    /// 0 turns that off. The default is 150, since released memory has to be mapped again and
    /// doing that at every step can double a run's time.
    ///
    /// Trimming a large heap is slow. So unless you call this or [`trim_host`](Self::trim_host), a
    /// reclaim leaves that out for as long as it has taken more than 0.5% of the run.
    ///
    /// While steps are numbered consecutively, it comes after each multiple of `steps`, so that
    /// ranks and resumed runs pause together. Once the numbers jump, as when they start again in
    /// each epoch or count samples, it counts the steps instead.
    ///
    /// A step's reclaim is its child and tags it, but starts after it ends, so it stays out of its
    /// time. The host's trim is never left out before it has taken 20 ms in all.
    pub fn reclaim_every(mut self, steps: u64) -> Self {
        self.options.reclaim.every = Some(steps);
        self
    }

    /// Also reclaims on a thread of ours, `interval` after the last such reclaim ended: for a
    /// service, which has no steps. The default is zero, which turns that off.
    pub fn reclaim_interval(mut self, interval: Duration) -> Self {
        self.options.reclaim.interval = interval;
        self
    }

    /// Whether shutdown reclaims once more. By default it does if periodic reclaim is in use: there
    /// is an interval, or there have been steps and `reclaim_every` is not 0.
    pub fn reclaim_at_shutdown(mut self, on: bool) -> Self {
        self.options.reclaim.at_shutdown = Some(on);
        self
    }

    /// Whether a reclaim trims the CUDA pools. By default, one that you did not ask for leaves each
    /// pool as much as its release threshold keeps, since a program raises that on purpose. A
    /// reclaim returns all spare memory if you call it or chose its cadence, or with `true` here or
    /// for [`hold_memory`](Self::hold_memory).
    ///
    /// A warning says if the pools keep growing straight back: by 32 MiB or more within a step or a
    /// second, three times in a row. Calling this or `hold_memory` ends the warning.
    pub fn trim_pools(mut self, on: bool) -> Self {
        self.options.reclaim.trims_pools = Some(on);
        self
    }

    /// Whether a reclaim trims the C allocator. It does by default.
    pub fn trim_host(mut self, on: bool) -> Self {
        self.options.reclaim.trims_host = Some(on);
        self
    }

    /// Waits for every live [`Stream`](crate::Stream) before trimming the pools, so that frees which
    /// are still queued are returned too. This **stalls the caller**, and is off by default.
    pub fn synchronize_before_trim(mut self, on: bool) -> Self {
        self.options.reclaim.synchronizes = on;
        self
    }

    /// Makes the pool of each device with a [`Stream`](crate::Stream) keep freed memory until the
    /// next reclaim, and not only until the next synchronise. Its release threshold is restored at
    /// shutdown. It is off by default, since other processes cannot use what a pool keeps.
    pub fn hold_memory(mut self, on: bool) -> Self {
        self.options.reclaim.holds_memory = on;
        self
    }
}

/// Gauges. The switches govern both the metrics and [`resources`](crate::Handle::resources).
impl Builder {
    /// Whether there are host gauges of CPU, threads and load. There are by default.
    pub fn cpu_gauges(mut self, on: bool) -> Self {
        self.options.gauges.cpu = on;
        self
    }

    /// Whether there are host gauges of memory and swap. There are by default.
    pub fn ram_gauges(mut self, on: bool) -> Self {
        self.options.gauges.ram = on;
        self
    }

    /// Whether the host gauges cover this process and its cgroup. They do by default.
    pub fn process_gauges(mut self, on: bool) -> Self {
        self.options.gauges.process = on;
        self
    }

    /// Whether the host gauges cover the whole machine. By default they do not, since every
    /// process on it would report the same.
    pub fn system_gauges(mut self, on: bool) -> Self {
        self.options.gauges.system = on;
        self
    }

    /// Whether the device gauges cover every GPU that NVML shows, or only those with a live
    /// [`Stream`](crate::Stream). By default they cover all, except in a job of many ranks, where only
    /// local rank 0's do: NVML's calls take driver locks that the work needs too.
    pub fn all_gpus(mut self, on: bool) -> Self {
        self.options.all_gpus = Some(on);
        self
    }

    /// Whether NVML is used. Without it the library is never loaded: there are no `hw.*` gauges or
    /// throttle reasons, and Confidential Computing goes unnoticed. The default is
    /// `TRACING_GPU_NVML`, or else on, except under WSL, where NVML has crashed processes.
    pub fn nvml(mut self, on: bool) -> Self {
        self.options.nvml = Some(on);
        self
    }

    /// From this temperature on, each new maximum of a GPU with a [`Stream`](crate::Stream) logs a
    /// warning with all its gauges. The default is 78 °C, a little below where cards slow down.
    pub fn hot_from(mut self, celsius: f64) -> Self {
        self.options.gauges.hot_from = celsius;
        self
    }
}
