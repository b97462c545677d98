//! What the streams were doing, whether or not anything waited for them.

use std::collections::BTreeMap;

use super::evidence::Evidence;
use super::intervals::{Interval, Union, length};
use super::lanes::{Lanes, PLACEMENT_ERROR};
use super::path::{Side, Spot};
use super::records::{Entry, Lane, OnDevice};
use super::waits::Wait;

/// When some streams had a backlog, and when a span on one was open or unfinished.
#[derive(Default)]
struct Use {
    busy: Union,
    held: Union,
}

impl Use {
    fn of(entries: &[(&Entry, &OnDevice)], lanes: &Lanes) -> Self {
        let held = entries.iter().map(|(e, device)| e.host.start..device.ran.end + PLACEMENT_ERROR);
        // An event that is recorded at one time and reached at a later one proves work in between.
        let edges = &lanes.edges[lanes.indices_of(Lane::Stream(entries[0].1.stream))];
        let late = edges.iter().filter(|edge| edge.is_late());
        let busy = late.map(|edge| edge.recorded..edge.at - PLACEMENT_ERROR);
        Self { busy: busy.collect(), held: held.collect() }
    }

    fn of_any<'a>(uses: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let busy = uses.clone().flat_map(|each| each.busy.intervals()).collect();
        Self { busy, held: uses.flat_map(|each| each.held.intervals()).collect() }
    }

    /// The seconds of `time` that were held, but had no part of this backlog.
    fn in_doubt(&self, busy: &Union, time: &Union) -> f64 {
        let held = time.intervals().flat_map(|window| self.held.within(window));
        held.map(|part| length(&part) - busy.seconds_within(part)).sum()
    }
}

pub struct Occupancy<'a> {
    any_card: Use,
    /// Each card's streams together, and each of them.
    cards: BTreeMap<usize, (Use, Vec<Use>)>,
    by_end: Vec<(&'a Entry, &'a OnDevice)>,
}

