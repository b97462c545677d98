//! A job as text.

use std::collections::BTreeSet;
use std::fmt;

use super::gap::{listed, ranges};
use super::phases::NOTABLE_SHARE;
use super::{BlindSpot, Gap, Imbalance, Job, Spread, Straggler, Waiting};
use crate::analysis::DeviceSummary;
use crate::analysis::table::{by_clock, table, wrapped};
use crate::analysis::text::{duration, percent, rate, temperatures};
use crate::base::printable;

const HEADINGS: [&str; 8] = ["clock", "ranks", "mean", "min", "rank", "median", "max", "rank"];
/// Of the gaps and of the stragglers.
const SHOWN: usize = 20;
/// Of a group of stragglers, the worst few have their cards listed.
const RANKS_WITH_CARDS: usize = 4;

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
        if !self.stages.is_empty() {
            let stages =
                Vec::from_iter(self.stages.iter().map(|ranks| listed_ranks(ranks.clone())));
            let shown = Vec::from_iter(lines(&stages)).join("; ");
            notes.push(format!("{} pipeline stages: {shown}", stages.len()));
        }
        // Those of the whole job first, since the list is cut short.
        let mut gaps = Vec::from_iter(&self.gaps);
        gaps.sort_by_key(|gap| !matches!(gap, Gap::WorldSizes(_) | Gap::MissingRanks(_)));
        let ambiguity = gaps.pop_if(|gap| matches!(gap, Gap::Ambiguous(_)));
        notes.extend(lines(&gaps));
        let verdict = match self.ranks.len() {
            0 | 1 => "There are too few ranks to compare.".into(),
            _ => self.verdict(ambiguity).join("\n"),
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
    fn verdict(&self, ambiguity: Option<&Gap>) -> Vec<String> {
        let groups = Vec::from_iter(self.groups().iter().map(|group| describe(group)));
        let mut verdict = Vec::from_iter(lines(&groups));
        verdict.extend(self.imbalance.as_ref().map(|imbalance| self.describe_stages(imbalance)));
        let nobody = if verdict.is_empty() { "No rank" } else { "No other rank" };
        verdict.extend(ambiguity.map(|why| format!("{nobody} is named, since {why}.")));
        verdict.extend(
            self.blind_spot
                .as_ref()
                .map(|why| format!("Cannot tell whether a rank is slow: {why}.")),
        );
        let has_a_loss = |waiting: &Waiting| {
            waiting.varying >= NOTABLE_SHARE * waiting.step || waiting.is_unexplained()
        };
        if verdict.is_empty() && !self.waiting.as_ref().is_some_and(has_a_loss) {
            verdict.push(match self.gaps.iter().any(|gap| matches!(gap, Gap::MissingRanks(_))) {
                true => "Of the ranks that are there, none stands out.".into(),
                false => "No rank stands out.".into(),
            });
        }
        verdict.extend(self.waiting.as_ref().map(|waiting| self.explain(waiting)));
        verdict
    }

    /// The stragglers that are slow in the same phase, against the same usual time.
    fn groups(&self) -> Vec<Vec<&Straggler>> {
        let mut groups: Vec<Vec<&Straggler>> = Vec::new();
        for slow in &self.stragglers {
            let is_alike = |other: &Straggler| {
                (&other.phase, other.is_gpu_time) == (&slow.phase, slow.is_gpu_time)
                    && (other.typical - slow.typical).abs() <= (slow.seconds - slow.typical) / 4.0
            };
            match groups.iter_mut().find(|group| is_alike(group[0])) {
                Some(group) => group.push(slow),
                None => groups.push(vec![slow]),
            }
        }
        groups
    }

    fn describe_stages(&self, imbalance: &Imbalance) -> String {
        let Imbalance { stages, phases, seconds, typical, score } = imbalance;
        let ranks =
            Vec::from_iter(stages.iter().filter_map(|&s| self.stages.get(s)).flatten().copied());
        let doubt = match ranks.len() == stages.len() {
            true => " With one rank in a stage, a slow card looks the same as more work.",
            false => "",
        };
        let numbers = Vec::from_iter(stages.iter().map(usize::to_string)).join(", ");
        let ranks = listed_ranks(ranks);
        let subject = match stages[..] {
            [only] if only + 1 == self.stages.len() => {
                format!("Stage {only}, the last ({ranks}), is")
            }
            [only] => format!("Stage {only} ({ranks}) is"),
            _ => format!("Stages {numbers} ({ranks}) are"),
        };
        format!(
            "{subject} slow in {}: {} of work in a step against the usual stage's {}. An even split would \
             save about {} of the job's time.{doubt}",
            quoted(phases),
            duration(*seconds),
            duration(*typical),
            percent(*score),
        )
    }

    fn explain(&self, waiting: &Waiting) -> String {
        let Waiting { phases, seconds, varying, varying_phases, unexplained, step, last_rank } =
            waiting;
        let amount = |seconds: f64| {
            format!("{} ({} of the job's time)", duration(seconds), percent(seconds / step))
        };
        let place = match phases[..] {
            [] => "outside any timer".into(),
            _ => format!("in {}", quoted(phases)),
        };
        let slow = Vec::from_iter(self.stragglers.iter().map(|slow| slow.rank));
        let suspect = last_rank.filter(|rank| !slow.contains(rank));
        let advice = match suspect {
            Some(rank) => format!(
                " Rank {rank} waits least, so look at its time outside any timer, and at its longest spans."
            ),
            None if *varying > 0.0 => String::new(),
            None => {
                " A different rank may be last in each step, or the wait itself may vary.".into()
            }
        };
        let waits = format!("wait up to {} {place}", amount(*seconds));
        let mut text = match slow[..] {
            [] if *varying == 0.0 && waiting.is_unexplained() => {
                return format!("Ranks {waits}, which is not explained.{advice}");
            }
            [] => format!("Ranks {waits}."),
            _ => format!("The others {waits}, for {}.", listed_ranks(slow)),
        };
        if *varying > 0.0 {
            text += &format!(
                " About {} comes from work that varies by step, and not from any one rank: {} {} longer on a \
                 different rank each time, as with sequences of uneven length.",
                amount(*varying),
                quoted(varying_phases),
                if varying_phases.len() == 1 { "takes" } else { "take" },
            );
        }
        if waiting.is_unexplained() {
            text += &format!(" Of the waiting, {} is not explained.{advice}", amount(*unexplained));
        }
        text
    }
}

