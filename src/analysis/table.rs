//! The summary as text.

use std::fmt;

use textwrap::core::display_width;

use super::layers::tree;
use super::text::{bytes, duration, percent, rate, temperatures};
use super::{ActiveTime, DeviceSummary, Distribution, Summary, Throughput, TimerSummary};
use crate::base::printable;
use crate::device::Device;

const WIDTH: usize = 100;
/// If less than this much of the held time is unknown, active time is one figure and no range.
const NEGLIGIBLE: f64 = 0.05;
const HEADINGS: [&str; 14] = [
    "clock", "count", "total", "self", "share", "active", "mean", "sd", "min", "median", "p95",
    "p99", "max", "memory",
];
const MEMORY: usize = 13;
/// These columns go, in this order, until names of up to `NAME_WIDTH` fit on their rows.
const DISPENSABLE: [&str; 2] = ["p95", "sd"];
const NAME_WIDTH: usize = 18;

type Cells = [String; HEADINGS.len()];

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut notes: Vec<String> = self.timers.iter().filter_map(transfers).collect();
        let spans = |count: u64| (count > 0).then(|| format!("{count} ×"));
        notes.extend(self.list("still running", |timer| Some(duration(timer.running?) + " in")));
        notes.extend(self.list("still waiting for GPU time", |timer| spans(timer.pending)));
        notes.extend(self.list("could not be timed on the GPU", |timer| spans(timer.untimed)));
        notes
            .extend(self.list("by time_one_in, GPU times cover", |t| Some(t.timed_part()? + " ×")));
        let one_in = self.timers.iter().filter_map(|timer| timer.sampled_one_in).max();
        notes.extend(one_in.map(|n| {
            format!("* sampled: only 1 call in {n} was timed and counted, and shares are scaled")
        }));
        notes.extend(self.timers.iter().filter_map(growth));
        notes.push(self.run());
        notes.extend(self.devices.iter().map(|own| device(own, self.run_time)));
        notes.extend(self.throughput.as_ref().map(throughput));

        let mut parts = vec![self.timer_table()];
        if !self.layers.is_empty() {
            let (headings, rows) = tree(&self.layers);
            parts.push(table("layer", &headings, rows.into_iter()));
        }
        parts.push(wrapped(&notes.join("\n")));
        parts.extend(self.verdict.as_ref().map(|verdict| wrapped(&verdict.to_string())));
        f.write_str(&parts.join("\n\n"))
    }
}

impl Summary {
    fn timer_table(&self) -> String {
        let rows = Vec::from_iter(self.timers.iter().flat_map(|timer| self.rows(timer)));
        let has_memory = self.timers.iter().any(|timer| timer.memory_change.is_some());
        let mut shown =
            Vec::from_iter((0..HEADINGS.len()).filter(|&at| at != MEMORY || has_memory));
        let width = |&at: &usize| {
            1 + rows
                .iter()
                .map(|row| display_width(&row.1[at]))
                .fold(HEADINGS[at].len(), usize::max)
        };
        let names = rows.iter().map(|row| display_width(&row.0)).max().unwrap_or(0).min(NAME_WIDTH);
        for heading in DISPENSABLE {
            if names + shown.iter().map(width).sum::<usize>() > WIDTH {
                shown.retain(|&at| HEADINGS[at] != heading);
            }
        }
        let cells = |all: &Cells| Vec::from_iter(shown.iter().map(|&at| all[at].clone()));
        let headings = Vec::from_iter(shown.iter().map(|&at| HEADINGS[at]));
        table("timer", &headings, rows.iter().map(|(name, all)| (name.clone(), cells(all))))
    }

    fn list(
        &self,
        label: &str,
        amount: impl Fn(&TimerSummary) -> Option<String>,
    ) -> Option<String> {
        let part = |timer| Some(format!("{} {}", amount(timer)?, printable(&timer.name)));
        let parts: Vec<_> = self.timers.iter().filter_map(part).collect();
        (!parts.is_empty()).then(|| format!("{label}: {}", parts.join(", ")))
    }

