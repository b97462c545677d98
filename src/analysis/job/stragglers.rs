//! Finds the ranks that the others wait for. `Straggler`'s documentation has the method.
//!
//! Steps are equally long on all ranks, so a rank that spends longer in one phase spends less in
//! another: one of the two is work and the other a wait. The figures alone do not say which. That
//! is decided by the phases' names and by which ranks are the fewer, or else left open.

use std::collections::BTreeSet;

use serde::Serialize;

use super::RankSummary;
use super::lineup::Lineup;
use super::phases::{Phase, SMALLEST_SHARE, medians};
use crate::analysis::DeviceSummary;
use crate::analysis::collectives::WaitHint;
use crate::analysis::noise::step_length;

/// A phase inside another explains it if it has this much of its delay.
const EXPLAINS: f64 = 0.8;
/// Another phase mirrors a delay if it differs the other way by this much of it.
const MIRRORS: f64 = 0.5;

/// A rank that holds up its [`Job`](crate::Job). Times are seconds for each step, or for the whole
/// run if it has no steps.
///
/// # Method
///
/// Ranks are compared with those of their own [pipeline stage](crate::Job::stages), if there are stages.
/// For each timer we take each rank's time for each step: on the GPU if most ranks have that,
/// without its longest span, which is often a warm-up, and 0 if the rank lacks the timer. A rank
/// stands out if it exceeds the median rank by 5% of a step, by 4 standard deviations among the
/// ranks, and by 4 standard errors of its own. Rare stalls have a large error, so they also count
/// if too many fell to one rank for chance: about five in a job of 8 ranks. Of several phases with
/// the same delay, a GPU phase goes before a host one, and then the shortest.
///
/// A timer that holds both work and the wait for that work is as long on all ranks. Its self time is
/// compared if that differs, as it does when the collective has a timer inside it. Failing that its host
/// time is, if no timer shows the waiting and the rank's GPU is not known to have been active meanwhile.
///
/// Steps are equally long on all ranks, so one that spends longer in one phase spends less in
/// another. The figures cannot say which of the two is the wait. Names and numbers decide:
///
/// | The rank stands out in | The others spend that time in | It is |
/// |---|---|---|
/// | A collective | Anything else | Waiting, and the ranks that are slow beside it are named, however many |
/// | Another timer | A collective | Named |
/// | A timer with an ordinary name | One whose name suggests a wait, or no timer | Named |
/// | A timer | One with as telling a name | Named if a quarter of the ranks or fewer stand out, and its times vary no more than the others' wait |
/// | Anything else | | Not named: the report gives both phases, as `Gap::Ambiguous` |
///
/// A *collective* is a timer that you declare with `waiting_phase`, or whose name, however spelt,
/// has all-reduce, all-gather, reduce-scatter or all-to-all in it. Broadcast, barrier and recv
/// count only as the last word or before what is sent, as in `broadcast_weights` and unlike
/// `broadcast_matmul`. Words that start with sync, wait, nccl, gather, exchange, recv or communic
/// *suggest* a wait. A send counts as a collective in a job that also receives, and in a pipeline so do
/// the names that suggest a wait. A delay that leaves the others no room to have waited, as on a
/// background thread, is no straggler.
///
/// `job.waiting` has the time that ranks wait beyond the wait's shortest span, and how much of it
/// neither a straggler nor varying work explains. A rank's single longest wait counts from a quarter of
/// the job's time. "No rank stands out" is printed only if the unexplained part is under a tenth of a step,
/// and the job has no [`BlindSpot`](crate::BlindSpot).
///
/// # Limits
///
/// - Ranks that do different work under the same names. [Declare them](crate::Merger::stage) as stages.
/// - An undeclared wait in a timer with an ordinary name, if three quarters of the ranks are slow:
///   the rest can then be blamed for waiting.
/// - Time outside any timer, and a phase with only a few spans: the waiting is reported as
///   unexplained.
/// - Slowness inside the collective itself. If a step has several under one name, waiting that all
///   ranks have alike is taken for transfer.
/// - A rank that turned slow lately, in a long run. `reset()` after each report, or use the
///   Prometheus rules.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Straggler {
    /// Its number in the job.
    pub rank: u32,
    /// The timer that it loses most time in; of nested ones, the innermost.
    pub phase: String,
    /// Whether the times are the GPU's, and not the host's.
    pub is_gpu_time: bool,
    /// Its time in that phase.
    pub seconds: f64,
    /// The median rank's or, if most ranks are slow, that of the ranks which wait for them.
    pub typical: f64,
    /// The difference between the two, as a fraction of a step.
    pub score: f64,
    /// Other timers that it is slow in, as far as the others' waiting shows that they add to the delay.
    pub other_phases: Vec<String>,
    /// Its delay in all those timers, as a fraction of a step.
    pub cost: f64,
    /// Its machine.
    pub host_name: String,
    /// Its GPUs, with their temperatures and throttling.
    pub devices: Vec<DeviceSummary>,
}

/// One rank's time in a phase, beyond what is typical.
#[derive(Clone, Copy)]
struct Delay<'a> {
    phase: &'a Phase<'a>,
    typical: f64,
    seconds: f64,
}

