//! The builder's options for a service: where its telemetry goes, and whose GPU time is whose.

use std::sync::Arc;

use opentelemetry_sdk::trace::ShouldSample;
use tracing::Span;

use crate::base::Setting;
use crate::consumers::{Callback, ResolvedSpan};
use crate::export::spans::TraceIds;
use crate::setup::{Builder, Console};
use crate::usage::LabelNames;

/// Export. Each of these wins over the variable that it names, and an empty text counts as unset.
impl Builder {
    /// Exports every signal to this OTLP receiver, as `OTEL_EXPORTER_OTLP_ENDPOINT` does: an
    /// `http://`, `https://` or `unix://` URL. It also wins over the variables for single signals.
    ///
    /// No log, error or span of ours shows a header's value, or a URL's credentials, query or
    /// unusual path. The URL of a single signal is used as it is; only if `/v1/traces/` gets a 404 do
    /// we leave its last slash out. Export has a runtime of its own.
    ///
    /// TLS uses rustls, with the crypto provider that your program has installed or built in. With
    /// none it uses Graviola, which needs an x86-64 CPU with ADX and AVX2 (from about 2015) or an
    /// AArch64 one with the crypto extensions. On any other, a warning says to add one, as with
    /// `cargo add rustls@0.23 --no-default-features --features ring`. Certificate files are read
    /// again when they change.
    pub fn endpoint(mut self, url: &str) -> Self {
        self.export.endpoint = Setting::given("Builder::endpoint", url);
        self
    }

    /// `"http/protobuf"`, `"http/json"` or `"grpc"`, as `OTEL_EXPORTER_OTLP_PROTOCOL`. The default is
    /// the first, or gRPC for an endpoint that ends in `:4317`.
    pub fn protocol(mut self, protocol: &str) -> Self {
        self.export.protocol = Setting::given("Builder::protocol", protocol);
        self
    }

    /// Sends this header with every request, beside those of `OTEL_EXPORTER_OTLP_HEADERS`. The
    /// value is not percent-encoded, and no message shows it.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.export.headers.push((name.into(), value.into()));
        self
    }

    /// The resource's `service.name`, as `OTEL_SERVICE_NAME`. The default is the program's name.
    pub fn service_name(mut self, name: &str) -> Self {
        self.export.service_name = Setting::given("Builder::service_name", name);
        self
    }

    /// Adds an attribute to the resource, beside those of `OTEL_RESOURCE_ATTRIBUTES`.
    pub fn resource_attribute(mut self, key: &str, value: &str) -> Self {
        self.export.resource.push((key.trim().into(), value.into()));
        self
    }

    /// Which traces are exported, in the place of `OTEL_TRACES_SAMPLER`. Metrics, shares and the
    /// summary count the others too.
    ///
    /// ```
    /// use tracing_gpu::opentelemetry_sdk::trace::Sampler::{ParentBased, TraceIdRatioBased};
    ///
    /// let builder = tracing_gpu::builder().sampler(ParentBased(Box::new(TraceIdRatioBased(0.2))));
    /// ```
    pub fn sampler(mut self, sampler: impl ShouldSample + 'static) -> Self {
        self.export.sampler = Some(Box::new(sampler));
        self
    }

    /// Exports only this fraction, from 0 to 1, of the spans called `name`, each with the spans
    /// inside it: for decode batches, which would bury the requests. It takes the
    /// [sampler](Self::sampler)'s place for them, but never keeps one whose parent was dropped. The
    /// sampler is then asked only about spans with no parent in this process.
    pub fn sample_named(mut self, name: &str, ratio: f64) -> Self {
        self.export.named_ratios.push((name.into(), ratio));
        self
    }

    /// Which spans are timers and which events are exported, as `TRACING_GPU_FILTER`: for instance
    /// `"warn,my_model=debug"`. The default is `"info"`.
    pub fn filter(mut self, directives: &str) -> Self {
        self.options.filter = Some(directives.into());
        self
    }

    /// For an application that exports its spans by itself, with any release of OpenTelemetry and
    /// [`build_layer`](Self::build_layer). We then export only metrics and each `NAME [gpu]` child,
    /// which carries `gpu.duration` and all else that its parent would have got.
    ///
    /// `find` returns a span's trace id and span id, or `None` if it is not sampled. It is called
    /// once for each GPU span, at its first exit, and by [`share_batch`](crate::share_batch).
    ///
    /// ```
    /// # use tracing_gpu::{opentelemetry, tracing_opentelemetry};
    /// use opentelemetry::trace::TraceContextExt; // of your release
    /// use tracing_opentelemetry::OpenTelemetrySpanExt;
    ///
    /// let builder = tracing_gpu::builder().trace_ids(|span| {
    ///     let ids = span.context().span().span_context().clone();
    ///     ids.is_sampled().then(|| (ids.trace_id().to_bytes(), ids.span_id().to_bytes()))
    /// });
    /// ```
    ///
    /// | What | With `trace_ids` |
    /// |---|---|
    /// | Our attributes | They are on the child. One that has no GPU time or no placement has no length |
    /// | A request in batches | Its child covers the batches, and has its cost. We enter your span at each `share_batch`, so that it lasts until then. On another release than ours, links have no weight |
    /// | Adoption | Filter your OpenTelemetry layer with `LevelFilter::INFO.or(telemetry.span_filter())`. With less, the layers are in metrics but in no trace; with TRACE, you also export each stored span, in the wrong trace |
    /// | Shared steps, spans still open at shutdown, and a late `otel.name` on your span | These need our own export |
    pub fn trace_ids(
        mut self,
        find: impl Fn(&Span) -> Option<([u8; 16], [u8; 8])> + Send + Sync + 'static,
    ) -> Self {
        self.export.trace_ids = Some(TraceIds(Arc::new(find)));
        self
    }
}

