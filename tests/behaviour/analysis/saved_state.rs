//! Saving the summary's totals, and carrying on from them.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use tracing_gpu::{Bound, Error, Handle, Summary};

use crate::support::*;

/// Written by the first release that saved state. It must never be regenerated.
fn version_1() -> PathBuf {
    repository().join("tests/fixtures/state-v1.json")
}

/// Likewise. It is version 1's file, loaded by rank 1 of 2 on a throttled GPU and saved again.
fn version_2() -> PathBuf {
    repository().join("tests/fixtures/state-v2.json")
}

/// Likewise. It has 12 steps of 6 ms in `forward` and 2 ms in `backward`, all queued at once.
fn version_3() -> PathBuf {
    repository().join("tests/fixtures/state-v3.json")
}

/// Likewise. It is version 3's file, loaded by rank 1 of 2, which then took 5 steps of its own with
/// a `load` in each.
fn version_4() -> PathBuf {
    repository().join("tests/fixtures/state-v4.json")
}

/// Likewise. Its 140 steps each hold card 0 for 20 ms in `forward`, of which 10 ms are a kernel, and then
/// card 1 for a kernel of 10 ms in `head`. The last 40 also have 90 ms of `load`.
fn version_5() -> PathBuf {
    repository().join("tests/fixtures/state-v5.json")
}

/// Likewise. Each of its 10 tokens leaks 1 MiB, and has 3 blocks of 1 ms and a `linear`, which takes 7 ms
/// in the second and 1 ms in the others. Six of those calls were timed.
fn version_6() -> PathBuf {
    repository().join("tests/fixtures/state-v6.json")
}

/// Likewise. After 100 ms in `load_weights` and a warm-up of 3 steps of 1.5 s, it has 30 steps of 32 items,
/// with 20 ms in `forward`.
fn version_7() -> PathBuf {
    repository().join("tests/fixtures/state-v7.json")
}

/// Paused and with no sampler's figures, so that two summaries can be compared.
fn still() -> tracing_gpu::Telemetry {
    let telemetry = init();
    telemetry.pause();
    // The first sample may have begun before the pause.
    eventually("a host sample", || gauge(&telemetry, "process.memory.usage"));
    telemetry.reset();
    telemetry
}

fn loaded(telemetry: &Handle, bytes: &[u8]) -> Result<Summary, Error> {
    let path = scratch().join("state.json");
    fs::write(&path, bytes).unwrap();
    let result = telemetry.load_state(&path).map(|()| telemetry.summary());
    fs::remove_dir_all(path.parent().unwrap()).unwrap();
    result
}

#[test]
fn a_version_1_file_opens_whole() {
    Program::new().without_export().run(|| {
        let telemetry = still();
        telemetry.load_state(version_1()).unwrap();
        let summary = telemetry.summary();
        assert_eq!((summary.run_time, summary.peak_host_memory), (1.181337705, Some(22_163_456)));
        let counts = |timer: &tracing_gpu::TimerSummary| {
            let [host, gpu] = [timer.host, timer.gpu].map(|clock| clock.map_or(0, |c| c.count));
            [host, gpu, timer.untimed, timer.bytes_sent, timer.bytes_received]
        };
        assert_eq!(
            Vec::from_iter(summary.timers.iter().map(|timer| (&*timer.name, counts(timer)))),
            [
                ("forward", [11, 10, 1, 0, 0]),
                ("step", [10, 0, 0, 0, 0]),
                ("données", [10, 0, 0, 0, 40_960]),
                ("empty", [10, 10, 0, 0, 0]),
                ("broadcast", [0, 0, 0, 1 << 33, 0]),
            ]
        );

        // Its kernels took 1, 2, … 10 ms.
        let gpu = summary.timer("forward").unwrap().gpu.unwrap();
        let exact = [(gpu.total, 55.0), (gpu.min, 1.0), (gpu.max, 10.0)];
        for (seconds, expected) in exact.into_iter().chain([(gpu.std_dev.unwrap(), 3.0277)]) {
            assert!((seconds * 1e3 - expected).abs() < 1e-3, "{gpu:?}");
        }
        for (seconds, expected) in [(gpu.median, 5.5), (gpu.p95, 9.55), (gpu.p99, 9.91)] {
            assert!((seconds * 1e3 / expected - 1.0).abs() < 0.01, "{gpu:?}");
        }
        assert_eq!(summary.timer("empty").unwrap().gpu.unwrap().p99, 0.0);

        let work = summary.throughput.unwrap();
        assert_eq!((work.steps, work.items, work.epoch), (10, 320, Some(3)));
        assert_eq!(work.items_per_second.unwrap().round(), 12_408.0);
        let [device] = &summary.devices[..] else { panic!("{:?}", summary.devices) };
        let heat = device.temperature.unwrap();
        assert_eq!((&*device.name, heat.mean, heat.max), ("Simulated GPU A", 63.0, 67.0));
        assert_eq!(
            [device.peak_used, device.peak_allocated, device.peak_reserved],
            [628 << 20, 100 << 20, 128 << 20].map(Some)
        );
    });
}

