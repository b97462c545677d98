//! A comparison as text.

use std::fmt;

use super::{Change, Comparison, Slowdown, TimerChange};
use crate::analysis::table::{table, wrapped};
use crate::analysis::text::{bytes, duration, rate};
use crate::base::printable;

fn signed(fraction: f64) -> String {
    format!("{:+.1}%", fraction * 100.0)
}

fn line(label: &str, change: Option<Change>, unit: fn(f64) -> String) -> Option<String> {
    let change = change?;
    let growth = change.growth().map(|growth| format!(" ({})", signed(growth))).unwrap_or_default();
    Some(format!("{label}: {} to {}{growth}", unit(change.old), unit(change.new)))
}

fn row(TimerChange { name, is_gpu_time, seconds, share }: &TimerChange) -> (String, [String; 5]) {
    let [old, new] =
        [seconds.old, seconds.new].map(|s| if s > 0.0 { duration(s) } else { "-".into() });
    let growth = seconds.growth().map_or("new".into(), signed);
    (
        printable(name),
        [if *is_gpu_time { "gpu" } else { "host" }.into(), old, new, growth, signed(*share)],
    )
}

impl Comparison {
    fn conclusion(&self) -> String {
        let Some(Slowdown { estimate, least, most }) = self.judged else {
            let why = match (self.lacks_a_rate, self.timers_in_common) {
                (true, _) => "one has completed no step after its warm-up",
                (false, 0) => "they have no timer in common",
                (false, _) => "no timer has been called three times in both",
            };
            return format!("The runs cannot be compared: {why}.");
        };
        let subject = match (self.step.is_some(), self.is_per_item) {
            (true, true) => "The time for an item",
            (true, false) => "The time of a step",
            (false, true) => "With no steps to go by, the timers' time for an item",
            (false, false) => "With no steps to go by, the timers' time for a call",
        };
        let interval = match most.is_finite() {
            true => format!("95% confidence interval: {} to {}", signed(least), signed(most)),
            false => "from too few steps to know the noise".into(),
        };
        wrapped(&format!("{subject} has changed by {} ({interval}).", signed(estimate)))
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, whole) =
            if self.is_per_step { ("step", "of a step") } else { ("call", "of all") };
        let timers = match self.timers[..] {
            [] => "No timer has changed beyond its noise.".into(),
            _ => format!(
                "Time for each {unit}, where it changed beyond its noise:\n{}",
                table(
                    "timer",
                    &["clock", "old", "new", "change", whole],
                    self.timers.iter().map(row)
                )
            ),
        };
        let figures = [
            line("step", self.step, duration),
            line("items/s", self.items_per_second, rate),
            line("peak resident memory", self.peak_host_memory, bytes),
            line("peak GPU memory allocated", self.peak_allocated, bytes),
            line("peak GPU memory reserved", self.peak_reserved, bytes),
            line("peak GPU memory used on the device", self.peak_used, bytes),
        ];
        let verdicts = [("Old", &self.old_verdict), ("New", &self.new_verdict)]
            .map(|(run, verdict)| Some(format!("{run}: {}", verdict.as_ref()?.headline())));
        let mut parts = vec![timers];
        for lines in [&figures[..], &verdicts] {
            let lines = Vec::from_iter(lines.iter().flatten().map(|line| wrapped(line)));
            parts.extend((!lines.is_empty()).then(|| lines.join("\n")));
        }
        parts.push(self.conclusion());
        f.write_str(&parts.join("\n\n"))
    }
}
