//! What the GPUs are doing at one moment, as users get it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::analysis::duration;
use crate::base::{Rank, printable};
use crate::device::stream_number;
use crate::gauges::Memory;

/// What each stream is in the middle of, and each device's memory; from
/// [`Handle::status`](crate::Handle::status). `Display` prints a line for each.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// This process's place in its job, if it has one.
    pub rank: Option<Rank>,
    /// The streams that have a span which is open or unfinished, by device.
    pub streams: Vec<StreamStatus>,
    /// By CUDA's number for each device in use. The figures are absent if the driver is not answering.
    pub memory: BTreeMap<usize, Memory>,
}

/// The first span that a stream has not been seen to finish.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StreamStatus {
    /// The stream's [id](crate::Stream::id).
    pub stream: i64,
    /// The name that it was given, if any.
    pub stream_name: Option<String>,
    /// CUDA's number for its device.
    pub device: usize,
    /// That device's `hw.id`.
    pub device_id: String,
    /// The span's name.
    pub span: String,
    /// The spans that it was entered in, outermost first. Only the innermost eight are kept.
    pub enclosing: Vec<String>,
    /// The number of its step, if it is in one.
    pub step: Option<i64>,
    /// How far the device has got with it.
    pub progress: SpanProgress,
    /// For how many seconds the stream has been seen to make no progress.
    pub quiet_for: f64,
    /// Whether that has been reported as a stall.
    pub is_stalled: bool,
    /// Whether that stall is in `gpu.stall.age`, and so raises an alert. An open span
    /// [may only be slow](crate::Builder::stall_after).
    #[serde(default)]
    pub raises_alert: bool,
}

/// How far the device has got with a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SpanProgress {
    /// It has not begun the span.
    Queued,
    /// It has begun the span and not finished it, although the host has left it.
    Running,
    /// It has begun the span, and the host is still inside. An open span has no end event, so its
    /// work may be unfinished or the stream may be idle.
    Open,
    /// The driver has not answered.
    Unknown,
}

impl StreamStatus {
    /// As in ``stream 1 ("compute") of device 0 (GPU-…)``.
    pub(super) fn stream_words(&self) -> String {
        let name = self.stream_name.as_ref().map(|name| format!(" (\"{}\")", printable(name)));
        let (name, id) = (name.unwrap_or_default(), printable(&self.device_id));
        format!("stream {}{name} of device {} ({id})", stream_number(self.stream), self.device)
    }

    /// As in `` `all_reduce` (inside `step` > `backward`, step 7) ``.
    pub(super) fn span_words(&self) -> String {
        let quoted = |name: &String| format!("`{}`", printable(name));
        let enclosing = Vec::from_iter(self.enclosing.iter().map(quoted)).join(" > ");
        let mut place =
            Vec::from_iter((!enclosing.is_empty()).then(|| format!("inside {enclosing}")));
        place.extend(self.step.map(|step| format!("step {step}")));
        let place =
            if place.is_empty() { String::new() } else { format!(" ({})", place.join(", ")) };
        quoted(&self.span) + &place
    }

    pub(super) fn progress_words(&self) -> String {
        let span = self.span_words();
        match self.progress {
            SpanProgress::Queued => format!(
                "the device has not begun {span}, so it is held up by earlier work in no GPU span \
                 or waits for another stream"
            ),
            SpanProgress::Running => format!("the device has begun {span} and has not finished it"),
            SpanProgress::Open => format!(
                "the device has begun {span}, and the host is still inside that span; whether the \
                 stream has unfinished work there or is idle is not known"
            ),
            SpanProgress::Unknown => {
                format!(
                    "the driver does not answer, so how far the device is with {span} is not known"
                )
            }
        }
    }
}

impl fmt::Display for StreamStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.stream_words())?;
        if self.is_stalled || self.quiet_for >= 1.0 {
            write!(f, ", with no progress seen for {}", duration(self.quiet_for))?;
        }
        write!(f, ": {}", self.progress_words())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::from_iter(self.rank.map(|place| format!("rank {}", place.rank)));
        lines.extend(self.streams.iter().map(StreamStatus::to_string));
        if self.streams.is_empty() {
            lines.push("no GPU span is open or unfinished".into());
        }
        lines.extend(
            self.memory.iter().map(|(device, memory)| format!("device {device}: {memory}")),
        );
        f.write_str(&lines.join("\n"))
    }
}
