//! The one accounting of each stream's time.
//!
//! All marks on a lane are in one order, so they cut its time into *segments*. The device's answer for
//! an end measures all the segments since the end before. Each of them is given out once, to the
//! `owners` among the entries that were open in it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::coverage::Coverage;
use super::labels::Division;
use super::owners::{Holder, Owners};
use crate::analysis::NameId;
use crate::base::UniqueId;
use crate::device::{Device, Distances, LaneKey, Measurement, StreamLabel};
use crate::stats::Timers;

/// Busy time is compacted after this many entries. That looks at every pending entry, so with more
/// pending than this it is done less often.
const COMPACT_AFTER: usize = 4096;

/// The time between two consecutive marks of a lane.
pub struct Segment<'a> {
    pub device: &'a Arc<Device>,
    /// This is 0 if no entry was open, and the record then tells only of the `backlog`.
    pub seconds: f64,
    /// The stream had work from when its closing mark was certainly queued until it reached that mark.
    pub backlog: Range<Instant>,
    pub timers: Timers,
    /// Only a segment with rivals has this. Any other counts with its entry, at that one's exit.
    pub rivalry: Option<Rivalry>,
}

pub struct Rivalry {
    pub labels: Division,
    /// The rivals worked for different requests.
    pub is_unbilled: bool,
}

impl Segment<'_> {
    /// The part in which the stream had work, or waited for another stream.
    pub fn queued_seconds(&self) -> f64 {
        (self.backlog.end - self.backlog.start).as_secs_f64().min(self.seconds)
    }
}

/// What the ledger says of an entry's seconds.
#[derive(Clone, Copy, Default)]
pub struct EntryTime {
    /// The part that is its alone.
    pub own: f64,
    /// The part that ran after the host had left it.
    pub queued: f64,
    /// The part in which another thread had an entry open on the stream.
    pub shared: f64,
    /// The part that stays out of its timer's share, since it may be another timer's, or another span
    /// of the same name already counts it.
    pub surplus: f64,
    /// What it added to `gpu.stream.busy`, in which entries that overlap count once.
    pub busy: f64,
    /// It was inside an entry of its parent on this lane.
    pub is_enclosed: bool,
    /// The part that segments have covered so far.
    covered: f64,
}

#[derive(Default)]
struct Lane {
    /// The entries whose start lies after the last end that was answered for.
    ahead: BTreeMap<UniqueId, Holder>,
    /// Those that were open at that end, in the order of entering, and what each has had so far.
    open: Vec<Holder>,
    times: Vec<(UniqueId, EntryTime)>,
    /// When the stream reached that end.
    given_out_until: Option<Instant>,
}

/// Streams of one device and name are one series of `gpu.stream.busy`.
type BusySeries = (usize, Option<Arc<str>>);

#[derive(Default)]
pub struct Ledger {
    lanes: HashMap<LaneKey, Lane>,
    busy: HashMap<BusySeries, Coverage>,
    added_since_compacting: usize,
}

/// Work is proven only beyond the error of placing a mark.
fn backlog(recorded: Instant, reached: Instant) -> Range<Instant> {
    (recorded + Measurement::ANCHOR_ERROR).min(reached)..reached
}

impl Ledger {
    pub fn enter(&mut self, lane: LaneKey, entry: UniqueId, holder: Holder) {
        self.lanes.entry(lane).or_default().ahead.insert(entry, holder);
    }

    pub fn rename(&mut self, lane: LaneKey, entry: UniqueId, name: NameId) {
        let Some(lane) = self.lanes.get_mut(&lane) else { return };
        let open = lane.place_of(entry).map(|at| &mut lane.open[at]);
        if let Some(holder) = open.or_else(|| lane.ahead.get_mut(&entry)) {
            holder.name = name;
        }
    }

    /// Takes an entry off its lane. The rest of its time goes to those around it.
    fn remove(&mut self, key: LaneKey, entry: UniqueId) -> Option<(Holder, EntryTime)> {
        let lane = self.lanes.get_mut(&key)?;
        let removed = match lane.place_of(entry) {
            Some(at) => Some((lane.open.remove(at), lane.times.remove(at).1)),
            None => lane.ahead.remove(&entry).map(|holder| (holder, EntryTime::default())),
        };
        if lane.ahead.is_empty() && lane.open.is_empty() {
            self.lanes.remove(&key);
        }
        removed
    }

    /// Removes an entry that will get no answer. Returns what it has had so far, which it keeps.
    pub fn abandon(&mut self, lane: LaneKey, entry: UniqueId) -> Option<(Holder, f64)> {
        let (holder, time) = self.remove(lane, entry)?;
        // The entries inside it have left their work to it.
        if time.covered > 0.0 {
            holder.account.mark_work_incomplete();
        }
        if time.own <= 0.0 {
            return None;
        }
        holder.account.add_seconds(Some(holder.name), time.own);
        Some((holder, time.own))
    }

    /// The start of the time that is not given out yet, of an entry that was `entered` then.
    pub fn awaited_since(&self, lane: LaneKey, entered: Instant) -> Instant {
        self.lanes
            .get(&lane)
            .and_then(|lane| lane.given_out_until)
            .map_or(entered, |at| at.max(entered))
    }