#[test]
fn a_version_2_file_opens_whole() {
    Program::new().without_export().run(|| {
        let telemetry = still();
        let [first, second] = [version_1(), version_2()]
            .map(|file| loaded(&telemetry, &fs::read(file).unwrap()).unwrap());
        let figures = |summary: &Summary| {
            Vec::from_iter(summary.timers.iter().map(|t| {
                (t.name.clone(), t.host, t.gpu, t.untimed, t.bytes_sent, t.bytes_received)
            }))
        };
        assert_eq!((figures(&first), first.throughput), (figures(&second), second.throughput));
        assert_eq!(second.devices[0].throttled, Some([("software_thermal".into(), 1.0)].into()));
        let mut merger = tracing_gpu::Merger::new();
        merger.add_files([version_2()]);
        assert_eq!(merger.finish().gaps, [tracing_gpu::Gap::MissingRanks(vec![0..=0])]);
    });
}

#[test]
fn a_version_3_file_opens_whole_and_its_verdict_carries_on() {
    Program::new().without_export().run(|| {
        let telemetry = init();
        telemetry.load_state(version_3()).unwrap();
        let Summary { verdict: Some(verdict), step_time: Some(step), .. } = telemetry.summary()
        else {
            panic!()
        };
        assert_eq!(
            (verdict.bound, verdict.span.as_deref(), verdict.steps),
            (Bound::Gpu, Some("forward"), 10)
        );
        assert_near(verdict.shares[0].gpu, 0.75, 0.001);
        assert!(step.count == 10 && (step.mean - 0.008).abs() < 1e-5);

        (1..=12)
            .for_each(|n| _ = (telemetry.step(n), info_span!("load").in_scope(|| sleep(ms(50)))));
        let verdict = telemetry.summary().verdict.unwrap();
        assert_eq!(
            (verdict.bound, verdict.span.as_deref(), verdict.steps),
            (Bound::Host, Some("load"), 20)
        );
        assert_near(verdict.shares[1].gpu * verdict.seconds, 0.06, 1e-4);
    });
}

#[test]
fn a_version_4_file_opens_whole_and_still_knows_whose_totals_it_has() {
    Program::new().without_export().env("RANK", "1").env("WORLD_SIZE", "2").run(|| {
        let (telemetry, again) = (still(), scratch().join("state.json"));
        telemetry.load_state(version_4()).unwrap();
        let count = |name| telemetry.summary().timer(name).unwrap().host.unwrap().count;
        assert_eq!(["step", "forward", "load"].map(count), [17, 12, 5]);
        telemetry.save_state(&again).unwrap();
        for file in [version_4(), again] {
            let mut merger = tracing_gpu::Merger::new();
            merger.add_files([file]);
            assert!(merger.finish().gaps.contains(&tracing_gpu::Gap::SharedHistory));
        }
    });
}

