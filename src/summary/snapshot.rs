//! The summary as data.

/// Statistics of every timer, at one moment. `Display` prints them as a table.
///
/// It counts every span that has closed, whether or not it was sampled or exported.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// One row for each timer name, the longest total first.
    pub timers: Vec<TimerSummary>,
    /// The devices that the GPU times come from, as the driver names them.
    pub devices: Vec<String>,
}

impl Summary {
    /// The row of the spans called `name`.
    pub fn timer(&self, name: &str) -> Option<&TimerSummary> {
        self.timers.iter().find(|timer| timer.name == name)
    }

    /// How many closed spans are still waiting for their GPU time.
    pub fn pending(&self) -> u64 {
        self.timers.iter().map(|timer| timer.pending).sum()
    }
}

/// Statistics of the spans that share a name.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TimerSummary {
    /// The spans' name, or their `otel.name` field.
    pub name: String,
    /// Host time, from a span's creation to its last exit.
    pub host: Durations,
    /// Stream time, if any span has had one.
    pub gpu: Option<Durations>,
    /// Spans that are counted in `host` and still waiting for their GPU time.
    pub pending: u64,
    /// Spans that were on a stream and could not be timed there.
    pub untimed: u64,
}

/// Statistics of one timer on one clock.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Durations {
    /// How many spans were measured; at least 1.
    pub count: u64,
    /// Their sum, in seconds.
    pub total: f64,
    /// Their mean, in seconds.
    pub mean: f64,
}
