//! The summary as text.

use std::fmt;

use super::{Durations, Summary, TimerSummary};

const HEADINGS: [&str; 7] =
    ["timer", "count", "host total", "host mean", "gpu count", "gpu total", "gpu mean"];
const HOST_COLUMNS: usize = 4;

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.timers.is_empty() {
            return f.write_str("no span has closed yet");
        }
        let has_gpu = self.timers.iter().any(|timer| timer.gpu.is_some());
        let mut rows = vec![HEADINGS.map(String::from).to_vec()];
        rows.extend(self.timers.iter().map(cells));
        let widths: Vec<usize> = (0..if has_gpu { HEADINGS.len() } else { HOST_COLUMNS })
            .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0))
            .collect();

        let mut lines: Vec<String> = rows.iter().map(|row| aligned(row, &widths)).collect();
        if !self.devices.is_empty() {
            lines.push(format!("GPU times are from {}", self.devices.join(", ")));
        }
        lines.extend(footnote("still waiting for GPU time", self, |timer| timer.pending));
        lines.extend(footnote("could not be timed on the GPU", self, |timer| timer.untimed));
        f.write_str(&lines.join("\n"))
    }
}

fn cells(timer: &TimerSummary) -> Vec<String> {
    let clock = |d: Durations| [d.count.to_string(), duration(d.total), duration(d.mean)];
    let gpu = timer.gpu.map_or_else(|| ["-"; 3].map(String::from), clock);
    [printable(&timer.name)].into_iter().chain(clock(timer.host)).chain(gpu).collect()
}

fn aligned(row: &[String], widths: &[usize]) -> String {
    let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, &width))| {
        if column == 0 { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
    });
    cells.collect::<Vec<_>>().join("  ")
}

fn footnote(label: &str, summary: &Summary, count: fn(&TimerSummary) -> u64) -> Option<String> {
    let affected = summary.timers.iter().filter(|timer| count(timer) > 0);
    let parts: Vec<_> =
        affected.map(|t| format!("{} × {}", count(t), printable(&t.name))).collect();
    (!parts.is_empty()).then(|| format!("{label}: {}", parts.join(", ")))
}

/// A name may come from a request, and must not add rows or drive the terminal.
fn printable(name: &str) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.into() };
    name.chars().map(escaped).collect()
}

fn duration(seconds: f64) -> String {
    match seconds {
        s if s >= 1.0 => format!("{s:.2} s"),
        s if s >= 1e-3 => format!("{:.2} ms", s * 1e3),
        s => format!("{:.1} µs", s * 1e6),
    }
}
