//! Holds each thing that a verdict says against what the model of its loop really did.

use std::collections::BTreeMap;

use example_support::loops::{Phase, Run, WARM_UP, card_of, generate, generate_sloppy};

use super::observer::judge;
use crate::analysis::verdict::*;

/// A claim that something takes time is false if it takes less of it than this.
const NEGLIGIBLE: f64 = 0.05;

#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    pub right: usize,
    pub unclear: usize,
    pub wrong: usize,
}

impl Score {
    /// That of the first `count` loops with a clear cause, from `FIRST_SEED` on.
    pub fn of(is_sloppy: bool, count: usize) -> Self {
        let generate = if is_sloppy { generate_sloppy } else { generate };
        let first_seed = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
        let (mut scores, mut tried) = (BTreeMap::<&str, Self>::new(), 0);
        let clear = (first_seed..).filter_map(|seed| {
            let steps = if seed % 25 == 0 { 600 } else { 40 + seed as usize % 60 };
            let program = generate(seed, steps, 0.02);
            tried += 1;
            Some((program.clear_cause()?, seed, program))
        });
        let (mut reasons, mut synchronises, mut idle_shares, mut idle_shares_off) = (0, 0, 0, 0);
        for (cause, seed, program) in clear.take(count) {
            let run = program.run();
            let (truth, (_, verdict)) = (Truth::new(&run, cause), judge(&run, is_sloppy, seed));
            let mistake = truth.mistake_in(&verdict);
            if mistake.is_some() || verdict.bound == Bound::Unclear {
                let (outcome, features) = (mistake.unwrap_or("unclear"), &program.features);
                println!("{outcome}: seed {seed}, {features:?}, {cause:?}\n  {verdict}");
            }
            for feature in program.features.iter().copied().chain(["all loops"]) {
                let score = scores.entry(feature).or_default();
                match (mistake, verdict.bound) {
                    (Some(_), _) => score.wrong += 1,
                    (None, Bound::Unclear) => score.unclear += 1,
                    (None, _) => score.right += 1,
                }
            }
            reasons += usize::from(verdict.reason.is_some());
            synchronises += usize::from(verdict.waits_in.is_some());
            if let Some(idle) = verdict.gpu_idle {
                idle_shares += 1;
                if !truth.has_card_as_idle(idle) {
                    println!(
                        "wrong idle: seed {seed}, {:?}, {cause:?}\n  {verdict}",
                        program.features
                    );
                    idle_shares_off += 1;
                }
            }
        }
        scores.iter().for_each(|(feature, score)| println!("{score:?} {feature}"));
        println!("{} of {tried} loops had no clear cause", tried - count);
        println!("{reasons} of the verdicts have a reason, and {synchronises} a synchronise");
        println!("{idle_shares_off} of {idle_shares} idle shares are off by over 12 points");
        scores["all loops"]
    }
}

struct Truth<'a> {
    run: &'a Run,
    cause: Phase,
    after_warm_up: Interval,
}

impl<'a> Truth<'a> {
    fn new(run: &'a Run, cause: Phase) -> Self {
        let start = run.steps[WARM_UP - 1].completed;
        Self { run, cause, after_warm_up: start..start + run.seconds() }
    }

    fn share(&self, times: impl Iterator<Item = Interval>) -> f64 {
        Union::from_iter(times).seconds_within(self.after_warm_up.clone()) / self.run.seconds()
    }

    fn mistake_in(&self, verdict: &Verdict) -> Option<&'static str> {
        let Self { run, cause, .. } = self;
        // Work in no GPU span can be named only as that.
        let is_untimed = run.kernels.iter().any(|k| k.span == cause.span && !k.is_timed);
        let span = cause.span.filter(|_| !(cause.is_on_gpu && is_untimed));
        let bound = if cause.is_on_gpu { Bound::Gpu } else { Bound::Host };
        let waits = run.synchronises.iter().filter(|wait| wait.0 == verdict.waits_in.as_deref());
        if ![bound, Bound::Unclear].contains(&verdict.bound) {
            Some("wrong side")
        } else if verdict.bound == bound && ![span, cause.span].contains(&verdict.span.as_deref()) {
            Some("wrong span")
        } else if verdict.reason.is_some_and(|reason| !self.bears_out(reason)) {
            Some("wrong reason")
        } else if verdict.to_string().contains("something there synchronises")
            && self.share(waits.map(|wait| wait.1.clone())) < NEGLIGIBLE
        {
            Some("wrong synchronise")
        } else {
            // These loops are the same from start to end.
            verdict.shift.is_some().then_some("wrong shift")
        }
    }

    fn bears_out(&self, reason: Reason) -> bool {
        let Run { kernels, host_work, spans, .. } = self.run;
        let own = host_work.iter().filter(|work| work.0 == self.cause.span);
        let on_host = Union::from_iter(own.map(|work| work.1.clone()));
        let on_gpu = Union::from_iter(kernels.iter().map(|kernel| kernel.ran.clone()));
        let is_hidden = on_gpu.seconds_shared_with(&on_host) > on_host.seconds() / 2.0;
        let untimed = kernels.iter().filter(|kernel| !kernel.is_timed);
        match reason {
            Reason::IdleGpu => !is_hidden,
            Reason::HiddenGpuWork => is_hidden,
            Reason::NoGpuSpans => spans.iter().all(|span| span.device.is_none()),
            Reason::UntimedWork => self.share(untimed.map(|k| k.ran.clone())) >= NEGLIGIBLE,
        }
    }

    fn has_card_as_idle(&self, idle: f64) -> bool {
        (0..2).any(|card| {
            let own = self.run.kernels.iter().filter(|kernel| card_of(kernel.stream) == card);
            let work = self.share(own.map(|kernel| kernel.ran.clone()));
            work > 0.0 && (1.0 - work - idle).abs() <= 0.12
        })
    }
}