    /// Gives out the segments up to the end of an entry, whose marks were recorded at the ends of `host`.
    pub fn settle(
        &mut self,
        (stream, key): (&StreamLabel, LaneKey),
        (entry, host): (UniqueId, Range<Instant>),
        (measurement, distances): (Measurement, Option<Distances>),
        mut publish: impl FnMut(&Segment<'_>),
    ) -> Option<EntryTime> {
        let (device, lane) = (stream.device()?, self.lanes.get_mut(&key)?);
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        // With no placement, it is taken to have ended as early as it could have.
        let earliest = host.start + seconds(measurement.seconds);
        let ended = measurement.ran.map_or(host.end, |(_, end)| end.instant).max(earliest);

        let distances = distances.unwrap_or_else(|| {
            // A CPU's thread reaches each mark as it records it. Another clock measures only whole
            // windows, so the other entries are taken to begin as early as they can have.
            let since = |moment: Instant| (ended - moment).as_secs_f64();
            let (until, longest) = if device.is_cpu() {
                (ended, f64::INFINITY)
            } else {
                (host.end, measurement.seconds)
            };
            let begun = lane.ahead.iter().take_while(|(_, other)| other.entered < until);
            let others = begun.filter(|&(&id, _)| id != entry);
            Distances {
                since_last_end: lane.given_out_until.filter(|_| device.is_cpu()).map(since),
                since_starts: others
                    .map(|(&id, own)| (id, since(own.entered).min(longest)))
                    .collect(),
            }
        });
        let (mut left, starts) = lane.marks_until(entry, measurement.seconds, distances);
        for (other, before_end) in starts {
            let Some(holder) = lane.ahead.remove(&other) else { continue };
            let before_end = before_end.min(left);
            let reached = ended.checked_sub(seconds(before_end)).unwrap_or(holder.entered);
            publish(&lane.give_out(device, left - before_end, backlog(holder.entered, reached)));
            left = before_end;
            let at = lane.open.partition_point(|own| own.entered <= holder.entered);
            lane.open.insert(at, holder);
            lane.times.insert(at, (other, EntryTime::default()));
        }
        let last = backlog(host.end, ended);
        let queued = (last.end - last.start).as_secs_f64().min(measurement.seconds);
        publish(&lane.give_out(device, left, last));

        lane.given_out_until = Some(ended);

        let (holder, time) = self.remove(key, entry)?;
        holder.account.add_seconds(Some(holder.name), time.own);
        let mut open = self.lanes.get(&key).into_iter().flat_map(|lane| &lane.open);
        let is_enclosed = open.any(|outer| {
            outer.entered <= holder.entered && holder.account.is_child_of(&outer.account)
        });
        self.added_since_compacting += 1;
        let busy = self.busy.entry((device.card(), stream.name())).or_default();
        Some(EntryTime { queued, is_enclosed, busy: busy.add(host.start..ended), ..time })
    }

    /// Forgets the busy time that no entry still to come can overlap.
    pub fn compact_if_due(&mut self, pending: usize) {
        if self.added_since_compacting < COMPACT_AFTER.max(pending) {
            return;
        }
        self.added_since_compacting = 0;
        let holders = self.lanes.values().flat_map(|lane| lane.ahead.values().chain(&lane.open));
        let mut beginnings = Vec::from_iter(holders.map(|holder| holder.entered));
        beginnings.sort_unstable();
        self.busy.retain(|_, coverage| coverage.compact(&beginnings));
    }
}

impl Lane {
    fn place_of(&self, entry: UniqueId) -> Option<usize> {
        self.times.iter().position(|&(other, _)| other == entry)
    }

    /// How long it is from the last end to that of `entry`, and the starts in between, in order. Each
    /// has its seconds before this end.
    fn marks_until(
        &self,
        entry: UniqueId,
        seconds: f64,
        distances: Distances,
    ) -> (f64, Vec<(UniqueId, f64)>) {
        let Distances { since_last_end, since_starts: mut starts } = distances;
        let covered = self.place_of(entry).map(|at| self.times[at].1.covered);
        starts.extend(covered.is_none().then_some((entry, seconds)));
        starts.sort_by(|a, b| b.1.total_cmp(&a.1));
        let first_start = starts.first().map_or(0.0, |&(_, before_end)| before_end);
        let rest_of_entry = covered.map(|covered| (seconds - covered).max(0.0));
        (since_last_end.or(rest_of_entry).unwrap_or(first_start), starts)
    }

    /// Gives a segment to the entries that are open.
    fn give_out<'a>(
        &mut self,
        device: &'a Arc<Device>,
        seconds: f64,
        backlog: Range<Instant>,
    ) -> Segment<'a> {
        let (owners, mut within) = (Owners::among(&self.open), SmallVec::new());
        for (holder, (_, time)) in self.open.iter().zip(&mut self.times) {
            time.covered += seconds;
            if owners.has_several_threads {
                time.shared += seconds;
            }
            if !within.contains(&holder.name) && owners.are_all_inside(holder.name) {
                within.push(holder.name);
            } else {
                time.surplus += seconds;
            }
        }
        let mut rivalry = None;
        match owners.rivals[..] {
            [only] => self.times[only].1.own += seconds,
            [_, _, ..] if seconds > 0.0 => {
                let is_unbilled = !owners.charge(seconds);
                rivalry = Some(Rivalry { labels: owners.labels(), is_unbilled });
            }
            _ => {}
        }
        let is_counted = owners.rivals.iter().any(|&at| self.open[at].is_counted);
        let timers = Timers { own: owners.name(), within, is_counted };
        let seconds = if self.open.is_empty() { 0.0 } else { seconds };
        Segment { device, seconds, backlog, timers, rivalry }
    }
}
