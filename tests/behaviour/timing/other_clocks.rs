//! `DeviceClock`, on a device that is a thread with a queue and keeps its own record of the truth.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tracing::{Span, info_span};
use tracing_gpu::{Bound, ClockError, ClockReading, DeviceClock, Stream, builder, share_batch};

use crate::support::*;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
struct Npu {
    queue: Sender<Work>,
    powered_on: Instant,
    gives_starts: bool,
    /// What goes wrong, and in which call.
    fault: Arc<Mutex<&'static str>>,
    begun: Arc<AtomicUsize>,
    /// Each live mark holds a clone.
    marks: Arc<()>,
}

struct Stamp(Receiver<Instant>, #[expect(dead_code)] Arc<()>);

impl Npu {
    fn new(gives_starts: bool) -> Self {
        let (queue, work) = channel::<Work>();
        std::thread::spawn(move || work.into_iter().for_each(|work| work()));
        let (fault, begun, marks) = Default::default();
        Self { queue, powered_on: Instant::now(), gives_starts, fault, begun, marks }
    }

    fn stream(&self) -> Stream {
        Stream::from_clock(self.clone(), 3, "NPU")
    }

    fn launch(&self, length: Duration) {
        self.queue.send(Box::new(move || sleep(length))).unwrap();
    }

    /// The device does nothing more until the result is dropped.
    fn hold(&self) -> Sender<()> {
        let (release, released) = channel();
        self.queue.send(Box::new(move || _ = released.recv())).unwrap();
        release
    }

    fn stamp(&self) -> Stamp {
        let (sender, stamp) = channel();
        self.queue.send(Box::new(move || _ = sender.send(Instant::now()))).unwrap();
        Stamp(stamp, self.marks.clone())
    }

    fn fail_if_told(&self, call: &str) -> Result<(), ClockError> {
        let fault = *self.fault.lock().unwrap();
        match fault.strip_prefix(call) {
            Some(" panics") => panic!("as asked"),
            Some(" fails") => Err(ClockError::Failed("the bus fell off".into())),
            Some(" is empty") => Err(ClockError::Empty),
            Some(" refuses") => Err(ClockError::Unsupported("this model has no timer".into())),
            _ => Ok(()),
        }
    }
}

impl DeviceClock for Npu {
    type Begun = Stamp;
    type Ended = [Stamp; 2];

    fn begin(&self) -> Result<Stamp, ClockError> {
        // A framework has spans and events of its own.
        info_span!("inside the framework").in_scope(|| tracing::debug!("begin"));
        self.begun.fetch_add(1, SeqCst);
        self.fail_if_told("begin").map(|()| self.stamp())
    }

    fn end(&self, begun: Stamp) -> Result<[Stamp; 2], ClockError> {
        self.fail_if_told("end").map(|()| [begun, self.stamp()])
    }

    fn read(&self, ended: [Stamp; 2]) -> Result<ClockReading, ClockError> {
        let [start, end] = ended.map(|stamp| stamp.0.recv().unwrap());
        self.fail_if_told("read")?;
        let lies = *self.fault.lock().unwrap() == "read lies";
        let reading = ClockReading::lasting(if lies { ms(3_600_000) } else { end - start });
        Ok(if self.gives_starts { reading.starting_at(start - self.powered_on) } else { reading })
    }
}

fn on(stream: &Stream, name: &str) -> Span {
    info_span!("named", otel.name = name, gpu.stream = stream.id())
}

#[test]
fn its_spans_get_what_cudas_do_with_no_driver_and_each_child_is_where_the_work_ran() {
    side_by_side(&["starts", "durations"], |case| {
        let outcome = Program::new().without_driver().run_case(case, |case| {
            let (telemetry, npu) = (init(), Npu::new(case == "starts"));
            let (stream, mut random) = (npu.stream().named("queue"), fastrand::Rng::with_seed(16));
            for n in 1..=40 {
                let _step = telemetry.step(n);
                for (name, length) in [("forward", 2..6), ("backward", 20..30)] {
                    let (span, length) = (on(&stream, name), ms(random.u64(length)));
                    let id = format!("{name} {n}");
                    let work = move || {
                        let began = wall_seconds();
                        sleep(length);
                        println!("truth {id} {began} {}", wall_seconds());
                    };
                    span.in_scope(|| npu.queue.send(Box::new(work)).unwrap());
                }
            }
            let summary = telemetry.shutdown(AMPLE).summary;
            assert_eq!(summary.timer("backward").unwrap().gpu.unwrap().count, 40);
            assert_eq!((summary.devices[0].ordinal, &*summary.devices[0].name), (3, "NPU"));
            let verdict = summary.verdict.unwrap();
            assert_eq!((verdict.bound, verdict.span.as_deref()), (Bound::Gpu, Some("backward")));
        });
        let (mut total, mut slack) = (0.0, Vec::new());
        let truths = Vec::from_iter(outcome.stdout.lines().filter_map(|l| l.split_once("truth ")));
        assert_eq!(truths.len(), 80);
        for (_, truth) in truths {
            let [name, step, began, ended] = Vec::from_iter(truth.split(' '))[..] else { panic!() };
            let [began, ended]: [f64; 2] = [began, ended].map(|text| text.parse().unwrap());
            let mut spans = outcome.named(name).into_iter();
            let span = spans.find(|span| span.int("step.number").to_string() == step).unwrap();
            let (child, seconds) = (outcome.device_child(span), span.double("gpu.duration"));
            assert_eq!((span.text("hw.id"), span.int("gpu.device")), ("NPU-3", 3));
            // The window holds the work, wherever within its stated error it lies.
            let start = child.start_time_unix_nano as f64 / 1e9;
            let latest_end = start + child.seconds() + child.double("gpu.placement_error");
            assert!(start < began + 1e-3 && ended < latest_end + 1e-3, "{truth}: {child:?}");
            slack.push((seconds - (ended - began)).abs());
            total += seconds;
        }
        slack.sort_by(f64::total_cmp);
        assert!(slack[40] < 1e-3, "{slack:?}");
        assert_near(
            outcome.value("gpu.time", &[("timer.name", "backward")]).unwrap()
                + outcome.value("gpu.time", &[("timer.name", "forward")]).unwrap(),
            total,
            1e-6,
        );
        assert_eq!(outcome.histogram("forward", "gpu").unwrap().count, 40);
        assert_eq!(outcome.warnings(), [""; 0]);
    });
}

#[test]
fn only_spans_that_name_it_are_timed_and_a_request_pays_for_each_window_once() {
    let outcome = Program::new().run(|| {
        let (telemetry, npu) = (init(), Npu::new(true));
        let (stream, request) = (npu.stream(), info_span!("request"));
        request.in_scope(|| {
            let (_outer, _plain) = (on(&stream, "outer").entered(), info_span!("plain").entered());
            on(&stream, "inner").in_scope(|| npu.launch(ms(50)));
        });
        let batch = on(&stream, "batch");
        share_batch(&batch, [(&request, 1)]);
        batch.in_scope(|| npu.launch(ms(5)));
        drop((batch, request));
        assert_eq!(npu.begun.load(SeqCst), 3);
        telemetry.shutdown(AMPLE);
    });
    assert_eq!(outcome.span("plain").gpu_keys(), [""; 0]);
    let [outer, inner, batch] =
        ["outer", "inner", "batch"].map(|name| outcome.span(name).double("gpu.duration"));
    assert!(outer >= inner && inner >= 0.05);
    assert_near(outcome.span("request").double("request.gpu_time"), outer + batch, 1e-9);
}

#[test]
fn a_window_with_no_time_says_why_once_and_harms_no_other_stream() {
    for (fault, reason, words) in [
        ("begin refuses", "unsupported", "NPU-3 have no GPU time (unsupported): this model has no"),
        ("begin fails", "device_error", "the bus fell off"),
        ("end fails", "device_error", "the bus fell off"),
        ("read fails", "device_error", "the bus fell off"),
        ("read is empty", "empty", "measured no work"),
        ("read lies", "unreliable", "its clock gave 3600s"),
        ("begin panics", "device_error", "its clock panicked"),
        ("end panics", "device_error", "its clock panicked"),
        ("read panics", "device_error", "its clock panicked"),
    ] {
        let outcome = Program::new().run_case(fault, |fault| {
            std::panic::set_hook(Box::new(|panic| println!("{panic}")));
            let (telemetry, gpu, npu, other) = (init(), Gpu::new(), Npu::new(true), Npu::new(true));
            let (stream, healthy) = (npu.stream(), other.stream());
            *npu.fault.lock().unwrap() = fault.to_owned().leak();
            for _ in 0..5 {
                on(&stream, "faulty").in_scope(|| npu.launch(ms(1)));
                on(&healthy, "healthy").in_scope(|| other.launch(ms(1)));
                gpu.timed("cuda", ms(1));
            }
            assert!(telemetry.flush(AMPLE));
            *npu.fault.lock().unwrap() = "";
            on(&stream, "later").in_scope(|| npu.launch(ms(1)));
            assert!(telemetry.shutdown(AMPLE).summary.timer("faulty").unwrap().gpu.is_none());
            eventually("no mark left", || (Arc::strong_count(&npu.marks) == 2).then_some(()));
        });
        let reasons = Vec::from_iter(outcome.named("faulty").iter().map(|span| span.untimed()));
        assert_eq!(reasons, [reason; 5], "{fault}");
        assert_eq!(
            outcome.value("tracing_gpu.untimed", &[("error.type", reason)]).map(|n| n >= 5.0),
            Some(true)
        );
        for name in ["healthy", "cuda"] {
            assert_eq!(outcome.named(name).iter().filter(|s| s.has("gpu.duration")).count(), 5);
        }
        let panics = fault.ends_with("panics");
        assert_eq!(outcome.span("later").has("gpu.duration"), !panics, "{fault}");
        assert_eq!(outcome.stdout.matches("as asked").count(), usize::from(panics));
        outcome.assert_one_warning(words);
    }
}

#[test]
fn a_read_that_blocks_is_a_stall_and_leaves_room_and_time_for_the_other_streams() {
    let outcome = Program::new().run(|| {
        let options = builder().max_pending(64).pending_timeout(ms(1500)).stall_after(ms(500));
        let (telemetry, gpu, npu) = (options.init().unwrap(), Gpu::new(), Npu::new(true));
        let (stream, release) = (npu.stream(), npu.hold());
        (0..200).for_each(|_| on(&stream, "stuck").in_scope(|| npu.launch(Duration::ZERO)));
        (0..20).for_each(|_| gpu.timed("cuda", ms(1)));
        let gpu_count = |name| Some(telemetry.summary().timer(name)?.gpu?.count);
        eventually("CUDA's times", || gpu_count("cuda").filter(|&count| count == 20));
        eventually("a stall", || telemetry.status().streams.into_iter().find(|s| s.is_stalled));
        assert!(telemetry.flush(AMPLE));
        (0..200).for_each(|_| drop(on(&stream, "stuck").entered()));
        assert!(npu.begun.load(SeqCst) <= 33);
        drop(release);
        eventually("its end", || telemetry.status().streams.is_empty().then_some(()));
        on(&stream, "later").in_scope(|| npu.launch(ms(1)));
        telemetry.shutdown(AMPLE);
    });
    let reasons = Vec::from_iter(outcome.named("stuck").iter().map(|span| span.untimed()));
    assert!(
        reasons.contains(&"timeout") && reasons.iter().all(|r| ["timeout", "overflow"].contains(r))
    );
    assert!(outcome.span("later").has("gpu.duration"));
    for words in ["no progress on", "progress again", "clock has not answered"] {
        assert_eq!(outcome.warnings().iter().filter(|w| w.contains(words)).count(), 1, "{words}");
    }
}

#[test]
fn skipped_steps_never_reach_the_clock_and_an_open_span_is_no_stall() {
    let outcome = Program::new().run(|| {
        let options = builder().time_one_in(4).stall_after(ms(200));
        let (telemetry, npu) = (options.init().unwrap(), Npu::new(true));
        let stream = npu.stream();
        for n in 0..40 {
            let _step = telemetry.step(n);
            on(&stream, "work").in_scope(|| npu.launch(Duration::ZERO));
        }
        assert_eq!(npu.begun.load(SeqCst), 10);
        telemetry.set_time_one_in(1);
        let serving = on(&stream, "serving").entered();
        sleep(ms(1000));
        assert!(telemetry.status().streams.iter().all(|stream| !stream.is_stalled));
        telemetry.shutdown(AMPLE);
        // The window that was never ended is dropped, and then the clock.
        drop((serving, stream));
        eventually("the clock's end", || (Arc::strong_count(&npu.marks) == 1).then_some(()));
    });
    assert_eq!(outcome.named("work").iter().filter(|span| span.has("gpu.duration")).count(), 10);
}

#[test]
fn devices_with_one_number_and_different_names_are_kept_apart() {
    let timeline = scratch().join("timeline.json");
    Program::new().env("TRACING_GPU_TIMELINE", &timeline).run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        gpu.timed("cuda", ms(1));
        for name in ["NPU", "DSP", "NPU"] {
            let device = Npu::new(true);
            let stream = Stream::from_clock(device.clone(), 0, name);
            on(&stream, name).in_scope(|| device.launch(ms(1)));
        }
        let summary = telemetry.shutdown(AMPLE).summary;
        let mut names = Vec::from_iter(summary.devices.iter().map(|device| &*device.name));
        names.sort();
        assert_eq!(names, ["DSP", "NPU", "Simulated GPU A"]);
        for (timer, id) in [("NPU", "NPU-0"), ("DSP", "DSP-0")] {
            assert_eq!(Vec::from_iter(summary.timer(timer).unwrap().devices.keys()), [id]);
        }
    });
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(timeline).unwrap()).unwrap();
    let group_of = |slice: &str| {
        let on_device =
            events.iter().find(|e| e["name"] == slice && e["args"]["gpu.duration"].is_f64());
        let pid = &on_device.unwrap()["pid"];
        let group = events.iter().rfind(|e| e["name"] == "process_name" && e["pid"] == *pid);
        group.unwrap()["args"]["name"].as_str().unwrap()
    };
    let expected = ["GPU 0: Simulated GPU A", "GPU 0: NPU", "GPU 0: DSP"];
    assert_eq!(["cuda", "NPU", "DSP"].map(group_of), expected);
}
