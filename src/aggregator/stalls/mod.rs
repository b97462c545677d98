//! Watches the streams for the aggregator, and reports those that stop. `stall_after` has the rules.
//!
//! It learns only from the marks that spans have recorded anyway. A query of the stream, or a mark
//! of our own on it, could break a graph capture that the application begins at the same moment.

mod lane_watch;
mod open_spans;
mod status;

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use foldhash::HashMap;

pub use status::{SpanProgress, Status, StreamStatus};

use super::entries::{Entries, PendingEntry};
use super::outputs::Outputs;
use crate::analysis::duration;
use crate::base::names::TARGET;
use crate::base::{UniqueId, Untimed};
use crate::device::{Fault, LaneKey, StreamLabel, StreamProgress, hurry_reads};
use lane_watch::{LaneWatch, Marks};
use open_spans::OpenSpanRules;

/// The streams are looked at this many times in `stall_after`, within these limits.
const LOOKS: u32 = 16;
const LOOK_EVERY: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(1);
/// A look that is later than this means that the process was stopped, which is no stall.
const LATE_BY: Duration = Duration::from_millis(500);
/// After shutdown the last look stands for this long, as any gauge's last reading does.
const LAST_VALID_FOR: Duration = Duration::from_secs(5);
/// How many starts one query asks about, and how many spans a device error names.
const STARTS_ASKED: usize = 64;
const SPANS_NAMED: usize = 8;

pub struct Stalls {
    stall_after: Duration,
    pub look_every: Duration,
    looked_at: Instant,
    lanes: HashMap<LaneKey, LaneWatch>,
    open_spans: OpenSpanRules,
    /// When the latest entry began that has been mentioned for staying open.
    mentioned: Option<Instant>,
    /// The streams at shutdown, for the last export of metrics.
    last: Option<(Instant, Vec<StreamStatus>)>,
    reply: Sender<StreamProgress>,
    replies: Receiver<StreamProgress>,
    outputs: Arc<Outputs>,
}

impl Stalls {
    /// With a `stall_after` of zero, nothing is reported.
    pub fn new(stall_after: Duration, outputs: Arc<Outputs>) -> Self {
        let stall_after = if stall_after.is_zero() { Duration::MAX } else { stall_after };
        let look_every = (stall_after / LOOKS).clamp(*LOOK_EVERY.start(), *LOOK_EVERY.end());
        let (reply, replies) = mpsc::channel();
        Self {
            stall_after,
            look_every,
            looked_at: Instant::now(),
            lanes: HashMap::default(),
            open_spans: OpenSpanRules::new(outputs.statistics.clone()),
            mentioned: None,
            last: None,
            reply,
            replies,
            outputs,
        }
    }

    pub fn has_stall(&self) -> bool {
        self.lanes.values().any(|watch| watch.stall.is_some())
    }

    pub fn is_watching(&self) -> bool {
        !self.lanes.is_empty()
    }

    pub fn note_outcome(&mut self, entry: &PendingEntry, failure: Option<Untimed>) {
        let Some(exited) = entry.exited() else { return };
        self.open_spans.note_length(entry.position.name, exited - entry.entered);
        match (failure, self.lanes.get_mut(&entry.lane)) {
            (None | Some(Untimed::Unreliable), Some(watch)) => watch.advance(exited),
            (Some(Untimed::Timeout), _) => {
                let watch = self.lanes.entry(entry.lane).or_insert_with(|| LaneWatch::new(entry));
                watch.remember(Marks::of(entry));
            }
            _ => {}
        }
    }

    /// Call this before taking the pollers' answers, so that none is older than this news.
    pub fn take_progress(&mut self, entries: &Entries) {
        while let Ok(progress) = self.replies.try_recv() {
            if let (Err(fault), Some(watch)) = (progress.outcome, self.lanes.get(&progress.lane))
                && fault.is_sticky()
                && self.outputs.is_first_failure()
            {
                self.report_failure(fault, &watch.label, entries);
            }
            if let Some(watch) = self.lanes.get_mut(&progress.lane) {
                watch.take_progress(progress);
            }
        }
    }