    /// With several cards, each GPU row says which it is about, and a timer gets a row for each.
    fn rows(&self, timer: &TimerSummary) -> Vec<(String, Cells)> {
        let clock = |id: &String| match self.devices.iter().find(|device| device.id == *id) {
            Some(_) if self.devices.len() > 1 && id == Device::CPU_ID => "cpu".into(),
            Some(device) if self.devices.len() > 1 => format!("gpu{}", device.ordinal),
            _ => "gpu".into(),
        };
        let only_card = timer.devices.keys().next().filter(|_| timer.devices.len() == 1);
        let host = timer
            .host
            .map(|host| cells("host", host, timer.host_self_time, timer.host_share, String::new()));
        let gpu = timer.gpu.map(|gpu| {
            let active = timer.gpu_active.zip(timer.gpu_share);
            let active = active.map_or("-".into(), |(time, share)| active_share(time, share));
            cells(
                &only_card.map_or("gpu".into(), clock),
                gpu,
                timer.gpu_self_time,
                timer.gpu_share,
                active,
            )
        });
        let name = printable(&timer.name) + timer.sampled_one_in.map_or("", |_| " *");
        let mut rows = Vec::from_iter(by_clock(name, [host, gpu]));
        if let Some(((_, first), change)) = rows.first_mut().zip(timer.memory_change) {
            let sign = ["-", "", "+"][(change.signum() + 1) as usize];
            first[MEMORY] = format!("{sign}{}", bytes(change.unsigned_abs() as f64));
        }

        let mut cards = Vec::from_iter(timer.devices.iter().map(|(id, &time)| (clock(id), time)));
        cards.retain(|(clock, _)| clock != "gpu" && only_card.is_none() && timer.gpu.is_some());
        cards.sort_by(|a, b| a.0.cmp(&b.0));
        for (clock, time) in cards {
            let mut cells = Cells::default();
            (cells[0], cells[2]) = (clock, duration(time.held));
            if let Some((all, share)) = timer.gpu_active.zip(timer.gpu_share) {
                let share = share * time.held / all.held;
                (cells[4], cells[5]) = (percent(share), active_share(time, share));
            }
            rows.push((String::new(), cells));
        }
        rows
    }

    fn run(&self) -> String {
        let memory =
            self.peak_host_memory.map(|peak| format!(", peak {} resident", bytes(peak as f64)));
        let host = printable(&self.host_name);
        format!("ran {} on {host}{}", duration(self.run_time), memory.unwrap_or_default())
    }
}

pub fn wrapped(text: &str) -> String {
    textwrap::fill(text, WIDTH)
}

/// The active time as a part of `share`, which is that of the held time. It is a range if much is unknown.
fn active_share(time: ActiveTime, share: f64) -> String {
    let [least, most] =
        [time.active, time.active + time.unknown].map(|own| own / time.held * share);
    match [percent(least), percent(most)] {
        [least, most] if least == most || time.unknown < time.held * NEGLIGIBLE => least,
        [_, most] => format!("{:.0}-{most}", least * 100.0),
    }
}

/// A row for each clock that has figures, with the name on the first.
pub fn by_clock<T>(mut name: String, clocks: [Option<T>; 2]) -> impl Iterator<Item = (String, T)> {
    clocks.into_iter().flatten().map(move |cells| (std::mem::take(&mut name), cells))
}