#[test]
fn a_version_5_file_opens_whole_with_each_cards_active_time() {
    let summary = Summary::read(version_5()).unwrap();
    // Each card ran 1.4 s of kernels.
    for (timer, card, held) in [("forward", 0, 2.86), ("head", 1, 1.40)] {
        for time in [summary.timer(timer).unwrap().gpu_active, summary.devices[card].active] {
            assert_near(time.unwrap().held, held, 0.01);
            assert_near(time.unwrap().active, 1.4, 0.1);
        }
    }
    let verdict = summary.verdict.unwrap();
    assert_eq!((verdict.bound, verdict.span.as_deref()), (Bound::Host, Some("load")));
    assert_near(verdict.gpu_idle.unwrap(), 1.0 - 1.38 / verdict.seconds, 0.05);
    assert_near(verdict.shift.unwrap().step.unwrap() as f64, 101.0, 4.0);
}

#[test]
fn a_version_6_file_opens_whole_with_its_layers_and_memory_which_carry_on() {
    Program::new().without_export().run(|| {
        let telemetry = tracing_gpu::builder().adopt("llama").init().unwrap();
        telemetry.load_state(version_6()).unwrap();
        let blocks = Vec::from_iter((0..4).map(|_| tracing::trace_span!(target: "llama", "block")));
        blocks.iter().for_each(|block| drop(block.enter()));
        let carried_on = telemetry.summary();
        assert_eq!(carried_on.layers.len(), 4);

        for summary in [Summary::read(version_6()).unwrap(), carried_on] {
            let [token, linear] = ["token", "linear"].map(|name| summary.timer(name).unwrap());
            assert_near(summary.layers[1].slowdown.unwrap(), 4.0, 0.01);
            assert_near(summary.layers[1].layers[0].mean, 0.007, 1e-5);
            assert_near(token.gpu_self_time.unwrap(), 0.048, 1e-4);
            assert_near(linear.gpu_share.unwrap() * summary.run_time, 0.09, 1e-4);
            assert_eq!((token.memory_change, linear.left_out), (Some(10 << 20), 12));
            assert_eq!(token.memory_growth.map(|own| (own.spans, own.bytes)), Some((5, 5 << 20)));
        }
    });
}

#[test]
fn a_version_7_file_opens_whole_and_its_warm_up_stays_apart_from_a_resumed_runs() {
    Program::new().without_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        let saved = Summary::read(version_7()).unwrap();
        assert_near(saved.timer("forward").unwrap().gpu.unwrap().total, 5.1, 1e-4);
        telemetry.load_state(version_7()).unwrap();
        gpu.hold();
        for (n, length) in (1..).zip([500; 2].into_iter().chain([22; 30])) {
            let _step = telemetry.step(n);
            telemetry.add_items(32);
            gpu.timed("forward", ms(length));
        }
        sim::release();
        let comparison = saved.compare(&telemetry.shutdown(AMPLE).summary);
        let forward = comparison.timers.iter().find(|timer| timer.is_gpu_time).unwrap();
        assert_near(forward.seconds.old, 0.020, 1e-5);
        assert_near(forward.seconds.new, 0.021, 5e-5);
        assert_near(comparison.judged.unwrap().estimate, 0.05, 1e-3);
    });
}

#[test]
fn a_sampled_timer_of_an_older_file_keeps_its_share_and_gets_no_self_time() {
    let json = fs::read_to_string(version_5()).unwrap();
    let mut state: serde_json::Value = serde_json::from_str(&json).unwrap();
    state["totals"]["timers"]["head"]["sampled_one_in"] = 10.into();
    let path = scratch().join("state.json");
    fs::write(&path, state.to_string()).unwrap();
    let [whole, sampled] = [version_5(), path]
        .map(|path| Summary::read(path).unwrap().timer("head").cloned().unwrap());
    assert_near(sampled.gpu_share.unwrap(), 10.0 * whole.gpu_share.unwrap(), 1e-9);
    assert_near(sampled.host_share.unwrap(), 10.0 * whole.host_share.unwrap(), 1e-9);
    assert_eq!((sampled.left_out, sampled.gpu_self_time), (9 * 140, None));
}