    pub fn look_if_due(&mut self, entries: &Entries, now: Instant) {
        if now - self.looked_at >= self.look_every {
            self.look(entries, now);
        }
    }

    /// Brings each stream's front up to date, reports what has changed, and asks the pollers again.
    pub fn look(&mut self, entries: &Entries, now: Instant) {
        let passed =
            (now - std::mem::replace(&mut self.looked_at, now)).min(self.look_every + LATE_BY);
        let mut by_lane = HashMap::<LaneKey, Vec<(UniqueId, Marks)>>::default();
        for (&id, entry) in entries {
            self.lanes.entry(entry.lane).or_insert_with(|| LaneWatch::new(entry));
            by_lane.entry(entry.lane).or_default().push((id, Marks::of(entry)));
        }
        let mut lanes = std::mem::take(&mut self.lanes);
        lanes.retain(|lane, watch| {
            let pending = by_lane.remove(lane).unwrap_or_default();
            let was_waiting = watch.is_waiting();
            let had_front = watch.front.is_some();
            watch.find_front(pending.iter().map(|&(_, entry)| entry));
            let is_waiting = watch.is_waiting();
            let is_new_work = is_waiting && !was_waiting && watch.stall.is_none();
            if std::mem::take(&mut watch.has_moved) {
                self.report_progress(watch);
                watch.quiet = Duration::ZERO;
            } else if watch.front.is_none() || !had_front || is_new_work {
                (watch.stall, watch.quiet) = (None, Duration::ZERO);
            } else {
                watch.quiet += passed;
                self.report_if_stalled(watch, &pending);
            }
            if is_waiting && watch.quiet >= self.stall_after / 2 {
                // A read that was put off must not pass for a stall.
                hurry_reads();
            }
            if (is_waiting || watch.has_marks_held) && watch.asked.is_none() {
                self.ask(watch, pending, now);
            }
            (watch.front.is_some() || watch.has_marks_held) && !watch.probe.is_gone()
        });
        let is_in_long_work = |watch: &&LaneWatch| !watch.quiet.is_zero() && watch.is_waiting();
        let longest = lanes.values().filter(is_in_long_work).map(|watch| watch.quiet).max();
        let unseen_for = longest.map(|quiet| (quiet + 2 * self.look_every).as_secs_f64());
        self.outputs.statistics.activity.set_unseen_for(unseen_for);
        self.lanes = lanes;
    }

    fn ask(&self, watch: &mut LaneWatch, mut pending: Vec<(UniqueId, Marks)>, now: Instant) {
        pending.retain(|(_, entry)| !watch.has_reached(entry.entered));
        if pending.len() > STARTS_ASKED {
            pending.select_nth_unstable_by_key(STARTS_ASKED, |(_, entry)| entry.entered);
        }
        let starts = pending.into_iter().take(STARTS_ASKED).map(|(id, _)| id).collect();
        watch.asked = Some(now);
        watch.probe.ask(starts, now, self.reply.clone());
    }

    pub fn has_open_queries(&self) -> bool {
        self.lanes.values().any(|watch| watch.asked.is_some())
    }