/// The end of the process.
impl Builder {
    /// Whether SIGTERM, SIGINT and SIGHUP [deliver what the process has](crate::Telemetry#endings)
    /// before it dies of them. They do by default, on Linux.
    ///
    /// A handler of your own always wins, whenever you install it. But we take a free signal 1 s
    /// after the start, so turn this off if you later call something that insists on a free one, such
    /// as `ctrlc::try_set_handler`.
    pub fn flush_on_signal(mut self, on: bool) -> Self {
        self.options.flushes_on_signal = on;
        self
    }
}

/// Logging under [`init`](Self::init).
impl Builder {
    /// The form of the log lines on standard error. The default is text.
    pub fn console(mut self, console: Console) -> Self {
        self.options.console = Some(console);
        self
    }

    /// Whether records of the `log` crate become events, unless it has a logger already. They do by
    /// default. Turn it off if you set a logger after `init`, since there can be only one.
    pub fn log_records(mut self, on: bool) -> Self {
        self.options.takes_log_records = on;
        self
    }
}

/// Where the GPU's time goes.
impl Builder {
    /// Makes the span field `name` an attribute of `gpu.time`, with the value of each timer or of
    /// its nearest ancestor that has one. A [batch](crate::share_batch)'s time goes to its
    /// requests' values, by weight. A span with this field is a timer at any level.
    ///
    /// Call it once for each label. Past 1,000 values, the rest are counted as `(other)`.
    ///
    /// Each moment of a stream counts once, for the innermost timer, whatever is sampled. Two
    /// streams that run at once count twice. Where two threads' spans overlap on one stream, a label
    /// on which they differ is `(shared)`; a span without the label has no say in it. A request's
    /// labels count as they were at `share_batch`.
    ///
    /// A span that is no timer, such as a DEBUG one, leads to the request that it was made in. If it
    /// is entered inside another timer, the one with labels pays, or else the one that began later.
    pub fn label(mut self, name: &str) -> Self {
        let (name, known) = (name.trim(), &self.options.timing.labels.0);
        let others = known.iter().filter(|known| ***known != *name).cloned();
        self.options.timing.labels = LabelNames(others.chain([name.into()]).collect());
        self
    }

    /// Gives `callback` every timer that has closed and has its times, sampled or not: for billing,
    /// or for metrics that are not OpenTelemetry's.
    ///
    /// It runs on a thread of ours, one span at a time, and may block. Spans that it is too slow
    /// for, or panics at, are in [`Report::resolved_lost`](crate::Report::resolved_lost). It does
    /// not get the spans that it makes itself. A second call replaces the first.
    ///
    /// To bill, add up [`request_gpu_time`](ResolvedSpan::request_gpu_time) over every span that has it.
    ///
    /// ```
    /// let builder = tracing_gpu::builder().label("tenant").on_resolved(|span| {
    ///     if let Some((tenant, seconds)) = span.label("tenant").zip(span.request_gpu_time) {
    ///         println!("{tenant} used {seconds} s in {}", span.name);
    ///     }
    /// });
    /// ```
    pub fn on_resolved(mut self, callback: impl Fn(&ResolvedSpan) + Send + Sync + 'static) -> Self {
        self.options.timing.on_resolved = Some(Callback(Arc::new(callback)));
        self
    }
}