#[test]
fn totals_and_run_time_carry_on_without_the_time_in_between() {
    let state = scratch().join("state.json");
    for case in ["first", "second"] {
        Program::new().without_export().env("STATE", &state).run_case(case, |case| {
            let (began, state) = (std::time::Instant::now(), std::env::var("STATE").unwrap());
            let (telemetry, gpu) = (init(), Gpu::new());
            (case == "first").then(|| gpu.hold());
            for n in 1..=3 {
                let _step = telemetry.step(n);
                telemetry.add_items(10);
                gpu.timed("forward", ms(5));
                sleep(ms(100));
            }
            if case == "first" {
                return telemetry.save_state(&state).unwrap();
            }
            let saved: serde_json::Value =
                serde_json::from_slice(&fs::read(&state).unwrap()).unwrap();
            (0..2).for_each(|_| telemetry.load_state(&state).unwrap());
            let summary = telemetry.shutdown(AMPLE).summary;
            let own_time = summary.run_time - saved["totals"]["run_time"].as_f64().unwrap();
            assert!((0.3..=began.elapsed().as_secs_f64()).contains(&own_time));
            let (forward, throughput) =
                (summary.timer("forward").unwrap(), summary.throughput.unwrap());
            assert_eq!((forward.host.unwrap().count, forward.gpu.unwrap().count), (6, 3));
            assert_eq!((forward.untimed, forward.pending), (3, 0), "those pending at the save");
            assert_eq!((throughput.steps, throughput.items), (6, 60));
            assert!(throughput.items_per_second.unwrap() <= 100.0);
        });
        sleep(ms(300));
    }
}

#[test]
fn loading_this_processs_own_state_rolls_back() {
    Program::new().without_export().run(|| {
        let (telemetry, state) = (init(), scratch().join("state.json"));
        drop(info_span!("work"));
        telemetry.save_state(&state).unwrap();
        drop((info_span!("work"), info_span!("later")));
        telemetry.load_state(&state).unwrap();
        let summary = telemetry.summary();
        assert_eq!(
            (summary.timers.len(), summary.timer("work").unwrap().host.unwrap().count),
            (1, 1)
        );
    });
}

