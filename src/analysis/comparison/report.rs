//! A comparison as text.

use std::fmt;

use super::{Change, Comparison, TimerChange};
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
        let Some(slowdown) = self.slowdown() else {
            let why = if self.lacks_a_rate {
                "only one has completed steps"
            } else {
                "they have no timer in common"
            };
            return format!("The runs cannot be compared: {why}.");
        };
        let way = if slowdown > 0.0 { "longer" } else { "less" };
        let size = format!("{:.1}%", slowdown.abs() * 100.0);
        match self.step {
            Some(_) if self.is_step_beyond_noise => format!("A step takes {size} {way}."),
            Some(_) => "The time of a step has not changed beyond its noise.".into(),
            None if slowdown == 0.0 => {
                "No timer that both runs have is slower beyond its noise.".into()
            }
            None => format!("With no rate of steps to go by, the timers take {size} {way}."),
        }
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