impl<'a> Occupancy<'a> {
    pub fn new(entries: &[&'a Entry], lanes: &Lanes) -> Self {
        let on_device = entries.iter().filter_map(|&entry| Some((entry, entry.device.as_ref()?)));
        let mut all = Vec::from_iter(on_device);
        all.sort_by_key(|(_, device)| device.stream);
        let mut cards = BTreeMap::<usize, (Use, Vec<Use>)>::new();
        for of_stream in all.chunk_by(|a, b| a.1.stream == b.1.stream) {
            cards.entry(of_stream[0].1.ordinal).or_default().1.push(Use::of(of_stream, lanes));
        }
        cards.values_mut().for_each(|(whole, streams)| *whole = Use::of_any(streams.iter()));
        all.sort_by(|a, b| a.1.ran.end.total_cmp(&b.1.ran.end));
        Self { any_card: Use::of_any(cards.values().map(|card| &card.0)), cards, by_end: all }
    }

    /// The seconds of some of the host's `time` in which the GPU had a backlog.
    pub fn hidden(&self, time: Interval, side: Side) -> f64 {
        match side {
            Side::Gpu => 0.0,
            Side::Host => self.any_card.busy.seconds_within(time),
            Side::Paced(card) => {
                self.cards.get(&card).map_or(0.0, |(whole, _)| whole.busy.seconds_within(time))
            }
        }
    }

    pub fn add_cards(&self, judged: &Union, evidence: &mut Evidence) {
        for (&number, (whole, streams)) in &self.cards {
            let card = evidence.cards.entry(number).or_default();
            card.busy += whole.busy.seconds_shared_with(judged);
            card.held += whole.held.seconds_shared_with(judged);
            if streams.len() > 1 {
                let of_each: f64 = streams.iter().map(|s| s.in_doubt(&whole.busy, judged)).sum();
                card.overlapped += (of_each - whole.in_doubt(&whole.busy, judged)).max(0.0);
            }
        }
    }

    /// Adds the backlog, idle time, queue delays and throttling of the `judged` time.
    pub fn add_figures(&self, judged: &Union, evidence: &mut Evidence) {
        let Some(whole) = judged.extent() else { return };
        let Use { busy, held } = &self.any_card;
        evidence.busy += busy.seconds_shared_with(judged);
        evidence.idle += (judged.seconds() - held.seconds_shared_with(judged)).max(0.0);

        let first = self.by_end.partition_point(|(_, device)| device.ran.end < whole.start);
        let mut last_end = f64::NEG_INFINITY;
        for &(entry, device) in &self.by_end[first..] {
            if last_end > whole.end {
                break;
            }
            let since_last = std::mem::replace(&mut last_end, device.ran.end)..device.ran.end;
            if judged.seconds_within(device.ran.end - PLACEMENT_ERROR..device.ran.end) > 0.0 {
                evidence.queue_delay.add(length(&(entry.host.start..device.ran.start)));
            }
            let Some(throttle) = device.throttle else { continue };
            let seconds = judged.seconds_within(since_last);
            evidence.watched += seconds;
            if seconds > 0.0 && !throttle.is_empty() {
                evidence.throttled += seconds;
                evidence.throttle_reasons.extend(throttle.names().map(String::from));
            }
        }
    }
}

/// Divides the `judged` time among the spans that the streams were in, with equal parts for those
/// that ran together. A stream that only waits gets none. Returns the time that none of them had.
pub fn divide(
    lanes: &Lanes,
    waits: impl Fn(usize) -> Option<Wait>,
    judged: &Union,
    mut visit: impl FnMut(f64, Spot, Side),
) -> f64 {
    let (mut working, mut paced) = (Vec::new(), Vec::new());
    for (index, edge) in lanes.edges.iter().enumerate().filter(|(_, edge)| edge.is_on_stream()) {
        let (spot, mut occupied) = (Spot::before(edge), lanes.occupied(index));
        let before = lanes.before(index).map_or(edge.at, |before| before.at);
        let was_queued = before > edge.recorded + PLACEMENT_ERROR;
        if !was_queued && !edge.is_late() {
            occupied.start = edge.at;
        }
        if edge.inside.is_some() && before < occupied.start {
            paced.push((before..occupied.start, (spot, Side::keeping_pace(edge))));
        }
        if let Some(wait) = waits(index) {
            occupied.start = lanes.edges[wait.until].at;
        }
        working.push((occupied, (spot, Side::Gpu)));
    }
    let worked = share_out(working, judged, &mut visit);
    let rest = judged.without(&worked);
    let open = share_out(paced, &rest, &mut visit);
    (rest.seconds() - open.seconds_shared_with(&rest)).max(0.0)
}

/// Gives each moment of `counted` in equal parts to the pieces that cover it. Returns their union.
fn share_out(
    mut pieces: Vec<(Interval, (Spot, Side))>,
    counted: &Union,
    mut visit: impl FnMut(f64, Spot, Side),
) -> Union {
    pieces.retain(|(piece, _)| piece.start < piece.end);
    let ends = |(index, (piece, _)): (usize, &(Interval, _))| {
        [(piece.start, index, false), (piece.end, index, true)]
    };
    let mut moments = Vec::from_iter(pieces.iter().enumerate().flat_map(ends));
    moments.sort_by(|a, b| a.0.total_cmp(&b.0));
    // `each` is what a piece would have had so far, had it been there from the start.
    let (mut now, mut covering, mut each) = (0.0, 0.0, 0.0);
    let mut at_start = vec![0.0; pieces.len()];
    for (moment, index, is_end) in moments {
        if covering > 0.0 {
            each += counted.seconds_within(now..moment) / covering;
        }
        now = moment;
        if is_end {
            covering -= 1.0;
            let (spot, side) = pieces[index].1;
            visit(each - at_start[index], spot, side);
        } else {
            covering += 1.0;
            at_start[index] = each;
        }
    }
    pieces.into_iter().map(|(piece, _)| piece).collect()
}