#[test]
fn a_bom_crlf_or_reformatting_changes_nothing() {
    Program::new().without_export().run(|| {
        let (telemetry, text) = (still(), fs::read_to_string(version_1()).unwrap());
        let expected = loaded(&telemetry, text.as_bytes()).unwrap().to_string();
        // This also sorts the keys, which puts the format and version after other things.
        let value: serde_json::Value = serde_json::from_str(&text).unwrap();
        let pretty = serde_json::to_string_pretty(&value).unwrap();
        let windows = format!("\u{feff}\r\n{}\r\n", pretty.replace('\n', "\r\n"));
        let variants = [
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            windows.into_bytes(),
            text.replace(".0,", ",").replace('é', "\\u00e9").into_bytes(),
            text.replacen('{', r#"{"note":"added by hand","#, 1).into_bytes(),
        ];
        for variant in variants {
            telemetry.reset();
            assert_eq!(loaded(&telemetry, &variant).unwrap().to_string(), expected);
        }
    });
}

#[test]
fn a_bad_file_is_refused_by_cause_and_changes_nothing() {
    Program::new().without_export().run(|| {
        let (telemetry, text) = (still(), fs::read_to_string(version_1()).unwrap());
        let before = loaded(&telemetry, text.as_bytes()).unwrap();
        let changed = |from: &str, to: &str| {
            assert!(text.contains(from), "{from}");
            text.replacen(from, to, 1).into_bytes()
        };
        let mut files = vec![
            (Vec::new(), "is empty"),
            (b"{\"loss\": 0.5, \"version\": 1}".to_vec(), "not a state file"),
            (b"[1, 2, 3]".to_vec(), "not a state file"),
            (b"\x80\x04\x95pickle".to_vec(), "not a state file"),
            (changed("tracing-gpu-state", "other"), "not a state file"),
            (changed("\"version\":1", "\"version\":8"), "version 8, which is newer"),
            (br#"{"totals": 5, "format": "tracing-gpu-state", "version": 9}"#.to_vec(), "version 9, which is newer"),
            ([text.as_bytes(), &vec![b' '; 64 << 20]].concat(), "limit of 64 MiB"),
            (changed("\"run_time\":", "\"run_time\":-"), "damaged"),
            (changed("\"buckets\":[[", "\"buckets\":[[2000000000,0],["), "bucket is out of range"),
            (changed("\"buckets\":[[", "\"buckets\":[[0,999999],["), "more than the count"),
            (changed("\"timers\"", "\"tmers\""), "missing field `timers`"),
            (text.repeat(2).into_bytes(), "damaged"),
        ];
        let newest = fs::read_to_string(version_2()).unwrap();
        for (from, to, cause) in [
            ("\"first_bucket\":-", "\"first_bucket\":-99", "bucket is out of range"),
            ("\"counts\":[1", &*format!("\"counts\":[{}1", "0,".repeat(3000)), "bucket is out of range"),
            ("\"counts\":[1", "\"counts\":[9999991", "more than the count"),
            ("\"counts\":[1", "\"cnts\":[1", "less than the count"),
        ] {
            files.push((newest.replacen(from, to, 1).into_bytes(), cause));
        }
        let cuts = (1..text.trim_end().len()).step_by(7);
        files.extend(cuts.map(|length| (text.as_bytes()[..length].to_vec(), "truncated")));
        for (bytes, cause) in files {
            let error = loaded(&telemetry, &bytes).unwrap_err();
            assert!([cause, "state.json"].iter().all(|part| error.to_string().contains(part)), "{error}, not {cause}");
            assert!(matches!(error, Error::State { cause, .. } if cause.kind() == ErrorKind::InvalidData));
        }
        let missing = telemetry.load_state(scratch().join("none"));
        assert!(matches!(missing, Err(Error::State { cause, .. }) if cause.kind() == ErrorKind::NotFound));
        assert_eq!(telemetry.summary(), before);
    });
}

/// A thread that has yet to start is runnable, and so is not asleep.
fn await_other_threads_asleep() {
    let is_awake = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| !stat.contains(") S "))
    };
    let awake = || fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_awake).count();
    eventually("the other threads to sleep", || (awake() == 1).then_some(()));
}