/// What a rank that stands out is doing.
enum Role<'a> {
    Slow(Delay<'a>),
    /// It is quicker than most, and waits for them.
    Waiting,
    /// It is slow in the first phase and the others wait in the second, or the other way round.
    Either(&'a str, &'a str),
}

impl<'a> Lineup<'a> {
    /// The worst comes first. The error has the phases in which ranks differ, if nothing says which of
    /// them is the wait.
    pub fn stragglers(&'a self) -> Result<Vec<Straggler>, Vec<String>> {
        let work = || self.phases.iter().map(|phase| (phase, phase.lower_median));
        let delays = Vec::from_iter((0..self.ranks.len()).map(|index| self.delays(index, work())));
        let standing_out = delays.iter().filter(|delays| !delays.is_empty()).count();
        let (mut slow, mut waiting, mut in_doubt) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (index, delays) in delays.iter().enumerate() {
            match self.role(index, delays, standing_out) {
                Some(Role::Slow(delay)) => slow.push((index, delay)),
                Some(Role::Waiting) => waiting.push(index),
                Some(Role::Either(own, other)) => in_doubt.extend([own, other]),
                None => {}
            }
        }
        if !waiting.is_empty() {
            slow.extend(self.slow_beside(&waiting, &slow));
        } else if slow.len() * 2 > self.ranks.len() {
            in_doubt.extend(slow.iter().map(|(_, delay)| delay.phase.name));
        }
        if slow.is_empty() && in_doubt.is_empty() {
            in_doubt.extend(self.phases_with_quick_ranks());
        }
        if !in_doubt.is_empty() && (slow.is_empty() || standing_out * 2 > self.ranks.len()) {
            return Err(in_doubt.into_iter().map(String::from).collect());
        }
        let mut stragglers =
            Vec::from_iter(slow.into_iter().map(|(i, delay)| self.straggler(i, delay)));
        stragglers.sort_by(|a, b| b.cost.total_cmp(&a.cost));
        Ok(stragglers)
    }