    fn report_if_stalled(&mut self, watch: &mut LaneWatch, pending: &[(UniqueId, Marks)]) {
        let Some(front) = watch.front.filter(|_| watch.quiet >= self.stall_after) else { return };
        let names = self.outputs.statistics.rows.names();
        let Some(mut status) = watch.describe(&names) else { return };
        let has_work = front.unreached.is_some();
        status.raises_alert = has_work || self.open_spans.is_hung(front.entry, watch, &names);
        if watch.stall.is_some() {
            watch.stall = Some(status);
            return;
        }
        if status.progress == SpanProgress::Unknown && !watch.is_unanswered() {
            return;
        }
        let what = format!(
            "{} for {}: {}",
            self.subject(&status),
            duration(status.quiet_for),
            status.progress_words()
        );
        if has_work || self.open_spans.should_have_ended(front.entry, pending, watch.quiet, &names)
        {
            let warn =
                move || tracing::warn!(target: TARGET, parent: None, "no progress on {what}");
            watch.stall = self.outputs.notices.repeatable(warn).then_some(status);
        } else if self.mentioned < Some(front.entry.entered) {
            self.mentioned = Some(front.entry.entered);
            let note =
                move || tracing::info!(target: TARGET, parent: None, "nothing new on {what}");
            self.outputs.notices.repeatable(note);
        }
    }

    fn report_progress(&self, watch: &mut LaneWatch) {
        let Some(stall) = watch.stall.take() else { return };
        let (subject, after) = (self.subject(&stall), duration(watch.quiet.as_secs_f64()));
        let message =
            format!("progress again on {subject}, after {after} at {}", stall.span_words());
        // This is a warning so that no filter shows the stall without its end.
        self.outputs
            .notices
            .repeatable(move || tracing::warn!(target: TARGET, parent: None, "{message}"));
    }

    fn subject(&self, status: &StreamStatus) -> String {
        let rank = self.outputs.statistics.rank.map(|place| format!(" of rank {}", place.rank));
        status.stream_words() + &rank.unwrap_or_default()
    }

    /// The streams as they were at the last look.
    pub fn streams(&self) -> Vec<StreamStatus> {
        if let Some((stopped, streams)) = &self.last {
            return if stopped.elapsed() < LAST_VALID_FOR { streams.clone() } else { Vec::new() };
        }
        let names = self.outputs.statistics.rows.names();
        let mut streams =
            Vec::from_iter(self.lanes.values().filter_map(|watch| watch.describe(&names)));
        streams.sort_by_key(|stream| (stream.device, stream.stream));
        streams
    }

    pub fn stop(&mut self) {
        self.last = Some((Instant::now(), self.streams()));
        self.lanes.clear();
        self.outputs.statistics.activity.set_unseen_for(None);
    }

    /// Warns of an error that has ended the context of `stream`, with the spans that it came from.
    pub fn report_failure(&self, fault: Fault, stream: &StreamLabel, entries: &Entries) {
        let pending = entries.values().map(|entry| (&*entry.stream.label, Marks::of(entry)));
        let timed_out =
            self.lanes.values().flat_map(|w| w.given_up().map(|entry| (&*w.label, entry)));
        let device = |stream: &StreamLabel| stream.device().map(|device| device.number());
        let mut suspects =
            Vec::from_iter(pending.chain(timed_out).filter(|s| device(s.0) == device(stream)));
        // A span is finished after those inside it, and an open one last of all.
        suspects.sort_by_key(|(_, entry)| {
            (entry.exited.is_none(), entry.exited, Reverse(entry.entered))
        });
        let names = self.outputs.statistics.rows.names();
        let words = |(stream, entry): &(&StreamLabel, Marks)| {
            let status = entry.describe(stream, SpanProgress::Unknown, &names)?;
            Some(format!("{} on {}", status.span_words(), self.subject(&status)))
        };
        let mut named = Vec::from_iter(suspects.iter().filter_map(words).take(SPANS_NAMED));
        named.extend(
            (suspects.len() > SPANS_NAMED)
                .then(|| format!("and {} more", suspects.len() - SPANS_NAMED)),
        );
        let cause = match named.is_empty() {
            true => "No GPU span was unfinished, so it came from work outside them".into(),
            false => format!(
                "These spans were on the device, or had only just finished: {}",
                named.join("; ")
            ),
        };
        self.outputs.explain_as(
            "sticky",
            fault.reason(),
            format_args!("{fault}, which ends the context. {cause}"),
        );
    }
}
