mod authority;
mod backends;
mod binaries;
mod own_pipeline;
mod plain_stream;
mod program;
mod received;
mod receiver;
mod relay;
pub mod sim;

use std::time::{Duration, Instant, UNIX_EPOCH};

pub use authority::TestAuthority;
pub use backends::{Backends, tag};
pub use binaries::{
    build, cargo, compile, example, in_browser, readme_program, repository, scratch,
};
pub use own_pipeline::{Kept, install, provider_of};
pub use plain_stream::PlainStream;
pub use program::{Outcome, Program, end_abruptly, is_the_program};
pub use received::{Attributes, SpanTimes};
pub use receiver::{Answer, Receiver, Seen};
pub use relay::Relay;
pub use sim::Gpu;
pub use std::thread::sleep;
pub use tracing::info_span;
pub use tracing_gpu::Stream;

/// A deadline that a healthy run never meets.
pub const AMPLE: Duration = Duration::from_secs(30);

pub const PROTOCOLS: [&str; 2] = ["http/protobuf", "grpc"];

pub const WITH_JSON: [&str; 3] = ["http/protobuf", "grpc", "http/json"];

pub const MIB: f64 = (1 << 20) as f64;

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Since 1970, like the times of spans and of the simulator's kernels.
pub fn wall_seconds() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

pub fn init() -> tracing_gpu::Telemetry {
    tracing_gpu::init().unwrap()
}

pub fn on_thread(name: &str, work: impl FnOnce() + Send) {
    std::thread::scope(|s| {
        drop(std::thread::Builder::new().name(name.into()).spawn_scoped(s, work))
    });
}

/// Runs a slow test for all `cases` at once.
pub fn side_by_side(cases: &[&'static str], test: impl Fn(&'static str) + Sync) {
    let name = std::thread::current().name().unwrap().to_owned();
    if is_the_program() {
        return test("");
    }
    std::thread::scope(|threads| {
        for case in cases {
            let (thread, test) = (std::thread::Builder::new().name(name.clone()), &test);
            thread.spawn_scoped(threads, move || test(case)).unwrap();
        }
    });
}

/// A whole program. Its stream is still alive for the last sample.
pub fn one_span() {
    let (telemetry, gpu) = (init(), Gpu::new());
    gpu.timed("work", ms(1));
    drop(telemetry);
}

#[track_caller]
pub fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{actual} is not {expected} ± {tolerance}");
}

#[track_caller]
pub fn assert_between(actual: f64, [least, most]: [f64; 2], tolerance: f64) {
    let allowed = least - tolerance..=most + tolerance;
    assert!(allowed.contains(&actual), "{actual} is not from {least} to {most} ± {tolerance}");
}

/// The promised accuracy: 2 µs or 1 ppm.
#[track_caller]
pub fn assert_true_duration(actual: f64, truth: Duration) {
    assert_near(actual, truth.as_secs_f64(), f64::max(2e-6, truth.as_secs_f64() * 1e-6));
}

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(began.elapsed() < AMPLE, "gave up waiting for {what}");
        sleep(ms(20));
    }
}

/// Waits for these words on the program's own standard error, which `Program` has made a file.
#[track_caller]
pub fn await_console(words: &str) {
    let said = || std::fs::read("/proc/self/fd/2").unwrap();
    eventually(words, || String::from_utf8_lossy(&said()).contains(words).then_some(()));
}

/// The latest sample under this key of the flat snapshot.
pub fn gauge(telemetry: &tracing_gpu::Handle, key: &str) -> Option<f64> {
    telemetry.resources("").values.get(key).copied()
}

#[track_caller]
pub fn await_gauge(telemetry: &tracing_gpu::Handle, key: &str, value: Option<f64>) {
    eventually(&format!("{key} to be {value:?}"), || {
        (gauge(telemetry, key) == value).then_some(())
    });
}

/// A figure of this process, such as `Threads` or `VmRSS` in KiB.
pub fn status(name: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .split_once(&format!("{name}:"))
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}