    /// The rank's delays in those of `phases` where it has any, each phase with its typical time.
    fn delays(
        &self,
        index: usize,
        phases: impl Iterator<Item = (&'a Phase<'a>, f64)>,
    ) -> Vec<Delay<'a>> {
        let delay = |(phase, typical): (&'a Phase<'a>, f64)| {
            Some(Delay { phase, typical, seconds: phase.excess(index, typical, self.step)? })
        };
        phases.filter_map(delay).collect()
    }

    /// A host that spends `seconds` more on launches than another waits that much less for its GPU, and no
    /// rank is held up by either.
    fn is_offset_by_launches(&self, phase: &Phase<'_>, seconds: f64) -> bool {
        let pick =
            |pick: fn(f64, f64) -> f64| self.launches.iter().copied().reduce(pick).unwrap_or(0.0);
        phase.overlaps_gpu && pick(f64::max) - pick(f64::min) >= MIRRORS * seconds
    }

    fn role(&'a self, index: usize, delays: &[Delay<'a>], standing_out: usize) -> Option<Role<'a>> {
        let worst = delays.iter().map(|delay| delay.seconds).reduce(f64::max)?;
        let main = || delays.iter().filter(|delay| delay.seconds >= MIRRORS * worst);
        let mirrors = self.phases.iter().filter(|phase| phase.shortfall(index) >= MIRRORS * worst);
        let mirror = mirrors.max_by_key(|phase| (phase.hint, phase.is_declared));
        let others_wait = mirror.is_some_and(|mirror| mirror.hint == WaitHint::Collective);

        if let Some(wait) = main().find(|delay| delay.phase.hint == WaitHint::Collective) {
            return Some(match mirror.filter(|_| others_wait && !wait.phase.is_declared) {
                // A slow rank's own pipeline waits for it in transfers, and the others in collectives.
                _ if self.is_stage => Role::Waiting,
                Some(mirror) if mirror.is_declared => Role::Slow(*wait),
                Some(mirror) => Role::Either(wait.phase.name, mirror.name),
                None => Role::Waiting,
            });
        }
        // A slow GPU makes its host slow too, in a timer that is often named for that wait.
        let plain = innermost(main().filter(|delay| delay.phase.hint == WaitHint::None));
        let delay = plain.or_else(|| innermost(main()))?;
        let are_few =
            standing_out * 4 <= self.ranks.len() || standing_out == 1 && self.ranks.len() > 2;
        let Some(mirror) = mirror else {
            return match delay.phase.hint {
                _ if self.is_offset_by_launches(delay.phase, delay.seconds) => None,
                WaitHint::None => self.may_be_waited_for(index, delay).then_some(Role::Slow(delay)),
                _ => (self.step_excess(index) >= MIRRORS * worst).then_some(Role::Slow(delay)),
            };
        };
        // A wait varies as much as the work that it waits for, and as the waiter's own work besides.
        let error = delay.phase.times[index].map_or(0.0, |time| time.error);
        let could_be_awaited = error <= 1.2 * mirror.usual_error + 1e-4 * self.step;
        let is_slow = mirror.hint > delay.phase.hint
            || mirror.hint == delay.phase.hint && are_few && could_be_awaited;
        Some(if is_slow { Role::Slow(delay) } else { Role::Either(delay.phase.name, mirror.name) })
    }

    /// The phases in which a few ranks spend far less than most, with steps as long. Either most are
    /// slow there and those few wait outside any timer, or the other way round.
    fn phases_with_quick_ranks(&'a self) -> impl Iterator<Item = &'a str> {
        let is_quick = |phase: &Phase<'_>, index: usize| {
            phase.is_far_below(index, self.step)
                && !self.is_offset_by_launches(phase, phase.shortfall(index))
                && self.step_excess(index) > -phase.shortfall(index) * MIRRORS
        };
        let work = self.with_hint(WaitHint::None);
        let odd =
            work.filter(move |phase| (0..self.ranks.len()).any(|index| is_quick(phase, index)));
        odd.map(|phase| phase.name)
    }

    fn step_excess(&self, index: usize) -> f64 {
        step_length(&self.ranks[index].summary) - self.step
    }

    /// For a delay that no timer mirrors. Work on a background thread, or in timers that only some
    /// ranks have inside a common one, costs the other ranks nothing.
    fn may_be_waited_for(&self, index: usize, delay: Delay<'_>) -> bool {
        let waits = || self.with_hint(WaitHint::Collective);
        let timed: f64 = self.phases.iter().map(|phase| phase.upper_median).sum();
        let least = (SMALLEST_SHARE * self.step).max(delay.seconds / 4.0);
        let is_partly_mirrored = waits().any(|wait| wait.shortfall(index) >= least);
        let fits_between_timers = self.step - timed >= EXPLAINS * delay.seconds;
        is_partly_mirrored
            || fits_between_timers
            || self.step_excess(index) >= MIRRORS * delay.seconds
            || !delay.phase.is_partial && waits().next().is_none()
    }

    /// The further ranks that are slow beside those which are `waiting`, and not beside the median.
    fn slow_beside(
        &'a self,
        waiting: &[usize],
        known: &[(usize, Delay<'a>)],
    ) -> Vec<(usize, Delay<'a>)> {
        let typical = |phase: &'a Phase<'a>| {
            let times = waiting.iter().filter_map(|&index| Some(phase.times[index]?.seconds));
            Some((phase, medians(times)?[1]))
        };
        let (waits, work): (Vec<_>, Vec<_>) = (self.phases.iter().filter_map(typical))
            .partition(|(phase, _)| phase.hint == WaitHint::Collective);
        let waited: f64 = waits.iter().map(|&(_, typical)| typical).sum();
        let slow = |index: usize| {
            let own: f64 = waits.iter().map(|(wait, _)| wait.seconds(index)).sum();
            let delay = innermost(self.delays(index, work.iter().copied()).iter())?;
            (waited - own >= MIRRORS * delay.seconds).then_some((index, delay))
        };
        let is_new = |index: &usize| {
            waiting.binary_search(index).is_err()
                && known.binary_search_by_key(index, |k| k.0).is_err()
        };
        (0..self.ranks.len()).filter(is_new).filter_map(slow).collect()
    }

    fn straggler(
        &'a self,
        index: usize,
        Delay { phase, typical, seconds }: Delay<'_>,
    ) -> Straggler {
        // A timer around the slow one, or inside it, has the same delay again. So others count only
        // while the sum fits in the time by which this rank waits less.
        let lateness: f64 = self.with_hint(WaitHint::Collective).map(|w| w.shortfall(index)).sum();
        let others = self.with_hint(WaitHint::None).filter(|other| other.name != phase.name);
        let (mut other_phases, mut sum) = (Vec::new(), seconds);
        for other in self.delays(index, others.map(|other| (other, other.lower_median))) {
            if sum + EXPLAINS * other.seconds <= lateness {
                other_phases.push(other.phase.name.into());
                sum += other.seconds;
            }
        }
        let RankSummary { rank, summary } = self.ranks[index];
        Straggler {
            rank: *rank,
            phase: phase.name.into(),
            is_gpu_time: phase.is_gpu_time,
            seconds: typical + seconds,
            typical,
            score: seconds / self.step,
            other_phases,
            cost: sum / self.step,
            host_name: summary.host_name.clone(),
            devices: summary.devices.clone(),
        }
    }
}

/// Statistics do not say what is nested, but a phase is shorter than one around it. And where a
/// GPU is slow, its host is too, wherever it waits for that GPU.
fn innermost<'a: 'b, 'b>(delays: impl Iterator<Item = &'b Delay<'a>> + Clone) -> Option<Delay<'a>> {
    let worst = delays.clone().map(|delay| delay.seconds).fold(0.0, f64::max);
    let order = |a: &&Delay<'_>, b: &&Delay<'_>| {
        b.phase.is_gpu_time.cmp(&a.phase.is_gpu_time).then(a.typical.total_cmp(&b.typical))
    };
    delays.filter(|delay| delay.seconds >= EXPLAINS * worst).min_by(order).copied()
}