pub fn table(
    first_heading: &str,
    headings: &[&str],
    rows: impl Iterator<Item = (String, impl Into<Vec<String>>)>,
) -> String {
    let headings = Vec::from_iter(headings.iter().map(|&heading| heading.to_owned()));
    let (columns, rows) = (headings.len(), rows.map(|(name, cells)| (name, cells.into())));
    let rows: Vec<_> = [(first_heading.to_owned(), headings)].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        return "no span has closed yet".into();
    }
    let widest = |column: usize| rows.iter().map(|row| display_width(&row.1[column])).max();
    let widths: Vec<usize> = (0..columns).filter_map(widest).collect();
    let longest_name = rows.iter().map(|row| display_width(&row.0)).max().unwrap_or(0);
    let figures = widths.iter().sum::<usize>();
    let gap = if longest_name + figures + 2 * widths.len() <= WIDTH { 2 } else { 1 };
    let name_width = longest_name.min(WIDTH.saturating_sub(figures + gap * widths.len()));

    let line = |(name, cells): &(String, Vec<String>)| {
        // A name that does not fit gets lines of its own, since cut short it might match another.
        let start = match name_width.checked_sub(display_width(name)) {
            Some(padding) => format!("{name}{:padding$}", ""),
            None => format!("{}\n{:name_width$}", wrapped(name), ""),
        };
        let columns = cells.iter().zip(&widths);
        let line =
            columns.fold(start, |line, (cell, width)| format!("{line}{cell:>0$}", width + gap));
        line.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn cells(
    clock: &str,
    figures: Distribution,
    self_time: Option<f64>,
    share: Option<f64>,
    active: String,
) -> Cells {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    [
        clock.into(),
        figures.count.to_string(),
        duration(figures.total),
        or_dash(self_time.map(duration)),
        or_dash(share.map(percent)),
        active,
        duration(figures.mean),
        or_dash(figures.std_dev.map(duration)),
        duration(figures.min),
        duration(figures.median),
        duration(figures.p95),
        duration(figures.p99),
        duration(figures.max),
        String::new(),
    ]
}

fn transfers(timer: &TimerSummary) -> Option<String> {
    let [sent, received] =
        [timer.bytes_sent, timer.bytes_received].map(|count| bytes(count as f64));
    let speed = timer.bandwidth.map(|speed| format!(", {}/s", bytes(speed))).unwrap_or_default();
    (timer.bytes_sent > 0 || timer.bytes_received > 0)
        .then(|| format!("{}: sent {sent}, received {received}{speed}", printable(&timer.name)))
}

fn growth(timer: &TimerSummary) -> Option<String> {
    let (growth, name) = (timer.memory_growth?, printable(&timer.name));
    let [all, each] =
        [1, growth.spans.max(1)].map(|spans| bytes(growth.bytes as f64 / spans as f64));
    let spans = growth.spans;
    Some(format!(
        "{name}: memory keeps growing; its last {spans} spans left {all} allocated, {each} each"
    ))
}

fn device(device: &DeviceSummary, run_time: f64) -> String {
    let heat = device.temperature.map(|t| format!(": {}", temperatures(t)));
    let number = (device.id != Device::CPU_ID).then(|| format!(" (device {})", device.ordinal));
    let mut name =
        printable(&device.name) + &number.unwrap_or_default() + &heat.unwrap_or_default();
    if let Some(time) = device.active.filter(|_| run_time > 0.0) {
        let share = (time.held / run_time).min(1.0);
        let (held, active) = (percent(share), active_share(time, share));
        name += &format!("\n  held by spans for {held} of the run, and active for {active}");
    }
    let peaks = [
        (device.peak_allocated, "allocated"),
        (device.peak_reserved, "reserved"),
        (device.peak_used, "used on the device"),
    ];
    let peak = |(peak, kind): (Option<u64>, &str)| Some(format!("{} {kind}", bytes(peak? as f64)));
    let peaks: Vec<_> = peaks.into_iter().filter_map(peak).collect();
    if peaks.is_empty() { name } else { format!("{name}\n  peak {}", peaks.join(", ")) }
}

fn throughput(throughput: &Throughput) -> String {
    let mut parts = vec![match throughput.steps {
        0 => format!("{} items", throughput.items),
        steps => format!("{steps} steps"),
    }];
    parts.extend(throughput.epoch.map(|epoch| format!("epoch {epoch}")));
    parts.extend(throughput.steps_per_second.map(|steps| format!("{} steps/s", rate(steps))));
    parts.extend(throughput.items_per_second.map(|items| format!("{} items/s", rate(items))));
    parts.extend(throughput.recent_items_per_second.map(|items| format!("lately {}", rate(items))));
    parts.join(", ")
}
