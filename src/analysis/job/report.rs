//! A job as text.

use std::collections::BTreeSet;
use std::fmt;

use super::gap::{listed, ranges};
use super::{Gap, Job, Spread, Straggler, Waiting};
use crate::analysis::DeviceSummary;
use crate::analysis::table::{by_clock, table, wrapped};
use crate::analysis::text::{duration, percent, rate, temperatures};
use crate::base::printable;

const HEADINGS: [&str; 8] = ["clock", "ranks", "mean", "min", "rank", "median", "max", "rank"];
/// Of the gaps and of the stragglers.
const SHOWN: usize = 20;
/// Less waiting than this, as a fraction of a step, is what any job's noise gives.
const NOTABLE: f64 = 0.1;

fn cells(clock: &str, totals: &Spread) -> [String; HEADINGS.len()] {
    [
        clock.into(),
        totals.ranks.to_string(),
        duration(totals.mean),
        duration(totals.min),
        totals.min_rank.to_string(),
        duration(totals.quantile(0.5)),
        duration(totals.max),
        totals.max_rank.to_string(),
    ]
}

fn lines(items: &[impl ToString]) -> impl Iterator<Item = String> {
    let more = (items.len() > SHOWN).then(|| format!("and {} more", items.len() - SHOWN));
    items.iter().take(SHOWN).map(ToString::to_string).chain(more)
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.timers.iter().flat_map(|timer| {
            let clocks = [("host", &timer.host), ("gpu", &timer.gpu)];
            by_clock(
                printable(&timer.name),
                clocks.map(|(c, totals)| Some(cells(c, totals.as_ref()?))),
            )
        });
        let speed = self.items_per_second.map(|items| format!(", {} items/s in all", rate(items)));
        let mut notes =
            vec![format!("totals of {} ranks{}", self.ranks.len(), speed.unwrap_or_default())];
        // Those of the whole job first, since the list is cut short.
        let mut gaps = Vec::from_iter(&self.gaps);
        gaps.sort_by_key(|gap| !matches!(gap, Gap::WorldSizes(_) | Gap::MissingRanks(_)));
        let ambiguity = gaps.pop_if(|gap| matches!(gap, Gap::Ambiguous(_)));
        notes.extend(lines(&gaps));
        let mut verdict = lines(&self.stragglers).collect::<Vec<_>>();
        verdict.extend(ambiguity.map(|why| format!("No rank is named, since {why}.")));
        verdict.extend(self.waiting.as_ref().map(|waiting| self.explain(waiting)));
        let verdict = match self.ranks.len() {
            0 | 1 => "There are too few ranks to compare.".into(),
            _ if verdict.is_empty() => "No rank stands out.".into(),
            _ => verdict.join("\n"),
        };
        write!(
            f,
            "{}\n\n{}\n\n{}",
            table("timer", &HEADINGS, rows),
            wrapped(&notes.join("\n")),
            wrapped(&verdict)
        )
    }
}

impl Job {
    fn explain(&self, waiting: &Waiting) -> String {
        let Waiting { phases, seconds, unexplained, step, last_rank } = waiting;
        let amount = |seconds: f64| {
            format!("{} ({} of the job's time)", duration(seconds), percent(seconds / step))
        };
        let place = match phases[..] {
            [] => "outside any timer".into(),
            _ => format!("in `{}`", printable(&phases.join("`, `"))),
        };
        let slow = BTreeSet::from_iter(self.stragglers.iter().map(|slow| slow.rank));
        let is_notable = *unexplained >= NOTABLE * step;
        let suspect = last_rank.filter(|rank| !slow.contains(rank));
        let advice = match suspect {
            Some(rank) => format!(
                "Rank {rank} waits least, so look at its time outside any timer, and at its longest spans"
            ),
            None => "A different rank may be last in each step, or the wait itself may vary".into(),
        };
        let waits = format!("wait up to {} {place}", amount(*seconds));
        if !slow.is_empty() {
            let rest = is_notable
                .then(|| format!(" Of that, {} is not explained. {advice}.", amount(*unexplained)));
            format!(
                "The others {waits}, for {}.{}",
                listed(&ranges(slow.into_iter())),
                rest.unwrap_or_default()
            )
        } else if is_notable || suspect.is_some() {
            format!("Ranks {waits}, which is not explained. {advice}.")
        } else if self.gaps.iter().any(|gap| matches!(gap, Gap::Ambiguous(_))) {
            format!("Ranks {waits}.")
        } else {
            format!("No rank stands out. They {waits}.")
        }
    }
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Rank {} on {} is slow in `{}`: {} of {} time against the usual {}, which costs {} of the job's time.",
            self.rank,
            printable(&self.host_name),
            printable(&self.phase),
            duration(self.seconds),
            if self.is_gpu_time { "GPU" } else { "host" },
            duration(self.typical),
            percent(self.score),
        )?;
        self.devices
            .iter()
            .try_for_each(|device| write!(f, "\n  {}", printable(&condition(device))))
    }
}

fn condition(device: &DeviceSummary) -> String {
    let mut parts = vec![format!("{} (device {}, {})", device.name, device.ordinal, device.id)];
    parts.extend(device.temperature.map(temperatures));
    if let Some(reasons) = &device.throttled {
        parts.extend(reasons.is_empty().then(|| "not throttled".into()));
        parts.extend(
            reasons
                .iter()
                .map(|(why, share)| format!("throttled by {why} {} of the time", percent(*share))),
        );
    }
    parts.join(", ")
}
