//! Judges a job: the ranks within each stage, then the stages, and then the waiting that is left.

use std::collections::BTreeSet;

use super::lineup::{Lineup, Waits};
use super::phases::{columns, medians};
use super::stages::Stages;
use super::{BlindSpot, Gap, Imbalance, Straggler, Waiting};
use crate::analysis::collectives::{WaitHint, is_transfer};
use crate::analysis::noise::step_length;

#[derive(Default)]
pub struct Findings {
    pub stragglers: Vec<Straggler>,
    pub imbalance: Option<Imbalance>,
    pub waiting: Option<Waiting>,
    pub blind_spot: Option<BlindSpot>,
    pub ambiguity: Option<Gap>,
}

impl Findings {
    pub fn of(stages: Stages<'_>, declared: &[String]) -> Self {
        let ranks = stages.concat();
        let steps = medians(ranks.iter().map(|rank| step_length(&rank.summary)));
        let Some([step, _]) = steps.filter(|[step, _]| step.is_normal()) else {
            return Self { blind_spot: Some(BlindSpot::NoTimers), ..Self::default() };
        };
        let transfers =
            Vec::from_iter(columns(&ranks).into_keys().filter(|name| is_transfer(name)));
        let has_receives = transfers.iter().any(|name| WaitHint::of(name) != WaitHint::None);
        let waits = Waits { declared, is_pipeline: stages.len() > 1, has_receives };
        let lacks_transfers = waits.is_pipeline && transfers.is_empty() && declared.is_empty();
        let lineups = Vec::from_iter(stages.into_iter().map(|own| Lineup::new(own, step, &waits)));

        let (mut by_stage, mut in_doubt) = (Vec::new(), BTreeSet::new());
        for lineup in &lineups {
            match lineup.stragglers() {
                Ok(slow) => by_stage.extend((!slow.is_empty()).then_some((lineup, slow))),
                Err(phases) => in_doubt.extend(phases),
            }
        }
        // A slow rank holds up its whole pipeline. If the waits for it have no timers of their own, the
        // ranks of the other stages seem slow too, and no stage's work is known.
        if by_stage.len() > 1 && lacks_transfers {
            in_doubt.extend(by_stage.drain(..).flat_map(|(_, slow)| slow).map(|slow| slow.phase));
        }
        by_stage.sort_by(|a, b| b.1[0].cost.total_cmp(&a.1[0].cost));
        let mut waiting = match by_stage.first() {
            Some((lineup, slow)) => Waiting::of(lineup, slow),
            None => (lineups.iter().filter_map(|lineup| Waiting::of(lineup, &[])))
                .max_by(|a, b| a.seconds.total_cmp(&b.seconds)),
        };
        if let Some(waiting) = waiting.as_mut().filter(|_| lacks_transfers) {
            waiting.last_rank = None;
        }
        let mut stragglers = Vec::from_iter(by_stage.into_iter().flat_map(|(_, slow)| slow));
        stragglers.sort_by(|a, b| b.cost.total_cmp(&a.cost));

        let imbalance = match Imbalance::of(&lineups, &stragglers) {
            Ok(imbalance) => imbalance.filter(|_| !lacks_transfers),
            Err(phases) => {
                in_doubt.extend(
                    phases.into_iter().filter(|_| stragglers.is_empty() && !lacks_transfers),
                );
                None
            }
        };
        let ambiguity = (!in_doubt.is_empty()).then(|| Gap::Ambiguous(Vec::from_iter(in_doubt)));
        let blind_spot = lineups.into_iter().find_map(|lineup| lineup.blind_spot);
        let blind_spot = blind_spot.or(lacks_transfers.then_some(BlindSpot::NoTransfers));
        let has_no_answer = stragglers.is_empty() && imbalance.is_none() && ambiguity.is_none();
        Self {
            blind_spot: blind_spot.filter(|_| has_no_answer),
            stragglers,
            imbalance,
            waiting,
            ambiguity,
        }
    }
}
