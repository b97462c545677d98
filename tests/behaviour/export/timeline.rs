//! The timeline file, read by serde_json and by Perfetto itself.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::*;

const HOSTILE: &str = "a \"name\"\\,\n]\u{1b}[31m\u{7f} é 🦀";

struct File(Vec<Value>);

impl File {
    fn read(path: &Path) -> Self {
        Self(serde_json::from_slice(&fs::read(path).unwrap()).unwrap())
    }

    /// Those named `name` on the track named `track`.
    fn slices(&self, track: &str, name: &str) -> Vec<&Value> {
        let is_track = |e: &&Value| e["name"] == "thread_name" && e["args"]["name"] == track;
        let track = &self.0.iter().find(is_track).expect(track)["tid"];
        self.0
            .iter()
            .filter(|e| e["ph"] == "X" && e["tid"] == *track && e["name"] == name)
            .collect()
    }
}

fn writing() -> (Program, PathBuf) {
    let path = scratch().join("timeline.json");
    (Program::new().without_export().env("TRACING_GPU_TIMELINE", &path), path)
}

/// Is killed with 404 slices in its timeline, some of which cross.
fn killed_after_work() {
    let (telemetry, gpu) = (init(), Gpu::new());
    gpu.stream.clone().named("compute").id();
    gpu.hold();
    on_thread("trainer", || {
        for n in 1..=80 {
            let (_step, _outer) = (telemetry.step(n), gpu.span("outer").entered());
            gpu.timed(HOSTILE, ms(2));
        }
    });
    on_thread("crossing", || {
        let (first, second) = (gpu.span("first").entered(), gpu.span("second").entered());
        gpu.launch(ms(1));
        drop(first);
        gpu.launch(ms(1));
        drop(second);
    });
    sim::release();
    await_gauge(&telemetry, "cuda0/hw.temperature/gpu", Some(63.0));
    let path = std::env::var("TRACING_GPU_TIMELINE").unwrap();
    eventually("the file to grow unasked", || {
        let text = fs::read_to_string(&path).ok()?;
        (text.matches(r#""X""#).count() == 404 && text.contains("hw.temperature/gpu")).then_some(())
    });
    // SAFETY: it has no preconditions.
    unsafe { libc::raise(libc::SIGKILL) };
}

fn killed_timeline() -> PathBuf {
    let (program, path) = writing();
    let outcome = program.sim("temperature.0=63").may_fail().run(killed_after_work);
    assert_eq!(outcome.status.signal(), Some(libc::SIGKILL));
    path
}

#[test]
fn a_killed_process_leaves_its_threads_streams_and_gauges() {
    let file = File::read(&killed_timeline());
    let (host, device) =
        (file.slices("trainer", HOSTILE), file.slices("compute, from trainer", HOSTILE));
    assert_eq!((host.len(), device.len()), (80, 80));
    for (step, (host, device)) in (1..).zip(host.into_iter().zip(device)) {
        assert_near(device["dur"].as_f64().unwrap(), 2000.0, 400.0);
        assert_true_duration(device["args"]["gpu.duration"].as_f64().unwrap(), ms(2));
        assert!(
            device["ts"].as_f64() > host["ts"].as_f64() && device["args"]["step.number"] == step
        );
    }
    assert!(file.0.iter().any(|e| e["args"]["name"] == "GPU 0: Simulated GPU A"));
    let is_temperature = |e: &&Value| e["ph"] == "C" && e["name"] == "cuda0/hw.temperature/gpu";
    assert_eq!(file.0.iter().find(is_temperature).unwrap()["args"]["value"], 63.0);
}

#[test]
fn slices_show_their_spans_fields_on_the_host_and_on_the_device() {
    let (program, path) = writing();
    program.run(|| {
        // With no console and no export, nothing else has a use for the fields.
        let builder = tracing_gpu::builder().console(tracing_gpu::Console::Off);
        let (_telemetry, gpu) = (builder.init().unwrap(), Gpu::new());
        let (stream, long) = (gpu.stream.clone().named("compute").id(), "é".repeat(10_000));
        on_thread("worker", || {
            let late = tracing::field::Empty;
            let span = info_span!(
                "work", gpu.stream = stream, long, text = HOSTILE, shape = ?[2, 3], rows = 7u64,
                loss = f64::NAN, cached = true, late
            );
            span.in_scope(|| gpu.launch(ms(1)));
            span.in_scope(|| _ = span.record("late", -1).record("rows", 8));
        });
    });
    let file = File::read(&path);
    for track in ["worker", "compute, from worker"] {
        let [first, second] = file.slices(track, "work")[..] else { panic!("{track}") };
        let fields = ["text", "shape", "rows", "loss", "cached", "late"];
        let of = |slice: &Value| Value::from_iter(fields.map(|name| slice["args"][name].clone()));
        assert_eq!(of(first), serde_json::json!([HOSTILE, "[2, 3]", 7, "NaN", true, null]));
        assert_eq!(of(second), serde_json::json!([HOSTILE, "[2, 3]", 8, "NaN", true, -1]));
        // Three fields share 1,024 bytes, and no character is cut in half.
        assert_eq!(first["args"]["long"], "é".repeat(170) + "…");
    }
}

fn ask_perfetto(timeline: &Path, queries: &[&str]) -> Value {
    in_browser("perfetto_query.py", &[&[timeline.to_str().unwrap()], queries].concat())
}

#[test]
#[ignore = "needs Chromium and Perfetto's page; .ci/run runs it"]
fn perfetto_opens_it_without_errors_even_if_cut_in_the_middle_of_a_write() {
    let path = killed_timeline();
    let queries = [
        "select name from stats where severity != 'info' and value > 0",
        "select count(*) from slice",
        "include perfetto module slices.with_context; \
         select process_name, thread_name, name, depth, count(*) from thread_slice \
         where name like 'a %' group by 1, 2, 3, 4",
        "select value from counter join track on track_id = track.id \
         where name = 'cuda0/hw.temperature/gpu value'",
    ];
    let hostile = serde_json::json!([
        ["GPU 0: Simulated GPU A", "compute, from trainer", HOSTILE, 1, 80],
        ["Host", "trainer", HOSTILE, 2, 80]
    ]);
    assert_eq!(ask_perfetto(&path, &queries), serde_json::json!([[], [[404]], hostile, [[63]]]));

    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, &text[..text.rfind(r#""X""#).unwrap()]).unwrap();
    assert_eq!(ask_perfetto(&path, &queries[1..2])[0][0][0], 403);
}

#[test]
fn it_ends_at_its_limit_and_counts_the_rest() {
    let (program, path) = writing();
    let outcome = program.run(|| {
        let telemetry = tracing_gpu::builder().timeline_limit(20_000).init().unwrap();
        on_thread("busy", || (0..1000).for_each(|_| drop(info_span!("work").entered())));
        assert!(telemetry.flush(AMPLE));
        on_thread("busy", || drop(info_span!("work").entered()));
        println!("lost {}.", telemetry.shutdown(AMPLE).slices_lost);
    });
    let kept = File::read(&path).slices("busy", "work").len();
    assert!((19_000..=20_000).contains(&fs::metadata(&path).unwrap().len()));
    assert!(outcome.stdout.contains(&format!("lost {}.", 1001 - kept)));
    outcome.assert_one_warning("TRACING_GPU_TIMELINE_LIMIT");
}

#[test]
fn a_full_disk_leaves_what_was_written_and_one_warning() {
    let (program, path) = writing();
    let outcome = program.run(|| {
        let telemetry = init();
        on_thread("early", || drop(info_span!("work").entered()));
        assert!(telemetry.flush(AMPLE));
        let limit = libc::rlimit { rlim_cur: 30_000, rlim_max: 30_000 };
        // SAFETY: the pointer is to a live local, and the signal has no handler to replace.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
        }
        (0..1000).for_each(|_| drop(info_span!("work").entered()));
        assert!(telemetry.shutdown(AMPLE).slices_lost > 0);
    });
    assert_eq!(File::read(&path).slices("early", "work").len(), 1);
    outcome.assert_one_warning("the timeline ends here");
}

#[test]
fn it_replaces_an_earlier_timeline_and_nothing_else() {
    Program::new().without_export().run(|| {
        let folder = scratch();
        let start = |name: &str| tracing_gpu::builder().timeline(folder.join(name)).build_parts();
        let refusal = |name: &str| start(name).unwrap_err().to_string();
        fs::write(folder.join("weights"), "[1, 2]").unwrap();
        assert!(refusal("weights").contains("is not a timeline"));
        assert_eq!(fs::read_to_string(folder.join("weights")).unwrap(), "[1, 2]");
        assert!(refusal("").contains("not a regular file"));
        assert!(refusal("weights/inside").starts_with("Builder::timeline="));
        for _ in 0..2 {
            let running = start("{pid}.json").unwrap();
            let _beside = start("{pid}.json").unwrap();
            assert!(refusal("{pid}.json").contains("being written already"));
            drop(running);
            let file = File::read(&folder.join(format!("{}.json", std::process::id())));
            assert_eq!(file.0.iter().filter(|event| event["args"]["name"] == "Host").count(), 1);
        }
    });
}

fn one_slice(name: &str) {
    let _telemetry = init();
    drop(info_span!("named", otel.name = name).entered());
}

/// The names of the files in `folder`, each with the names of its slices.
fn timelines_in(folder: &Path) -> Vec<String> {
    let describe = |entry: fs::DirEntry| {
        let File(events) = File::read(&entry.path());
        let slices = events.iter().filter(|event| event["ph"] == "X");
        let names = Vec::from_iter(slices.map(|slice| slice["name"].as_str().unwrap()));
        format!("{}: {}", entry.file_name().display(), names.join(" "))
    };
    let mut all = Vec::from_iter(fs::read_dir(folder).unwrap().flatten().map(describe));
    all.sort();
    all
}

#[test]
fn ranks_that_are_given_one_name_each_get_a_file() {
    let path = scratch().join("timeline.json");
    side_by_side(&["0", "1", "2", "3"], |rank| {
        (Program::new().without_export().env("TRACING_GPU_TIMELINE", &path))
            .env("RANK", rank)
            .env("WORLD_SIZE", "4")
            .run_case(rank, one_slice);
    });
    assert_eq!(
        timelines_in(path.parent().unwrap()),
        [
            "timeline.json: 0",
            "timeline.rank1.json: 1",
            "timeline.rank2.json: 2",
            "timeline.rank3.json: 3"
        ]
    );
}

#[test]
fn the_last_runs_timeline_survives_one_restart() {
    let path = scratch().join("timeline.json");
    for run in ["first", "crash", "restart"] {
        Program::new().without_export().env("TRACING_GPU_TIMELINE", &path).run_case(run, one_slice);
    }
    assert_eq!(
        timelines_in(path.parent().unwrap()),
        ["timeline.json: restart", "timeline.previous.json: crash"]
    );
}

#[test]
fn a_run_has_its_timeline_even_if_the_last_one_cannot_be_kept() {
    let path = scratch().join("timeline.json");
    let run = |name| {
        Program::new().without_export().env("TRACING_GPU_TIMELINE", &path).run_case(name, one_slice)
    };
    run("first");
    fs::create_dir(path.with_extension("previous.json")).unwrap();
    run("second").assert_one_warning("the last run's timeline is lost");
    assert!(File::read(&path).0.iter().any(|event| event["name"] == "second"));
}

#[test]
fn the_variable_can_say_off_or_name_the_home_folder_or_a_new_one() {
    for (value, written) in [("off", None), ("~/t.json", Some("home")), ("out/t.json", Some("out"))]
    {
        let folder = scratch();
        (Program::new().without_export().env("TRACING_GPU_TIMELINE", value))
            .env("HOME", folder.join("home"))
            .run_case(folder.to_str().unwrap(), |folder| {
                std::env::set_current_dir(folder).unwrap();
                one_slice("work");
            });
        let made = Vec::from_iter(fs::read_dir(&folder).unwrap().flatten().map(|e| e.path()));
        assert_eq!(made, Vec::from_iter(written.map(|name| folder.join(name))), "{value}");
        made.iter().for_each(|inner| assert_eq!(timelines_in(inner), ["t.json: work"]));
    }
}

#[test]
fn the_variable_can_say_on() {
    let folder = scratch();
    let program = Program::new().without_export().env("TRACING_GPU_TIMELINE", "1");
    program.run_case(folder.to_str().unwrap(), |folder| {
        std::env::set_current_dir(folder).unwrap();
        one_slice("work");
    });
    assert_eq!(timelines_in(&folder), ["timeline.json: work"]);
}

#[test]
fn the_limit_can_have_a_unit() {
    for (limit, bytes) in [("20kB", 20_000), ("0.05 MiB", 52_428), ("0.1", 104_857)] {
        let (program, path) = writing();
        program.env("TRACING_GPU_TIMELINE_LIMIT", limit).run(|| {
            let _telemetry = init();
            (0..5000).for_each(|_| drop(info_span!("work").entered()));
        });
        let size = fs::metadata(path).unwrap().len();
        assert!((bytes - 1000..=bytes).contains(&size), "{limit}: {size}");
    }
}

#[test]
fn a_limit_that_is_no_size_fails_at_init() {
    writing().0.env("TRACING_GPU_TIMELINE_LIMIT", "lots").run(|| {
        let error = tracing_gpu::init().unwrap_err().to_string();
        assert!(
            error.starts_with(r#"TRACING_GPU_TIMELINE_LIMIT="lots": "#) && error.contains("MiB")
        );
    });
}
