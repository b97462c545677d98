//! Works out which pieces of a lane were spent waiting for another lane.
//!
//! We see no synchronise, stream wait or channel, only their effect: a piece that waits ends a
//! steady time after the edge that releases it, whereas one that works has a steady length of its
//! own. So like pieces are compared across steps. What that cannot settle is marked as doubtful.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::lanes::{Edge, Lanes, PLACEMENT_ERROR};
use super::records::Lane;
use crate::analysis::names::NameId;

/// A shorter piece is not worth the search.
const SHORTEST_PIECE: f64 = 2.0 * PLACEMENT_ERROR;
/// For each piece we look at this many of the latest edges, and keep so many of each lane and in all.
const EDGES_SEARCHED: usize = 48;
const KEPT_PER_LANE: usize = 3;
const KEPT: usize = 6;
/// A thread takes up to this long to wake, with the error of placing an event.
const WAKING: f64 = 300e-6;
/// Events and the host's clock scatter by this much, so a steadier time proves nothing more.
const SCATTER_FLOOR: f64 = 10e-6;
/// A scatter of up to so many times another's is no worse, in the 20 or so steps of a weighing.
const AS_STEADY: f64 = 1.3;
/// Fewer pieces say nothing about their scatter, and may all be near an edge by chance.
const FEWEST_PIECES: usize = 3;
/// The natural logarithm of the odds that settle a question: about 150 to 1.
const DECISIVE: f64 = 5.0;
/// Earlier steps count for no more than this, so that a loop can change. So many pairings are kept.
const REMEMBERED_ODDS: f64 = 2.0 * DECISIVE;
const MAX_REMEMBERED: usize = 4096;

/// The edge that ended the wait in a piece.
#[derive(Clone, Copy)]
pub struct Wait {
    pub until: usize,
    pub is_certain: bool,
    /// It is certain, and not explained by chance, a wait for another thread or a full launch queue.
    pub is_synchronise: bool,
}

/// What makes an edge the same one in another step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    name: NameId,
    is_end: bool,
    is_on_stream: bool,
}

/// The edges that a piece lies between.
type PieceKind = (Kind, Kind);

/// A kind of piece, and a kind of edge on another lane that may release it, with the number of like
/// edges that come after that one in the piece.
type Pairing = (PieceKind, Kind, usize);

/// The logarithm of the odds that each pairing is a wait, from the steps that were weighed before.
#[derive(Clone, Default)]
pub struct Experience(HashMap<Pairing, f64>);

/// An edge of another lane, during a piece.
struct Observation {
    piece: usize,
    release: usize,
    /// The piece's time before that edge, and after it.
    head: f64,
    tail: f64,
    /// By chance alone, the tail would be anything up to this.
    spacing: f64,
    /// The edge is the last that a stream had been given, as it is for an ordinary synchronise.
    drains_stream: bool,
    /// It is a mark that the piece's own thread recorded, which is what threads usually wait for.
    is_own_work: bool,
}

impl Kind {
    fn of(edge: &Edge) -> Self {
        Self { name: edge.name, is_end: edge.is_end, is_on_stream: edge.is_on_stream() }
    }
}

impl Observation {
    fn is_near(&self) -> bool {
        self.tail <= self.spacing / 3.0
    }

    fn is_close(&self) -> bool {
        self.tail <= self.spacing / 10.0
    }

    fn is_immediate(&self) -> bool {
        self.tail <= self.spacing / 50.0 || self.tail <= WAKING && self.is_close()
    }

    fn is_instant(&self) -> bool {
        self.tail <= WAKING.min(self.spacing / 200.0)
    }
}