/// Lets this process map only so many more MiB.
fn limit_address_space(spare: u64) {
    let bytes = (status("VmSize") << 10) + (spare << 20);
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the pointer is to a live local.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

#[test]
fn a_huge_file_of_any_shape_is_refused_in_little_memory() {
    const SIZE: usize = 56_000_000;
    let body = |cause: &str| {
        let telemetry = still();
        // Each of our threads maps a heap of its own as it starts.
        await_other_threads_asleep();
        limit_address_space(200);
        let error = telemetry.load_state(std::env::var("STATE").unwrap()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error:.200}, not {cause}");
        assert!(error.to_string().len() < 1000);
    };
    if is_the_program() {
        Program::new().run_case("", body);
    }
    let (old, new) =
        [version_1(), version_2()].map(|path| fs::read_to_string(path).unwrap()).into();
    let many = |item: &str| item.repeat(SIZE / item.len());
    let after = |text: &str, key: &str, added: &str| {
        assert!(text.contains(key), "{key}");
        text.replacen(key, &[key, added].concat(), 1)
    };
    let none =
        r#"{"count":0,"total":0,"sum_of_squares":0,"min":0,"max":0,"buckets":[[-1152,0],[895,0]]}"#;
    let numbered = |item: String| {
        String::from_iter((0..SIZE / item.len()).map(|n| format!("\"{n}\":{item},")))
    };
    let timer =
        format!(r#"{{"host":{none},"gpu":{none},"untimed":0,"bytes_sent":0,"bytes_received":0}}"#);
    let device = format!(r#"{{"name":"","ordinal":0,"temperature":{none}}}"#);
    let reasons = || String::from_iter((0..SIZE / 12).map(|n| format!("\"{n}\":1,")));
    let files: [(&dyn Fn() -> String, _); 10] = [
        (&|| format!("[[{}0]]", many("0,")), "not a state file"),
        (&|| format!("[{}{{}}]", many("{\"a\":1},")), "not a state file"),
        (&|| format!("{{\"format\":[{}0]}}", many("0,")), "not a state file"),
        (&|| format!("{{\"version\":\"{}\"}}", many("\u{7f}")), "not a state file"),
        (&|| after(&new, "\"counts\":[", &many("0,")), "damaged"),
        (&|| after(&old, "\"buckets\":[", &many("[0,0],")), "damaged"),
        (&|| after(&new, "\"timers\":{", &numbered(timer.clone())), "damaged"),
        (&|| after(&new, "\"devices\":{", &numbered(device.clone())), "damaged"),
        (&|| after(&new, "\"reasons\":{", &reasons()), "damaged"),
        (&|| after(&new, "\"run_time\":", &format!("\"{}\",\"x\":", many("\u{7f}"))), "damaged"),
    ];
    let path = scratch().join("state.json");
    for (file, cause) in files {
        fs::write(&path, file()).unwrap();
        Program::new().without_export().env("STATE", &path).run_case(cause, body);
    }
    fs::remove_file(path).unwrap();
}

#[test]
fn no_change_to_a_digit_makes_loading_or_printing_panic() {
    Program::new().without_export().run(|| {
        let (telemetry, texts) = (
            still(),
            [version_1(), version_2(), version_3(), version_4()]
                .map(|file| fs::read(file).unwrap()),
        );
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(11), 0);
        for text in texts.iter().cycle().take(1000) {
            let digits: Vec<usize> =
                (0..text.len()).filter(|&i| text[i].is_ascii_digit()).collect();
            let (mut damaged, at) = (text.clone(), digits[random.usize(..digits.len())]);
            let with = ["", "0", "9", "-1", "1e300", "99999999999", "18446744073709551615"];
            damaged.splice(at..=at, with[random.usize(..with.len())].bytes());
            if let Ok(summary) = loaded(&telemetry, &damaged) {
                assert!(!summary.to_string().contains("NaN"), "{summary}");
                accepted += 1;
            }
        }
        assert!((100..900).contains(&accepted), "{accepted}");
    });
}

#[test]
fn a_reader_never_sees_half_a_file_and_a_failed_save_leaves_nothing() {
    Program::new().without_export().run(|| {
        let (telemetry, folder) = (init(), scratch());
        (0..200).for_each(|n| drop(info_span!("named", otel.name = format!("\"timer\"\n{n}"))));
        let (state, link) = (folder.join("state.json"), folder.join("latest.json"));
        telemetry.save_state(&state).unwrap();
        std::os::unix::fs::symlink(&state, &link).unwrap();
        std::thread::scope(|threads| {
            let savers = [&state, &link].map(|path| {
                threads.spawn(|| (0..15).for_each(|_| telemetry.save_state(&*path).unwrap()))
            });
            while !savers.iter().all(|saver| saver.is_finished()) {
                let saved: serde_json::Value =
                    serde_json::from_slice(&fs::read(&state).unwrap()).unwrap();
                assert_eq!(saved["totals"]["timers"]["\"timer\"\n199"]["host"]["count"], 1);
            }
        });
        for path in [folder.clone(), folder.join("no such folder/state.json")] {
            assert!(matches!(telemetry.save_state(&path), Err(Error::State { .. })));
        }
        assert!(link.is_symlink() && fs::read_dir(&folder).unwrap().count() == 2);
    });
}
