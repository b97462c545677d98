//! Tells a judge of a loop that ran in virtual time, as the layer and NVML would.

use std::sync::Arc;

use example_support::loops::{Kernel, Run, WARM_UP, card_of};
use fastrand::Rng;

use crate::analysis::names::NameId;
use crate::analysis::pace::{Pace, StepTimes};
use crate::analysis::verdict::*;

/// What the judge would be told of `run`, each record with the time at which it would be told.
fn observe(
    run: &Run,
    may_share: bool,
    random: &mut Rng,
    names: &mut Vec<Arc<str>>,
) -> Vec<(f64, Record)> {
    let mut id = |name: &str| {
        let known = names.iter().position(|known| **known == *name);
        NameId::new(known.unwrap_or_else(|| (names.push(name.into()), names.len() - 1).1))
    };
    // Each second has an anchor with an error of its own, and each event some noise.
    let (seed, noise) = (random.u64(..1 << 32), 30e-6 * random.f64());
    let mut place = |at: f64| {
        at + (Rng::with_seed(seed + at as u64).f64() - 0.5) * 160e-6 + (random.f64() - 0.5) * noise
    };
    let entries = Vec::from_iter(run.spans.iter().map(|span| {
        let device = span.device.clone().map(|(stream, ran)| {
            let start = place(ran.start).max(span.host.start);
            let ran = start..place(ran.end).max(start);
            OnDevice {
                stream: (stream as i64, None),
                ordinal: card_of(stream),
                ran,
                throttle: None,
            }
        });
        let (thread, depth) = (Lane::Thread(span.thread), span.depth as u16 + 1);
        Entry { device, ..Entry::on_host(id(span.name), thread, depth, span.host.clone()) }
    }));

    let (mut records, mut completions) = (Vec::new(), Vec::new());
    for (number, step) in run.steps.iter().enumerate() {
        let own = entries[step.spans.clone()].iter().filter(|e| e.thread == Lane::Thread(0));
        let ends = own.filter_map(|entry| entry.device.as_ref());
        let ends = ends.map(|device| (device.ran.end, Lane::Stream(device.stream)));
        let last = ends.chain([(step.host.end, Lane::Loop)]).max_by(|a, b| a.0.total_cmp(&b.0));
        completions.push((last.unwrap(), number, step.host.clone()));
        let entry = Entry::on_host(id("step"), Lane::Loop, 0, step.host.clone());
        records.push((step.host.end, Record::Entry(entry)));
    }
    completions.sort_by(|a, b| a.0.0.total_cmp(&b.0.0));
    let mut pace = Pace::new(0);
    for ((completed, last_lane), number, host) in completions {
        let times = StepTimes { began: host.start, ended: host.end, completed };
        let windows = pace.complete_step(&times, |_| Union::default()).unwrap();
        let (overlaps, is_unfinished) = (false, false);
        let step = CompletedStep {
            thread: Some(0),
            last_lane,
            completed,
            windows,
            overlaps,
            is_unfinished,
        };
        records.extend((number >= WARM_UP).then_some((completed + 0.02, Record::Step(step))));
    }
    records.extend(entries.into_iter().map(|entry| (entry.end() + 0.02, Record::Entry(entry))));
    records.extend(utilization(run, may_share, random));
    records.sort_by(|a, b| a.0.total_cmp(&b.0));
    records
}

/// One machine in four has no NVML. Samples are of 1/6 s or 1 s, in whole percents,
/// stamped up to a second late, and collected once a second.
fn utilization(run: &Run, may_share: bool, random: &mut Rng) -> Vec<(f64, Record)> {
    let (has_nvml, mut records) = (random.u8(..4) > 0, Vec::new());
    let (period, lag) = (if random.bool() { 1.0 / 6.0 } else { 1.0 }, random.f64());
    let cards = run.kernels.iter().map(|kernel| card_of(kernel.stream) + 1).max().unwrap();
    let is_copy = |kernel: &Kernel| matches!(kernel.span, Some("upload" | "copy_out"));
    for ordinal in (0..cards).filter(|_| has_nvml) {
        let own = run.kernels.iter().filter(|k| card_of(k.stream) == ordinal && !is_copy(k));
        let kernels = Union::from_iter(own.map(|kernel| kernel.ran.clone()));
        let has_other_process = random.u8(..10) == 0 && may_share;
        let others = if has_other_process { random.f64() } else { 0.0 };
        let mut end = random.f64() * period;
        while end.ceil() < run.steps.last().unwrap().completed {
            let own = kernels.seconds_within(end - lag - period..end - lag) / period;
            let fraction = ((own + others * (1.0 - own)) * 100.0).round() / 100.0;
            let sample =
                Utilization { ordinal, period: end - period..end, fraction, has_other_process };
            records.push((end.ceil(), Record::Utilization(sample)));
            end += period;
        }
    }
    records
}

/// With `may_share`, another process runs on one card in ten.
pub fn judge(run: &Run, may_share: bool, seed: u64) -> (Evidence, Verdict) {
    let (mut judge, mut names, no_pauses) = (Judge::default(), Vec::new(), Union::default());
    judge.expect_steps();
    judge.note_stream();
    for (now, record) in observe(run, may_share, &mut Rng::with_seed(seed), &mut names) {
        judge.add(record);
        judge.weigh_if_due(now, &no_pauses, &names);
    }
    let evidence = judge.evidence(None, &no_pauses, &names);
    let verdict = Verdict::of(&evidence).unwrap();
    (evidence, verdict)
}