/// The wait in each edge's piece, if it has one, for the edges that `is_wanted`.
pub fn find(
    lanes: &Lanes,
    is_wanted: impl Fn(&Edge) -> bool,
    experience: &mut Experience,
) -> Vec<Option<Wait>> {
    let edges = &lanes.edges;
    let wanted = || (0..edges.len()).filter(|&index| is_wanted(&edges[index]));
    if wanted().next().map(|i| edges[i].lane) == wanted().next_back().map(|i| edges[i].lane) {
        return vec![None; edges.len()];
    }
    let mut releases = Vec::from_iter(wanted().filter(|&index| can_release(&edges[index])));
    releases.sort_by(|&a, &b| edges[a].at.total_cmp(&edges[b].at));
    // A host that runs ahead has many edges, which must not crowd the streams' out of the search.
    let (of_streams, of_threads): (Vec<_>, Vec<_>) =
        releases.into_iter().partition(|&index| edges[index].is_on_stream());

    // For each kind of piece and of release, these are the pieces whose releases were all seen.
    let mut searched = HashMap::<(PieceKind, bool), Vec<usize>>::default();
    let mut pairings = HashMap::<Pairing, Vec<Observation>>::default();
    for piece in wanted() {
        let Some(before) = lanes.before(piece) else { continue };
        let kind = (Kind::of(before), Kind::of(&edges[piece]));
        for (releases, is_on_stream) in [(&of_streams, true), (&of_threads, false)] {
            let report = |later, observation: Observation| {
                let pairing = (kind, Kind::of(&edges[observation.release]), later);
                pairings.entry(pairing).or_default().push(observation);
            };
            // A stream cannot wait for a thread, other than by having nothing to do.
            if (is_on_stream || !edges[piece].is_on_stream())
                && observe(lanes, releases, piece, report)
            {
                searched.entry((kind, is_on_stream)).or_default().push(piece);
            }
        }
    }

    let mut candidates = Vec::new();
    for (pairing, observations) in &pairings {
        let like = searched.get(&(pairing.0, pairing.1.is_on_stream)).into_iter().flatten();
        let unreleased = like
            .filter(|piece| observations.binary_search_by_key(*piece, |seen| seen.piece).is_err())
            .map(|&piece| edges[piece].at - began(lanes, piece));
        let log_odds = experience.add(pairing, log_odds(observations, unreleased));
        let pattern = Pattern::of(observations, log_odds);
        candidates.extend(observations.iter().filter_map(|observation| {
            let is_certain = pattern.judge(observation, &edges[observation.piece])?;
            Some(Candidate { observation, is_certain, log_odds, scatter: pattern.scatter })
        }));
    }
    candidates.sort_unstable_by_key(|candidate| {
        (candidate.observation.piece, candidate.observation.release)
    });
    let mut waits = vec![None; edges.len()];
    for of_piece in candidates.chunk_by(|a, b| a.observation.piece == b.observation.piece) {
        waits[of_piece[0].observation.piece] = choose(of_piece, edges);
    }
    waits
}

/// A release that a piece has waited for, or may have.
struct Candidate<'a> {
    observation: &'a Observation,
    is_certain: bool,
    log_odds: f64,
    scatter: Option<f64>,
}

/// The nearest release of those that are certain, or else of all. One that explains the piece far
/// worse than another is passed over, unless the piece ends straight after it. One that is as steady
/// as the best is a rival even if it is doubtful, and then so is the wait.
fn choose(candidates: &[Candidate<'_>], edges: &[Edge]) -> Option<Wait> {
    let is_certain = candidates.iter().any(|candidate| candidate.is_certain);
    let eligible = || candidates.iter().filter(|candidate| candidate.is_certain == is_certain);
    let best = eligible().max_by(|a, b| a.log_odds.total_cmp(&b.log_odds))?;
    let good_enough = best.log_odds.max(0.0) - DECISIVE.max(best.log_odds / 4.0);
    // A kernel of steady length ends as steady a time before the piece does as its launch. The odds
    // of the two may still be far apart, since those that could be chance count for nothing.
    let is_as_steady = |other: &Candidate<'_>| {
        let Some((own, of_best)) = other.scatter.zip(best.scatter) else { return false };
        best.log_odds >= DECISIVE && less_placement_error(own) <= AS_STEADY * of_best
    };
    let good = candidates.iter().filter(|c| {
        c.is_certain == is_certain && (c.log_odds >= good_enough || c.observation.is_immediate())
            || is_as_steady(c)
    });
    let nearest = good.min_by(|a, b| a.observation.tail.abs().total_cmp(&b.observation.tail.abs()));
    let Candidate { observation, is_certain, log_odds, .. } = nearest.or(eligible().next())?;
    let may_launch = edges[observation.piece].card.is_some();
    let is_synchronise = *is_certain
        && edges[observation.release].is_on_stream()
        && observation.is_own_work
        && (observation.tail <= WAKING || observation.is_close() && *log_odds >= DECISIVE)
        && (observation.drains_stream || !may_launch);
    Some(Wait { until: observation.release, is_certain: *is_certain, is_synchronise })
}

impl Experience {
    /// Returns the odds from all the steps so far.
    fn add(&mut self, pairing: &Pairing, log_odds: f64) -> f64 {
        let earlier = self.0.get(pairing).copied();
        let sum = log_odds + earlier.unwrap_or(0.0);
        if earlier.is_some() || self.0.len() < MAX_REMEMBERED && sum != 0.0 {
            self.0.insert(*pairing, sum.clamp(-REMEMBERED_ODDS, REMEMBERED_ODDS));
        }
        sum
    }
}

