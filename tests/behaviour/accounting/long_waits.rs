//! Long queues, and futures that spin behind a kernel.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tracing::Instrument;

use super::{Resolved, total};
use crate::support::*;

#[test]
#[ignore = "takes 48 s; .ci/run runs it"]
fn a_queue_that_outlasts_the_default_timeout_loses_no_time_while_it_moves() {
    let outcome = Program::new().run(|| {
        let (resolved, gpu) = (Resolved::default(), Gpu::new());
        let telemetry = resolved.builder().init().unwrap();
        gpu.hold();
        for _ in 0..4 {
            info_span!("request", tenant = "acme").in_scope(|| gpu.timed("job", ms(12_000)));
        }
        sim::release();
        sleep(ms(48_000));
        drop(telemetry);
        assert_near(resolved.bill("acme"), 48.0, 1e-3);
    });
    assert_near(total(&outcome, "gpu.time", &[]), 48.0, 1e-3);
    assert_eq!(outcome.named("request").iter().filter(|s| s.has("request.gpu_time")).count(), 4);
}

#[test]
fn a_timeout_that_the_user_chose_holds_however_the_queue_moves() {
    let outcome = Program::new().run(|| {
        let telemetry = tracing_gpu::builder().pending_timeout(ms(1500)).init().unwrap();
        let gpu = Gpu::new();
        (0..20).for_each(|_| gpu.timed("job", ms(500)));
        assert!(telemetry.flush(ms(8000)));
    });
    let jobs = outcome.named("job");
    assert!(jobs[0].has("gpu.duration") && jobs[19].untimed() == "timeout");
}

#[test]
fn a_future_that_spins_behind_a_kernel_takes_few_events_and_none_of_anothers_time() {
    let outcome = Program::new().run(|| {
        let (resolved, gpu) = (Resolved::default(), Gpu::new());
        let telemetry = resolved.builder().init().unwrap();
        let spin = std::future::poll_fn(|_| Poll::<()>::Pending);
        let work = async {
            gpu.launch(ms(1000));
            spin.await
        };
        let span = info_span!("request", tenant = "spinning", gpu.stream = gpu.id());
        let mut future = Box::pin(work.instrument(span));
        gpu.hold();
        for poll in 0..100_000 {
            assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            if poll % 1000 == 999 {
                let _other = info_span!("request", tenant = "other").entered();
                gpu.timed("forward", Duration::from_micros(512));
            }
        }
        drop(future);
        sim::release();
        drop(telemetry);
        assert!(sim::get("events_peak") < 8000, "{}", sim::get("events_peak"));
        assert_near(resolved.bill("spinning"), 1.0, 1e-4);
        assert_near(resolved.bill("other"), 0.0512, 1e-4);
    });
    assert!(outcome.spans.iter().all(|span| !span.has("gpu.untimed")));
    assert_eq!(outcome.warnings(), [""; 0]);
}
