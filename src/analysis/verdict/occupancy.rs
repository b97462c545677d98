//! What the streams were doing, whether or not anything waited for them.

use super::evidence::Evidence;
use super::intervals::{Interval, Union, length};
use super::lanes::{Lanes, PLACEMENT_ERROR};
use super::path::{Side, Spot};
use super::records::{Entry, OnDevice};
use super::waits::Wait;

fn on_device<'a>(entries: &[&'a Entry]) -> impl Iterator<Item = (&'a Entry, &'a OnDevice)> {
    entries.iter().filter_map(|&entry| Some((entry, entry.device.as_ref()?)))
}

/// When a GPU span was open or unfinished.
fn not_idle<'a>(entries: impl Iterator<Item = (&'a Entry, &'a OnDevice)>) -> Union {
    entries.map(|(entry, device)| entry.host.start..device.ran.end + PLACEMENT_ERROR).collect()
}

/// The ordinal of the device that had timed work for longest.
pub fn busiest_device(entries: &[&Entry], window: &Interval) -> Option<usize> {
    let mut ordinals = Vec::from_iter(on_device(entries).map(|(_, device)| device.ordinal));
    ordinals.sort_unstable();
    ordinals.dedup();
    if let [only] = ordinals[..] {
        return Some(only);
    }
    let seconds = |ordinal| {
        let own = on_device(entries).filter(|(_, device)| device.ordinal == ordinal);
        (not_idle(own).seconds_within(window.clone()), ordinal)
    };
    ordinals.into_iter().map(seconds).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, ordinal)| ordinal)
}

/// Adds the backlog, idle time, queue delays and throttling of the `judged` time.
pub fn add_figures(entries: &[&Entry], lanes: &Lanes, judged: &Union, evidence: &mut Evidence) {
    // An event that is recorded at one time and reached at a later one proves work in between.
    let late = lanes.edges.iter().filter(|edge| edge.is_late());
    let busy = Union::from_iter(late.map(|edge| edge.recorded..edge.at - PLACEMENT_ERROR));
    evidence.busy += busy.seconds_shared_with(judged);
    evidence.idle +=
        (judged.seconds() - not_idle(on_device(entries)).seconds_shared_with(judged)).max(0.0);

    let mut by_end = Vec::from_iter(on_device(entries));
    by_end.sort_by(|a, b| a.1.ran.end.total_cmp(&b.1.ran.end));
    let mut last_end = f64::NEG_INFINITY;
    for (entry, device) in by_end {
        let since_last = std::mem::replace(&mut last_end, device.ran.end)..device.ran.end;
        if judged.seconds_within(device.ran.end - PLACEMENT_ERROR..device.ran.end) > 0.0 {
            evidence.queue_delay.add(length(&(entry.host.start..device.ran.start)));
        }
        let Some(throttle) = device.throttle else { continue };
        let seconds = judged.seconds_within(since_last);
        evidence.watched += seconds;
        if seconds > 0.0 && !throttle.is_empty() {
            evidence.throttled += seconds;
            for reason in throttle.names() {
                if !evidence.throttle_reasons.contains(reason) {
                    evidence.throttle_reasons.insert(reason.into());
                }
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
            paced.push((before..occupied.start, spot));
        }
        if let Some(wait) = waits(index) {
            occupied.start = lanes.edges[wait.until].at;
        }
        working.push((occupied, spot));
    }
    let worked = share_out(working, judged, |seconds, spot| visit(seconds, spot, Side::Gpu));
    let rest = Union::from_iter(judged.intervals().flat_map(|window| worked.gaps(window)));
    let open = share_out(paced, &rest, |seconds, spot| visit(seconds, spot, Side::Paced));
    (rest.seconds() - open.seconds_shared_with(&rest)).max(0.0)
}

/// Gives each moment of `counted` in equal parts to the pieces that cover it. Returns their union.
fn share_out(
    mut pieces: Vec<(Interval, Spot)>,
    counted: &Union,
    mut visit: impl FnMut(f64, Spot),
) -> Union {
    pieces.retain(|(piece, _)| piece.start < piece.end);
    let ends = |(index, (piece, _)): (usize, &(Interval, Spot))| {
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
            visit(each - at_start[index], pieces[index].1);
        } else {
            covering += 1.0;
            at_start[index] = each;
        }
    }
    pieces.into_iter().map(|(piece, _)| piece).collect()
}