fn can_release(edge: &Edge) -> bool {
    match edge.lane {
        // A mark that its stream reached at once says nothing that its thread's edge does not.
        Lane::Stream(_) => edge.is_end && edge.is_late(),
        // Two workers that are woken together have not woken each other.
        _ => !edge.is_idle_worker(),
    }
}

/// When the piece that ends at the edge `piece` began to take time of its own.
fn began(lanes: &Lanes, piece: usize) -> f64 {
    let before = lanes.before(piece).filter(|_| lanes.edges[piece].inside.is_some());
    before.map_or_else(|| lanes.occupied(piece).start, |before| before.at)
}

/// Reports the latest edges that could have released a piece, each with how many like it came later.
/// Returns whether there can be no others.
fn observe(
    lanes: &Lanes,
    releases: &[usize],
    piece: usize,
    mut report: impl FnMut(usize, Observation),
) -> bool {
    let (edges, own, occupied) = (&lanes.edges, &lanes.edges[piece], lanes.occupied(piece));
    let began = began(lanes, piece);
    let mut is_whole = occupied.start - began < SHORTEST_PIECE;
    if occupied.end - occupied.start < SHORTEST_PIECE {
        return is_whole;
    }
    let could_release = |other: &Edge| match other.lane {
        lane if lane == own.lane => false,
        // Nothing can wait for an event that has yet to be recorded.
        Lane::Stream(_) => other.recorded < own.recorded,
        // The span that hands a worker its job may end just after the worker has woken.
        _ => own.is_idle_worker() || other.is_end && other.at <= own.at,
    };

    let until = releases.partition_point(|&index| edges[index].at <= own.at + PLACEMENT_ERROR);
    let latest = releases[..until].iter().rev().take_while(|&&i| edges[i].at > occupied.start);
    let mut kept = SmallVec::<[&Edge; KEPT]>::new();
    for (searched, &release) in latest.enumerate() {
        let other = &edges[release];
        if searched == EDGES_SEARCHED || kept.len() == KEPT {
            return false;
        } else if !could_release(other) {
            continue;
        } else if kept.iter().filter(|kept| kept.lane == other.lane).count() == KEPT_PER_LANE {
            is_whole = false;
            continue;
        }
        let is_own_work = edges[other.on_thread].lane == edges[own.on_thread].lane;
        let drains_stream = other.is_on_stream()
            && lanes.after(release).is_none_or(|next| next.recorded >= own.recorded);
        let edges_in_piece = lanes.first_after(other.lane, own.at).max(release + 1)
            - lanes.first_after(other.lane, occupied.start);
        // The last edge in a queue is not picked for being near, so it has no rivals.
        let was_picked = !drains_stream || !own.is_on_stream() && other.recorded > occupied.start;
        let rivals = if was_picked { (edges_in_piece as f64 / 2.0).max(1.0) } else { 1.0 };
        let later = kept.iter().filter(|kept| Kind::of(kept) == Kind::of(other)).count();
        let observation = Observation {
            piece,
            release,
            head: other.at - began,
            tail: own.at - other.at,
            spacing: (own.at - if is_own_work { began } else { occupied.start }) / rivals,
            drains_stream,
            is_own_work,
        };
        report(later, observation);
        kept.push(other);
    }
    is_whole
}

/// What all the observations of one pairing say together.
struct Pattern {
    /// The natural logarithm of the odds for a wait, from the scatter.
    log_odds: f64,
    /// The scatter of the tails, unless they are too few to tell.
    scatter: Option<f64>,
    is_usually_close: bool,
    is_usually_near: bool,
    is_often_immediate: bool,
    /// More of the pieces end at once than the odd one that chance would give.
    is_instant_beyond_chance: bool,
}

impl Pattern {
    fn of(observations: &[Observation], log_odds: f64) -> Self {
        let holds = |test: fn(&Observation) -> bool, quarters: usize| {
            let count = observations.iter().filter(|observation| test(observation)).count();
            let is_enough =
                count >= FEWEST_PIECES || observations.iter().all(|seen| seen.is_own_work);
            is_enough && count * 4 >= observations.len() * quarters
        };
        let instant = observations.iter().filter(|seen| seen.is_instant()).count();
        let of_tails = || scatter(observations.iter().map(|seen| seen.tail)) + SCATTER_FLOOR;
        Self {
            log_odds,
            scatter: (observations.len() >= FEWEST_PIECES).then(of_tails),
            is_usually_close: holds(Observation::is_close, 2) && holds(Observation::is_near, 3),
            is_usually_near: holds(Observation::is_near, 3),
            is_often_immediate: holds(Observation::is_immediate, 1),
            is_instant_beyond_chance: instant > 1 + observations.len() / 100,
        }
    }

