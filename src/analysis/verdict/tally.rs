//! Adds up the time of each spot in one weighing, and scales up the adopted calls that were sampled.

use std::sync::Arc;

use foldhash::HashMap;

use super::evidence::{Evidence, Spent};
use super::lanes::Sample;
use super::path::{Side, Spot};

/// Which of a spot's sums some time belongs in.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Column {
    /// The index in `Spent::path`.
    pub path: usize,
    pub side: Side,
    /// The host's time passed while the GPU had a backlog.
    pub is_hidden: bool,
}

#[derive(Default)]
pub struct Tally {
    times: HashMap<(Spot, Column), f64>,
    waiting: HashMap<Spot, f64>,
}

impl Tally {
    pub fn add(&mut self, spot: Spot, column: Column, seconds: f64) {
        if seconds > 0.0 {
            *self.times.entry((spot, column)).or_default() += seconds;
        }
    }

    pub fn add_waiting(&mut self, spot: Spot, seconds: f64) {
        if seconds > 0.0 {
            *self.waiting.entry(spot).or_default() += seconds;
        }
    }

    /// The calls that were not sampled have passed for time of the span around them. Each sampled
    /// call takes its like back from there, as far as there is any.
    pub fn scale_samples(tallies: &mut [Self]) {
        let (mut wanted, mut there) = (HashMap::default(), HashMap::<_, f64>::default());
        for (&(spot, column), &seconds) in tallies.iter().flat_map(|tally| &tally.times) {
            match spot {
                Spot::Sampled(name, sample) => {
                    let from: &mut HashMap<_, f64> =
                        wanted.entry((Spot::around(sample), column)).or_default();
                    *from.entry(Spot::Timer(name)).or_default() += seconds * unsampled(sample);
                }
                _ => *there.entry((spot, column)).or_default() += seconds,
            }
        }
        for (around @ (_, column), takers) in wanted {
            let Some(&there) = there.get(&around) else { continue };
            let in_all: f64 = takers.values().sum();
            for tally in &mut *tallies {
                let Some(own) = tally.times.get_mut(&around) else { continue };
                let part = *own / there.max(in_all);
                *own = (*own - part * in_all).max(0.0);
                takers.iter().for_each(|(&spot, seconds)| tally.add(spot, column, seconds * part));
            }
        }
    }

    /// `names` is by name id.
    pub fn add_to(self, evidence: &mut Evidence, names: &[Arc<str>]) {
        for ((spot, Column { path, side, is_hidden }), seconds) in self.times {
            let spent = spent_in(evidence, spot, names);
            let sides = &mut spent.path[path];
            match side {
                Side::Gpu => sides.gpu += seconds,
                Side::Host => sides.host += seconds,
                Side::Paced(card) => {
                    sides.paced += seconds;
                    *spent.paced_on.entry(card).or_default() += seconds / 2.0;
                }
            }
            sides.hidden += if is_hidden { seconds } else { 0.0 };
        }
        for (spot, seconds) in self.waiting {
            spent_in(evidence, spot, names).waiting += seconds;
        }
    }
}

/// How many calls were not timed for each that was.
fn unsampled(sample: Sample) -> f64 {
    f64::from(sample.one_in.get() - 1)
}

fn spent_in<'a>(evidence: &'a mut Evidence, spot: Spot, names: &[Arc<str>]) -> &'a mut Spent {
    match spot {
        Spot::Timer(id) | Spot::Sampled(id, _) => {
            evidence.timers.entry(names[id.index()].to_string()).or_default()
        }
        Spot::BetweenSteps => &mut evidence.between_steps,
        Spot::OutsideSpans => &mut evidence.outside_spans,
    }
}
