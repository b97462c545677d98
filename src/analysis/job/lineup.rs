//! The ranks that do the same work, with the figures on which they are compared.

use serde::Serialize;

use super::RankSummary;
use super::phases::{Measure, NOTABLE_SHARE, Phase, columns};
use crate::analysis::collectives::{WaitHint, is_transfer, mentions_input};
use crate::analysis::noise::steps;
use crate::base::names::STEP;

/// A wait that takes this much of every step, on every rank, has room for a straggler's delay.
const LONG_WAIT: f64 = 0.2;
/// Where ranks wait, the wait varies about as much as their work. It does not if it varies by less than
/// this fraction of that.
const STEADY_WAIT: f64 = 0.2;
/// A timer with fewer spans for each step, such as a barrier at the start, is not where steps wait.
const MOST_STEPS: f64 = 0.5;

/// Why a [`Job`](crate::Job) may have a straggler that its timers cannot show.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BlindSpot {
    /// No timer shows the ranks waiting for each other. They may wait inside this one, the longest, which
    /// then takes as long on a quick rank as on a slow one.
    HiddenWait(String),
    /// This wait takes a fifth of every step or more on all ranks, so slow work or a slow link may be
    /// inside it.
    LongWait(String),
    /// The job is a pipeline, and no timer is known to hold a stage's wait for its neighbours.
    NoTransfers,
    /// The ranks have no timer of work, or no time has passed.
    NoTimers,
}

/// What is known of a whole job's waits.
pub struct Waits<'a> {
    pub declared: &'a [String],
    pub is_pipeline: bool,
    /// With nobody to receive it, a `send` is ordinary output.
    pub has_receives: bool,
}

/// All of a job's ranks, or those of one pipeline stage.
pub struct Lineup<'a> {
    pub ranks: Vec<&'a RankSummary>,
    pub phases: Vec<Phase<'a>>,
    /// By rank index, the host time of the timers that are on the GPU.
    pub launches: Vec<f64>,
    /// That of the job's median rank.
    pub step: f64,
    pub is_stage: bool,
    pub blind_spot: Option<BlindSpot>,
}

impl<'a> Lineup<'a> {
    pub fn new(ranks: Vec<&'a RankSummary>, step: f64, waits: &Waits<'_>) -> Self {
        let mut columns = columns(&ranks);
        columns.remove(STEP);
        let phase = |name: &'a str, measure| Phase::new(name, &columns[name], &ranks, measure);
        let mut phases =
            Vec::from_iter(columns.keys().filter_map(|name| phase(name, Measure::Whole)));
        let on_gpu = |(index, rank): (usize, &&RankSummary)| -> f64 {
            phases.iter().filter(|p| p.is_gpu_time).map(|p| p.self_seconds(index, rank)).sum()
        };
        let on_gpu = Vec::from_iter(ranks.iter().enumerate().map(on_gpu));
        for phase in &mut phases {
            let overlap = |i: usize| phase.seconds(i).min(step) + on_gpu[i].min(step) - step;
            let overlapping =
                (0..ranks.len()).filter(|&i| overlap(i) > NOTABLE_SHARE * step).count();
            phase.overlaps_gpu = !phase.is_gpu_time && overlapping * 2 > ranks.len();
            phase.hint = WaitHint::of(phase.name);
            phase.is_declared = waits.declared.iter().any(|name| name == phase.name);
            if phase.is_declared
                || (waits.has_receives || waits.is_pipeline) && is_transfer(phase.name)
                || waits.is_pipeline && phase.is_wait()
            {
                phase.hint = WaitHint::Collective;
            }
        }
        let blind_spot = blind_spot(&phases, step, waits.is_pipeline);

        // A timer that holds both work and the wait for it is as long on all ranks, though its self time
        // or its host time may not be. Launches are often slow at no cost, so they count only if no wait
        // can show whether they hold anybody up.
        let range = |phase: &Phase<'_>| phase.most() - phase.least();
        let mut launches = vec![0.0; ranks.len()];
        for whole in &mut phases {
            let on_host = phase(whole.name, Measure::Launches).filter(|_| whole.is_gpu_time);
            for (index, sum) in launches.iter_mut().enumerate() {
                *sum += on_host.as_ref().map_or(0.0, |on_host| on_host.seconds(index));
            }
            let is_telling = |other: &Phase<'_>| {
                let is_late = |(index, rank): (usize, &&RankSummary)| {
                    let delay = other.excess(index, other.least(), step);
                    delay.is_some_and(|delay| !is_hidden_by_gpu(rank, other, delay))
                };
                range(other) > 2.0 * range(whole) && ranks.iter().enumerate().any(is_late)
            };
            let others =
                [phase(whole.name, Measure::SelfTime), on_host.filter(|_| blind_spot.is_some())];
            if let Some(other) = others.into_iter().flatten().find(is_telling) {
                *whole = other;
            }
        }
        if phases.iter().any(|phase| phase.measure == Measure::Launches) {
            // The other hosts then wait for their own GPUs, which wait for the slow rank's.
            let hosts = phases.iter_mut().filter(|p| p.overlaps_gpu && !p.is_partial);
            hosts
                .filter(|p| !mentions_input(p.name))
                .for_each(|wait| wait.hint = WaitHint::Collective);
        }
        Self { ranks, phases, launches, step, is_stage: waits.is_pipeline, blind_spot }
    }

    pub fn with_hint(&self, hint: WaitHint) -> impl Iterator<Item = &Phase<'a>> + Clone {
        self.phases.iter().filter(move |phase| phase.hint == hint)
    }
}

/// Slow launches cost nothing while the GPU has work.
fn is_hidden_by_gpu(rank: &RankSummary, phase: &Phase<'_>, delay: f64) -> bool {
    let timer = rank.summary.timer(phase.name).filter(|_| phase.measure == Measure::Launches);
    let time = timer.filter(|timer| timer.skipped == 0).and_then(|timer| timer.gpu_active);
    time.is_some_and(|time| (time.held - time.active) / steps(&rank.summary) < delay / 2.0)
}

fn blind_spot(phases: &[Phase<'_>], step: f64, is_stage: bool) -> Option<BlindSpot> {
    // A `sync` on the host may be a wait for that rank's own GPU.
    let has_gpu = phases.iter().any(|phase| phase.is_gpu_time);
    let (waits, work): (Vec<_>, Vec<_>) = phases.iter().partition(|phase| {
        phase.hint == WaitHint::Collective || phase.is_wait() && phase.is_gpu_time == has_gpu
    });
    // A stage also waits while its pipeline fills and drains.
    if let Some(long) = waits.iter().find(|wait| !is_stage && wait.floor >= LONG_WAIT * step) {
        return Some(BlindSpot::LongWait(long.name.into()));
    }
    let size = |phase: &Phase<'_>| (!phase.is_wait(), phase.is_gpu_time, phase.lower_median);
    let Some(longest) = work.into_iter().reduce(|a, b| if size(b) > size(a) { b } else { a })
    else {
        return Some(BlindSpot::NoTimers);
    };
    // One name's spans may differ in size without any step differing from the next.
    let work_error = longest.usual_error / longest.calls.max(1.0).sqrt();
    let is_seen = waits.iter().any(|wait| {
        wait.calls >= MOST_STEPS && wait.usual_error + 1e-6 * step >= STEADY_WAIT * work_error
    });
    (!is_seen).then(|| BlindSpot::HiddenWait(longest.name.into()))
}