    /// Returns `None` if the piece that ends at `edge` was no wait, and otherwise whether it
    /// certainly was one.
    fn judge(&self, observation: &Observation, edge: &Edge) -> Option<bool> {
        let is_refuted = self.log_odds <= -DECISIVE;
        // A queue is waited for only when it is empty, and many a synchronise is occasional.
        let is_one_off = observation.drains_stream && observation.is_own_work
            || observation.is_instant()
                && !is_refuted
                && (self.is_instant_beyond_chance || observation.is_own_work);
        if observation.is_immediate() && (self.is_often_immediate || is_one_off)
            || observation.is_near() && self.is_usually_close && !is_refuted
            || self.log_odds >= DECISIVE
        {
            return Some(true);
        }
        // Some other thread is nearly always doing something, so that alone is no ground for doubt.
        let is_plausible = observation.is_own_work
            || edge.is_idle_worker()
            || self.is_usually_near
            || self.log_odds >= DECISIVE / 2.0;
        (is_plausible && !is_refuted).then_some(false)
    }
}

/// Compares two models of when a piece ends: a set time after its own start, or after the release.
/// `unreleased` has the lengths of the like pieces with no such release, which are all own work.
fn log_odds(observations: &[Observation], unreleased: impl Iterator<Item = f64>) -> f64 {
    if observations.len() < FEWEST_PIECES {
        return 0.0;
    }
    let spacing =
        observations.iter().map(|seen| seen.spacing).sum::<f64>() / observations.len() as f64;
    // Each model's scatter, and the weight of the evidence.
    let scatters = |unreleased: &[f64]| {
        let scatter_of = |own_work: fn(&Observation) -> f64| {
            scatter(observations.iter().map(own_work).chain(unreleased.iter().copied()))
                + SCATTER_FLOOR
        };
        // Unrelated edges would give the tails a scatter of a quarter of their spacing.
        let of_lengths =
            scatter_of(|seen| seen.head + seen.tail).min(spacing / 6.0 + SCATTER_FLOOR);
        (
            of_lengths,
            scatter_of(|seen| seen.tail),
            (observations.len() + unreleased.len() - 1) as f64,
        )
    };

    let (of_lengths, of_tails, weight) = scatters(&Vec::from_iter(unreleased));
    let of_true_tails = less_placement_error(of_tails);
    if of_true_tails > of_lengths {
        return weight * (of_lengths / of_true_tails).ln();
    }
    let (of_lengths, of_tails, weight) = scatters(&[]);
    // Among the many edges of other threads, some are a little steadier by chance.
    let is_chance = !observations[0].is_own_work && of_tails * 2.0 > of_lengths;
    // Work that is independent, but grows with each batch's size, also ends at a steadier distance.
    if is_chance || tail_grows_with_head(observations) {
        return 0.0;
    }
    weight * (of_lengths / of_tails).ln().max(0.0)
}

/// The error of placing an event scatters the tails too, which says nothing against a wait.
fn less_placement_error(of_tails: f64) -> f64 {
    (of_tails.powi(2) - (PLACEMENT_ERROR * 0.6).powi(2)).max(0.0).sqrt()
}

/// The mean distance from the median, which one stall does not dominate as it would a variance.
fn scatter(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    let middle = values.len() / 2;
    let median = *values.select_nth_unstable_by(middle, f64::total_cmp).1;
    values.iter().map(|value| (value - median).abs()).sum::<f64>() / values.len() as f64
}

fn tail_grows_with_head(observations: &[Observation]) -> bool {
    let count = observations.len() as f64;
    let mean = |of: &dyn Fn(&Observation) -> f64| observations.iter().map(of).sum::<f64>() / count;
    let (head, tail) = (mean(&|seen| seen.head), mean(&|s| s.tail));
    let spreads = mean(&|s| (s.head - head).powi(2)) * mean(&|s| (s.tail - tail).powi(2));
    let correlation = mean(&|s| (s.head - head) * (s.tail - tail)) / spreads.sqrt();
    correlation > (2.5 / count.sqrt()).clamp(0.3, 0.9)
}
