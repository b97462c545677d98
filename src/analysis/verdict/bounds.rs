//! The least and the most that each card can have worked, in all and in each span.
//!
//! Events prove work while a stream has a backlog. The rest of the time for which spans hold a card is
//! *in doubt*, and that card's utilisation says how much of it was work, but not in which span. All
//! figures here are fractions of the judged time.

use super::evidence::{Card, Evidence, Spent};
use super::records::Utilization;

/// Samples that cover less of the time than this say too little about the rest.
const LEAST_SAMPLED: f64 = 0.2;
/// Copies and waits for other streams make a backlog but no utilisation. With less utilisation than
/// this part of the backlog, there are too many of them to subtract one from the other.
const FAR_BELOW: f64 = 0.6;
/// Launches that only just fill a card look like a wait for a long kernel. With this much of the time
/// in doubt known to be work, faster launches would gain too little for that to matter.
const FILLED: f64 = 0.92;
/// A range of up to this width is given as one figure.
const NARROW: f64 = 0.1;
/// Less utilisation than this beyond the spans' time is taken for noise.
const UNTIMED_FROM: f64 = 0.05;

/// The least and the most.
pub type Range = [f64; 2];

pub struct CardBounds {
    pub number: usize,
    /// NVML's mean, with any other process.
    pub utilization: Option<f64>,
    pub has_other_process: bool,
    /// The time for which it ran this process's work, or had some queued.
    pub work: Range,
    busy: f64,
    held: f64,
    in_doubt: f64,
    work_in_doubt: Range,
    /// The most that can have run outside all GPU spans, if its utilisation is beyond their time.
    untimed: f64,
    /// The samples have more of this process's work than its spans can, whatever it did between them.
    pub proves_untimed: bool,
}

impl CardBounds {
    fn new(number: usize, card: &Card, evidence: &Evidence) -> Self {
        let seconds = evidence.seconds;
        let (busy, held) = ((card.busy / seconds).min(1.0), (card.held / seconds).min(1.0));
        let in_doubt = (held - busy).max(0.0);
        let utilization = (card.sampled > 0.0).then(|| card.work / card.sampled);
        let unaided = Self {
            number,
            utilization,
            has_other_process: card.shared_work > 0.0,
            work: [busy, held.max(busy)],
            busy,
            held,
            in_doubt,
            work_in_doubt: [0.0, in_doubt],
            untimed: 0.0,
            proves_untimed: card.work - card.shared_work
                > card.held + Utilization::ROUNDING * seconds,
        };
        let is_usable = |all: &f64| {
            card.sampled >= LEAST_SAMPLED * seconds
                && all + 2.0 * Utilization::ROUNDING >= FAR_BELOW * busy
        };
        let Some(all) = utilization.filter(is_usable) else { return unaided };
        let own = all - card.shared_work / card.sampled;

        // The time without samples may differ from the rest, and the samples begin and end in mid-step.
        let unsampled = (1.0 - card.sampled / seconds).max(0.0);
        let step = if evidence.steps > 0 { seconds / evidence.steps as f64 } else { 0.0 };
        let error =
            Utilization::ROUNDING + all * (1.0 - all) * (0.3 * unsampled + step / card.sampled);
        let has_untimed = all - error > held + UNTIMED_FROM;
        // Where two streams were in doubt together, the work may all have been the other's.
        let least = own - error - busy - card.overlapped / seconds;
        Self {
            work: [own.max(busy), all.max(busy)],
            work_in_doubt: [if has_untimed { 0.0 } else { least }, all.max(busy) + error - busy]
                .map(|work| work.clamp(0.0, in_doubt)),
            untimed: if has_untimed { all } else { 0.0 },
            ..unaided
        }
    }

    /// Its work as one figure, if that is known well enough.
    pub fn work_figure(&self) -> Option<f64> {
        let [least, most] = self.work;
        (most - least <= NARROW).then_some((least + most) / 2.0)
    }

    /// Whether a span that keeps pace with this card can be taken to wait for it.
    fn is_filled(&self) -> bool {
        self.work_in_doubt[0] >= FILLED * self.in_doubt
    }
}

/// How the work in doubt is spread over the spans' paced time.
#[derive(Clone, Copy)]
pub enum Spread {
    /// What the span must have had, even if all the idle time was its own.
    Least,
    /// What the steps must have waited for. Work that keeps up with its launches delays nothing.
    Awaited,
    /// As much as there can be, with the same part for every span.
    Even,
    /// What the span can have had, if no other had any.
    Most,
}

pub struct Bounds<'a> {
    pub evidence: &'a Evidence,
    pub cards: Vec<CardBounds>,
    /// For each card and each of the two paths, the paced time that is also time in doubt.
    exposed: Vec<[f64; 2]>,
}