impl Waiting {
    fn is_unexplained(&self) -> bool {
        self.unexplained >= NOTABLE_SHARE * self.step
    }
}

fn quoted(names: &[String]) -> String {
    format!("`{}`", printable(&names.join("`, `")))
}

fn listed_ranks(ranks: Vec<u32>) -> String {
    listed(&ranges(BTreeSet::from_iter(ranks).into_iter()))
}

/// One or more ranks that are slow alike, the worst first.
fn describe(group: &[&Straggler]) -> String {
    let worst = group[0];
    let hosts = BTreeSet::from_iter(group.iter().map(|slow| &slow.host_name));
    let machines = match hosts.len() {
        1 => printable(&worst.host_name).to_string(),
        several => format!("{several} machines"),
    };
    let [least, most] = [f64::min, f64::max]
        .map(|pick| duration(group.iter().map(|slow| slow.seconds).fold(worst.seconds, pick)));
    let mut text = format!(
        "R{} on {machines} {} slow in `{}`: {} of {} time against the usual {}, which costs {} of the job's time.",
        &listed_ranks(group.iter().map(|slow| slow.rank).collect())[1..],
        if group.len() == 1 { "is" } else { "are" },
        printable(&worst.phase),
        if least == most { most } else { format!("{least} to {most}") },
        if worst.is_gpu_time { "GPU" } else { "host" },
        duration(worst.typical),
        percent(worst.score),
    );
    if !worst.other_phases.is_empty() {
        let (others, cost) = (quoted(&worst.other_phases), percent(worst.cost));
        text += &format!(" With its delay in {others}, rank {} costs {cost}.", worst.rank);
    }
    for slow in group.iter().take(RANKS_WITH_CARDS) {
        let whose = if group.len() == 1 { String::new() } else { format!("rank {}: ", slow.rank) };
        for device in &slow.devices {
            text += &format!("\n  {whose}{}", printable(&condition(device)));
        }
    }
    text
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&describe(&[self]))
    }
}

impl fmt::Display for BlindSpot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&match self {
            Self::HiddenWait(phase) => format!(
                "no timer shows the ranks waiting for each other, and a wait inside `{phase}` would make \
                 their times equal; give the collective a timer of its own, or declare its timer a waiting \
                 phase"
            ),
            Self::LongWait(phase) => format!(
                "`{phase}` is long on every rank, and slow work or a slow link inside it would delay all \
                 alike; time any work in it apart from the collective"
            ),
            Self::NoTransfers => "no timer shows the stages waiting for each other; give their sends \
                                  and receives timers, or declare those as waiting phases"
                .into(),
            Self::NoTimers => "the ranks have no timers of their work".into(),
        }))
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
