//! Runs steps on the simulator, for the tests of the verdict.

use std::time::Instant;

use tracing_gpu::{Bound, Telemetry, Verdict};

use crate::support::*;

pub struct Loop {
    pub telemetry: Telemetry,
    pub gpu: Gpu,
}

impl Loop {
    pub fn new() -> Self {
        let (telemetry, gpu) = (init(), Gpu::new());
        eventually("a device sample", || gauge(&telemetry, "cuda0/gpu.memory.total"));
        Self { telemetry, gpu }
    }

    pub fn steps(&self, count: u64, body: impl Fn()) -> Verdict {
        for n in 1..=count {
            let _step = self.telemetry.step(n);
            body();
        }
        self.verdict()
    }

    /// The GPU starts only when all the steps are queued, so a late host leaves no gap in its work.
    pub fn queued_steps(&self, count: u64, body: impl Fn()) -> Verdict {
        self.gpu.hold();
        for n in 1..=count {
            let _step = self.telemetry.step(n);
            body();
        }
        sim::release();
        self.verdict()
    }

    /// Long enough for NVML's utilisation to be about these steps.
    pub fn steps_for_seconds(&self, body: impl Fn()) -> Verdict {
        let began = Instant::now();
        for n in (1..).take_while(|_| began.elapsed() < ms(4500)) {
            let _step = self.telemetry.step(n);
            body();
        }
        self.verdict()
    }

    pub fn verdict(&self) -> Verdict {
        assert!(self.telemetry.flush(AMPLE));
        let summary = self.telemetry.summary();
        println!("{summary}");
        let rate = summary.throughput.and_then(|throughput| throughput.steps_per_second);
        if let Some((rate, verdict)) =
            rate.zip(summary.verdict.as_ref().filter(|v| v.left_out == 0.0))
        {
            assert_near(rate * verdict.seconds, verdict.steps as f64, 1e-3);
        }
        summary.verdict.unwrap()
    }
}

pub fn load(milliseconds: u64) {
    info_span!("load").in_scope(|| sleep(ms(milliseconds)));
}

pub fn simulate(settings: &str, body: impl FnOnce(Loop)) {
    Program::new().without_export().sim(settings).run(|| body(Loop::new()));
}

#[track_caller]
pub fn assert_verdict(verdict: &Verdict, bound: Bound, span: Option<&str>, words: &str) {
    assert_eq!((verdict.bound, verdict.span.as_deref()), (bound, span));
    assert!(verdict.to_string().contains(words), "{verdict}");
    let shares: f64 =
        verdict.shares.iter().map(|share| share.gpu + share.host + share.either).sum();
    assert_near(shares + verdict.left_out, 1.0, 1e-6);
}
