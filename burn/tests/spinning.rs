//! A clock that is read as burn's is on CUDA, by spinning until its window has finished.
//!
//! Its device is a schedule, so the truth is known exactly. It counts the time that it spins.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tracing_gpu::tracing::info_span;
use tracing_gpu::{ClockError, ClockReading, DeviceClock, Stream, Telemetry};

const AMPLE: Duration = Duration::from_secs(60);
const STALL_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Gpu(Arc<Mutex<State>>);

struct State {
    busy_until: Instant,
    /// How long each read has spun.
    spins: Vec<Duration>,
}

impl Gpu {
    fn new() -> (Self, Stream) {
        let state = State { busy_until: Instant::now(), spins: Vec::new() };
        let gpu = Self(Arc::new(Mutex::new(state)));
        (gpu.clone(), Stream::from_clock(gpu, 0, "spinning"))
    }

    /// Queues work, and returns when it will have finished.
    fn launch(&self, millis: u64) -> Instant {
        let until = &mut self.0.lock().unwrap().busy_until;
        *until = Instant::now().max(*until) + Duration::from_millis(millis);
        *until
    }

    fn run(&self, stream: &Stream, name: &str, millis: u64) -> Instant {
        info_span!("named", otel.name = name, gpu.stream = stream.id())
            .in_scope(|| self.launch(millis))
    }

    /// Waits for so many reads, without the flush that would hurry them.
    fn spins(&self, reads: usize) -> Vec<Duration> {
        let began = Instant::now();
        while self.0.lock().unwrap().spins.len() < reads {
            assert!(began.elapsed() < AMPLE, "the windows were not read");
            sleep(Duration::from_millis(5));
        }
        self.0.lock().unwrap().spins.clone()
    }
}

impl DeviceClock for Gpu {
    type Begun = Instant;
    type Ended = [Instant; 2];

    fn read_spins(&self) -> bool {
        true
    }

    fn begin(&self) -> Result<Instant, ClockError> {
        Ok(self.launch(0))
    }

    fn end(&self, start: Instant) -> Result<[Instant; 2], ClockError> {
        Ok([start, self.launch(0)])
    }

    fn read(&self, [start, end]: [Instant; 2]) -> Result<ClockReading, ClockError> {
        let spin = end.saturating_duration_since(Instant::now());
        while Instant::now() < end {
            std::hint::spin_loop();
        }
        self.0.lock().unwrap().spins.push(spin);
        Ok(ClockReading::lasting(end - start).finished_by(end))
    }
}

/// The tests take turns, since a flush hurries every clock.
fn telemetry() -> MutexGuard<'static, Telemetry> {
    static TELEMETRY: LazyLock<Mutex<Telemetry>> = LazyLock::new(|| {
        Mutex::new(tracing_gpu::builder().stall_after(STALL_AFTER).init().unwrap())
    });
    TELEMETRY.lock().unwrap_or_else(|failed| failed.into_inner())
}

#[test]
fn no_read_spins_once_the_first_step_has_shown_how_long_the_sections_take() {
    let (telemetry, (gpu, stream)) = (telemetry(), Gpu::new());
    for _ in 0..6 {
        for (name, millis) in [("forward", 120), ("backward", 300), ("optimizer", 5)] {
            gpu.run(&stream, name, millis);
        }
    }
    assert_eq!(gpu.spins(18)[3..], [Duration::ZERO; 15]);
    assert!(telemetry.flush(AMPLE));
    let backward = telemetry.summary().timer("backward").unwrap().gpu.unwrap();
    assert_eq!(backward.count, 6);
    assert!((backward.median - 0.3).abs() < 0.01, "{}", backward.median);
}

#[test]
fn a_flush_does_not_wait_for_a_read_that_was_put_off() {
    let (telemetry, (gpu, stream)) = (telemetry(), Gpu::new());
    gpu.run(&stream, "long", 1500);
    gpu.spins(1);
    gpu.run(&stream, "short", 1);
    assert!(telemetry.flush(STALL_AFTER / 3));
    assert_eq!(telemetry.summary().timer("short").unwrap().gpu.unwrap().count, 1);
}

#[test]
fn a_read_is_not_put_off_until_its_stream_seems_to_have_stalled() {
    let (_telemetry, (gpu, stream)) = (telemetry(), Gpu::new());
    gpu.run(&stream, "stalled", 2500);
    gpu.spins(1);
    let finished = gpu.run(&stream, "after the stall", 1);
    gpu.spins(2);
    assert!(finished.elapsed() < STALL_AFTER, "{:?}", finished.elapsed());
}
