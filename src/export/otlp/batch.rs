//! A request that waits as protobuf, which is a third of the size of the SDK's data.

use std::io::{self, Read};
use std::ops::Range;

use bytes::Bytes;
use flate2::read::{GzDecoder, GzEncoder};
pub use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest as Logs;
pub use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Metrics;
pub use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest as Spans;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::trace::v1::Span;

use crate::export::signal::Signal;
use crate::export::spans::is_device_child;

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub const NAMES: [(&str, Self); 3] =
        [("none", Self::None), ("gzip", Self::Gzip), ("zstd", Self::Zstd)];

    pub fn compress(self, plain: Vec<u8>) -> io::Result<Bytes> {
        match self {
            Self::None => Ok(plain.into()),
            Self::Gzip => read_all(GzEncoder::new(&plain[..], flate2::Compression::fast())),
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd::encode_all(&plain[..], 0).map(Bytes::from),
            #[cfg(not(feature = "zstd"))]
            Self::Zstd => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn decompress(self, body: &Bytes) -> io::Result<Bytes> {
        match self {
            Self::None => Ok(body.clone()),
            Self::Gzip => read_all(GzDecoder::new(&body[..])),
            #[cfg(feature = "zstd")]
            Self::Zstd => zstd::decode_all(&body[..]).map(Bytes::from),
            #[cfg(not(feature = "zstd"))]
            Self::Zstd => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

fn read_all(mut reader: impl Read) -> io::Result<Bytes> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    bytes.shrink_to_fit();
    Ok(bytes.into())
}

/// What the requests of the three signals have in common.
pub trait ExportRequest: prost::Message + Clone + Default {
    const SIGNAL: Signal;
    type Item;

    /// The items of each scope.
    fn lists(&mut self) -> impl Iterator<Item = &mut Vec<Self::Item>>;

    /// How many of what a receiver counts the item holds.
    fn count(_: &Self::Item) -> usize {
        1
    }

    /// Whether the item must be in one request with the item before it.
    fn belongs_with(_: &Self::Item, _last: &Self::Item) -> bool {
        false
    }
}

impl ExportRequest for Spans {
    const SIGNAL: Signal = Signal::Traces;
    type Item = Span;

    fn lists(&mut self) -> impl Iterator<Item = &mut Vec<Span>> {
        self.resource_spans.iter_mut().flat_map(|all| &mut all.scope_spans).map(|s| &mut s.spans)
    }

    fn belongs_with(span: &Span, last: &Span) -> bool {
        is_device_child(&span.name) && span.parent_span_id == last.span_id
    }
}

impl ExportRequest for Logs {
    const SIGNAL: Signal = Signal::Logs;
    type Item = LogRecord;

    fn lists(&mut self) -> impl Iterator<Item = &mut Vec<LogRecord>> {
        let scopes = self.resource_logs.iter_mut().flat_map(|all| &mut all.scope_logs);
        scopes.map(|scope| &mut scope.log_records)
    }
}

impl ExportRequest for Metrics {
    const SIGNAL: Signal = Signal::Metrics;
    type Item = Metric;

    fn lists(&mut self) -> impl Iterator<Item = &mut Vec<Metric>> {
        let scopes = self.resource_metrics.iter_mut().flat_map(|all| &mut all.scope_metrics);
        scopes.map(|scope| &mut scope.metrics)
    }

    fn count(metric: &Metric) -> usize {
        match &metric.data {
            Some(Data::Gauge(data)) => data.data_points.len(),
            Some(Data::Sum(data)) => data.data_points.len(),
            Some(Data::Histogram(data)) => data.data_points.len(),
            Some(Data::ExponentialHistogram(data)) => data.data_points.len(),
            Some(Data::Summary(data)) => data.data_points.len(),
            None => 0,
        }
    }
}

pub struct Batch {
    pub signal: Signal,
    pub body: Bytes,
    pub compression: Compression,
    /// In spans, log records or data points.
    pub count: usize,
}

impl Batch {
    pub fn of<R: ExportRequest>(mut request: R, compression: Compression) -> io::Result<Self> {
        let count = request.lists().flatten().map(|item| R::count(item)).sum();
        let body = compression.compress(request.encode_to_vec())?;
        Ok(Self { signal: R::SIGNAL, body, compression, count })
    }

    pub fn decode<R: ExportRequest>(&self) -> io::Result<R> {
        R::decode(self.compression.decompress(&self.body)?).map_err(io::Error::other)
    }

    /// Returns `None` if the batch is one item, or one span with its device child.
    pub fn halves(&self) -> Option<[Self; 2]> {
        match self.signal {
            Signal::Traces => self.halves_of::<Spans>(),
            Signal::Metrics => self.halves_of::<Metrics>(),
            Signal::Logs => self.halves_of::<Logs>(),
        }
    }

    fn halves_of<R: ExportRequest>(&self) -> Option<[Self; 2]> {
        let mut whole: R = self.decode().ok()?;
        let items = Vec::from_iter(whole.lists().flatten());
        let count = items.len();
        let cuts = (1..count).filter(|&at| !R::belongs_with(items[at], items[at - 1]));
        let middle = cuts.min_by_key(|at| at.abs_diff(count / 2))?;
        let part = |mut request: R, kept: Range<usize>| {
            let mut numbers = 0..;
            for list in request.lists() {
                list.retain(|_| numbers.next().is_some_and(|number| kept.contains(&number)));
            }
            Self::of(request, self.compression).ok()
        };
        Some([part(whole.clone(), 0..middle)?, part(whole, middle..count)?])
    }
}

#[test]
fn halving_keeps_every_span_in_order_and_each_child_with_its_parent() {
    use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};

    fn smallest_parts(batch: Batch) -> Vec<String> {
        let Some(halves) = batch.halves() else {
            let mut request: Spans = batch.decode().unwrap();
            let names = Vec::from_iter(request.lists().flatten().map(|span| span.name.clone()));
            assert_eq!(names.len(), batch.count);
            return vec![names.join(", ")];
        };
        halves.into_iter().flat_map(smallest_parts).collect()
    }
    let span = |&name: &&str| {
        let (span_id, parent_span_id) = (name.into(), name[..1].into());
        Span { name: name.into(), span_id, parent_span_id, ..Span::default() }
    };
    let scope = |names: &[&str]| ScopeSpans {
        spans: names.iter().map(span).collect(),
        ..ScopeSpans::default()
    };
    let scope_spans = vec![scope(&["a", "a [gpu]", "b", "b [gpu]"]), scope(&["c", "d [gpu]"])];
    let request =
        Spans { resource_spans: vec![ResourceSpans { scope_spans, ..Default::default() }] };
    let batch = Batch::of(request, Compression::Gzip).unwrap();
    assert_eq!(smallest_parts(batch), ["a, a [gpu]", "b, b [gpu]", "c", "d [gpu]"]);
}