impl<'a> Bounds<'a> {
    pub fn new(evidence: &'a Evidence) -> Self {
        let cards = evidence.cards_or_whole().into_iter().filter(|_| evidence.seconds > 0.0);
        let cards = cards.map(|(number, card)| CardBounds::new(number, &card, evidence)).collect();
        let mut bounds = Self { evidence, cards, exposed: Vec::new() };
        let of_all = |card, path| evidence.all().map(|s| bounds.exposed(s, path, card)).sum();
        bounds.exposed = bounds.cards.iter().map(|c| [of_all(c, 0), of_all(c, 1)]).collect();
        bounds
    }

    pub fn busiest(&self) -> Option<&CardBounds> {
        let work = |card: &CardBounds| card.work[0] + card.work[1];
        let used = self.cards.iter().filter(|card| card.held > 0.0);
        used.max_by(|a, b| work(a).total_cmp(&work(b)))
    }

    /// The most that the host can have waited for work outside all GPU spans, if there seems to be any.
    pub fn untimed(&self) -> Option<f64> {
        // Other processes may do as they like on a card that this one does not seem to use.
        let has_spans = self.busiest().is_some();
        let is_ours = |card: &&CardBounds| card.held > 0.0 || !card.has_other_process || !has_spans;
        let on_path: f64 = self.evidence.all().map(|spent| spent.path[0].gpu).sum();
        let cards = self.cards.iter().filter(is_ours).filter(|card| card.untimed > 0.0);
        let unexplained =
            |card: &CardBounds| card.untimed - card.busy.min(on_path / self.evidence.seconds);
        cards.map(unexplained).reduce(|a, b| a + b)
    }

    /// The part of a place's paced time that was on this card.
    fn weight(&self, spent: &Spent, card: &CardBounds) -> f64 {
        let all: f64 = spent.paced_on.values().sum();
        match spent.paced_on.get(&card.number) {
            Some(own) if all > 0.0 => own / all,
            _ if all > 0.0 => 0.0,
            _ => 1.0 / self.cards.len() as f64,
        }
    }

    /// Utilisation says nothing of paced time during which the card had a backlog anyway.
    fn exposed(&self, spent: &Spent, path: usize, card: &CardBounds) -> f64 {
        let sides = spent.path[path];
        sides.paced * (1.0 - sides.part_hidden()) * self.weight(spent, card) / self.evidence.seconds
    }

    /// The part of a place's paced time that was work on the GPU.
    pub fn work_while_paced(&self, spent: &Spent, path: usize, spread: Spread) -> f64 {
        let on_card = |(card, of_all): (&CardBounds, &[f64; 2])| {
            let ([least, most], own) = (card.work_in_doubt, self.exposed(spent, path, card));
            let ratio = |part: f64, whole: f64| if part < whole { part / whole } else { 1.0 };
            let part = match spread {
                Spread::Least | Spread::Awaited if least == 0.0 => 0.0,
                Spread::Least | Spread::Awaited if card.is_filled() => least / card.in_doubt,
                Spread::Least => 1.0 - ratio(card.in_doubt - least, own),
                Spread::Awaited => 0.0,
                Spread::Even => ratio(most, of_all[path]),
                Spread::Most => ratio(most, own),
            };
            part * self.weight(spent, card)
        };
        self.cards.iter().zip(&self.exposed).map(on_card).sum::<f64>().min(1.0)
    }

    /// The least part of a place's time on the host in which no card had work.
    pub fn part_idle(&self, spent: &Spent) -> f64 {
        let (sides, seconds) = (spent.path[0], self.evidence.seconds);
        let own = sides.paced * self.work_while_paced(spent, 0, Spread::Most);
        let on_host = (sides.host + sides.paced) / seconds;
        let unseen = |(card, of_all): (&CardBounds, &[f64; 2])| {
            let off_the_path = card.work_in_doubt[1].min(card.in_doubt - of_all[0]).max(0.0);
            let paced_elsewhere = sides.paced / seconds * (1.0 - self.weight(spent, card));
            off_the_path + card.untimed + card.busy.min(paced_elsewhere)
        };
        let others: f64 = self.cards.iter().zip(&self.exposed).map(unseen).sum();
        // Files of earlier versions do not say where the backlog was that the steps did not wait for.
        let placed: f64 = self.evidence.all().map(|s| s.path[0].gpu + s.path[0].hidden).sum();
        let unplaced = (self.evidence.busy - placed).max(0.0) / seconds;
        ((on_host - own / seconds) * (1.0 - sides.part_hidden()) - others - unplaced) / on_host
    }

    /// Whether most of a card's work was launched while this place kept pace with it.
    pub fn has_most_launches(&self, spent: &Spent) -> bool {
        self.cards.iter().any(|card| {
            let own = self.exposed(spent, 0, card);
            let elsewhere = card.busy + card.in_doubt - own;
            // Tiny kernels make too little utilisation to compare, but then no other span has any.
            let is_alone = card.busy < Utilization::ROUNDING && own >= FILLED * card.held;
            own > 0.0 && (is_alone || card.work[0] > 2.0 * elsewhere)
        })
    }
}
