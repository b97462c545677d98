//! The `tracing-gpu` command, and the comparison of two runs behind it.

use std::fs;
use std::path::{Path, PathBuf};

use example_support::made_up::{Late, Timer, noise, noisy_job, state, totals};
use serde_json::Value;
use tracing_gpu::{Bound, Summary};

use crate::support::*;

pub(super) fn command(arguments: &[&str]) -> Outcome {
    let binary = Path::new(env!("CARGO_BIN_EXE_tracing-gpu"));
    Program::new().without_export().without_driver().may_fail().run_binary(binary, arguments)
}

pub(super) fn json(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap()
}

pub(super) fn fixture(version: u32) -> String {
    format!("{}/tests/fixtures/state-v{version}.json", repository().display())
}

pub(super) fn saved(contents: impl AsRef<[u8]>) -> String {
    let path = scratch().join("state.json");
    fs::write(&path, contents).unwrap();
    path.to_str().unwrap().into()
}

/// 200 steps, each of these phases in turn, in milliseconds and with 10% of noise. The first span of
/// each is a slow warm-up. A name that starts with `gpu` is on the GPU.
fn made_up_run(seed: u64, phases: &[(&str, f64)], steps: usize) -> String {
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut step = Timer { name: "step".into(), host: vec![0.0; 200], gpu: vec![] };
    let mut timers = Vec::from_iter(phases.iter().map(|&(name, ms)| {
        let mut spans = Vec::from_iter((0..200).map(|_| ms / 1e3 * noise(random, 0.1)));
        step.host.iter_mut().zip(&spans).for_each(|(sum, span)| *sum += span);
        spans[0] += random.f64() * 5.0;
        let (host, gpu) =
            if name.starts_with("gpu") { (vec![1e-5; 200], spans) } else { (spans, vec![]) };
        Timer { name: name.into(), host, gpu }
    }));
    let seconds = step.host.iter().sum();
    timers.extend((steps > 0).then_some(step));
    saved(state(0, 1, &totals(steps, seconds, &timers)))
}

pub(super) fn compared(old: &str, new: &str) -> tracing_gpu::Comparison {
    Summary::read(old).unwrap().compare(&Summary::read(new).unwrap())
}

#[test]
fn only_the_timer_that_changed_is_reported_with_its_clock_and_its_share() {
    let usual = [("load", 20.0), ("gpu_forward", 30.0), ("gpu_backward", 50.0)];
    let mut false_alarms = 0;
    for seed in 0..60 {
        let old = made_up_run(seed, &usual, 200);
        let same = compared(&old, &made_up_run(seed + 1000, &usual, 200));
        false_alarms += same.timers.len() + usize::from(same.slowdown() != Some(0.0));

        let (mut phases, changed, sign) =
            (usual, seed as usize % 3, [1.0, -1.0][seed as usize % 2]);
        phases[changed].1 += 10.0 * sign;
        let mut comparison = compared(&old, &made_up_run(seed + 2000, &phases, 200));
        assert_near(comparison.slowdown().unwrap(), 0.1 * sign, 0.025);
        comparison.timers.retain(|timer| timer.name != "step");
        let [timer] = &comparison.timers[..] else { panic!("{comparison}") };
        assert_eq!((&*timer.name, timer.is_gpu_time), (usual[changed].0, changed > 0));
        assert_near(timer.share, 0.1 * sign, 0.025);
    }
    assert_eq!(false_alarms, 0);
}

#[test]
fn compare_fails_past_its_threshold_and_not_for_a_wait_that_only_took_up_slack() {
    let old = made_up_run(1, &[("load", 40.0), ("sync", 60.0)], 200);
    let slower = made_up_run(2, &[("load", 40.0), ("sync", 60.0), ("validate", 12.0)], 200);
    let shifted = made_up_run(3, &[("load", 10.0), ("sync", 90.0)], 200);
    let code =
        |arguments: &[&str]| command(&[&["compare"], arguments].concat()).status.code().unwrap();
    assert_eq!(
        [code(&[&old, &slower]), code(&[&slower, &old]), code(&[&old, &shifted])],
        [1, 0, 0]
    );
    assert_eq!(
        [code(&["--threshold", "20", &old, &slower]), code(&[&old, &slower, "--threshold= 7.5 %"])],
        [0, 1]
    );

    let text = command(&["compare", &old, &slower]).stdout;
    assert!(text.contains("Regression: the new run is slower by more than the threshold of 5%."));
    assert!(text.lines().any(|line| line.starts_with("validate") && line.contains(" new ")));
    let data = json(&command(&["compare", "--json", &old, &slower]));
    assert_near(data["slowdown"].as_f64().unwrap(), 0.12, 0.02);
    assert!(
        data["is_regression"] == true
            && data["items_per_second"]["new"].as_f64() < data["items_per_second"]["old"].as_f64()
    );
}

#[test]
fn a_service_is_compared_by_the_call_and_runs_with_nothing_in_common_do_not_pass() {
    let service = |seed, phases| made_up_run(seed, phases, 0);
    let old = service(1, &[("gpu_decode", 80.0), ("tokenize", 2.0)]);
    let slower = compared(&old, &service(2, &[("gpu_decode", 100.0), ("tokenize", 2.0)]));
    assert!(
        !slower.is_per_step
            && slower.timers[0].name == "gpu_decode"
            && slower.slowdown() > Some(0.15)
    );
    let minor = compared(&old, &service(3, &[("gpu_decode", 80.0), ("tokenize", 3.0)]));
    assert!(minor.timers[0].name == "tokenize" && minor.slowdown() < Some(0.02));
    let other = command(&["compare", &old, &service(4, &[("other", 1.0)])]);
    assert!(other.status.code() == Some(2) && other.stderr.contains("no timer in common"));
}

#[test]
fn a_few_long_stalls_or_steps_that_never_complete_do_not_pass() {
    let run = |stall: f64| {
        let host = Vec::from_iter((0..1000).map(|n| if n % 100 == 99 { stall } else { 0.1 }));
        let timers = ["step", "load"].map(|name| Timer {
            name: name.into(),
            host: host.clone(),
            gpu: vec![],
        });
        state(0, 1, &totals(1000, host.iter().sum(), &timers))
    };
    let (old, stalling) = (saved(run(0.1)), saved(run(60.0)));
    assert_near(compared(&old, &stalling).slowdown().unwrap(), 5.99, 0.01);
    assert!(compared(&old, &stalling).timers.iter().any(|timer| timer.name == "load"));
    let hung = saved(run(0.1).replacen("\"seconds\":", "\"seconds\":0,\"was\":", 1));
    let outcome = command(&["compare", &old, &hung]);
    assert!(
        outcome.status.code() == Some(2) && outcome.stderr.contains("no rate of steps in common")
    );
}

/// Runs a GPU-bound loop, and returns its saved state.
fn real_run(kernel: u64, mebibytes: usize) -> PathBuf {
    let path = scratch().join("run.json");
    let case = format!("{kernel} {mebibytes}");
    Program::new().without_export().env("STATE", &path).run_case(&case, |case| {
        let (kernel, mebibytes) = case.split_once(' ').unwrap();
        let (telemetry, gpu) = (init(), Gpu::new());
        let _weights = gpu.allocate(mebibytes.parse().unwrap());
        gpu.hold();
        for n in 1..=30 {
            let _step = telemetry.step(n);
            telemetry.add_items(32);
            gpu.timed("forward", ms(kernel.parse().unwrap()));
        }
        sim::release();
        let handle = telemetry.handle();
        let verdict = telemetry.shutdown(AMPLE).summary.verdict;
        handle.save_state(std::env::var("STATE").unwrap()).unwrap();
        let read = Summary::read(std::env::var("STATE").unwrap()).unwrap().verdict;
        assert_eq!(read.unwrap().to_string(), verdict.unwrap().to_string());
    });
    path
}

#[test]
fn a_saved_run_keeps_its_verdict_and_compares_with_one_of_any_version() {
    let [old, new] =
        [real_run(10, 100), real_run(20, 200)].map(|path| path.to_str().unwrap().to_owned());
    assert!(command(&["show", &old]).stdout.contains("Steps are GPU-bound, in `forward`"));
    let shown: Summary = serde_json::from_value(json(&command(&["show", "--json", &old]))).unwrap();
    assert_eq!(shown.verdict.unwrap().bound, Bound::Gpu);

    let comparison = compared(&old, &new);
    assert_near(comparison.slowdown().unwrap(), 1.0, 0.01);
    assert!(comparison.timers[0].name == "forward" && comparison.timers[0].is_gpu_time);
    assert_near(comparison.timers[0].share, 1.0, 0.01);
    assert_eq!(comparison.peak_allocated.unwrap().growth(), Some(1.0));
    let memory_only = command(&["compare", &old, &new, "--threshold=500", "--memory-threshold=50"]);
    assert!(
        memory_only.status.code() == Some(1)
            && memory_only.stdout.contains("peak memory has grown")
    );
    assert!(
        memory_only.stdout.contains("New: Steps are GPU-bound, in `forward` (100% of the time).\n")
    );

    for earlier in [1, 2, 3].map(fixture) {
        assert!(command(&["show", &earlier]).stdout.contains("forward"));
        assert_eq!(command(&["compare", &earlier, &earlier]).status.code(), Some(0));
        let outcome = command(&["compare", "--json", &earlier, &new]);
        let timers = json(&outcome)["timers"].as_array().unwrap().clone();
        assert_eq!(outcome.status.code(), Some(1));
        assert!(
            timers.iter().any(|timer| timer["name"] == "forward" && timer["is_gpu_time"] == true)
        );
    }
}

#[test]
fn ranks_takes_files_or_their_folder_and_fails_for_one_that_it_cannot_read() {
    let folder = scratch();
    let states = noisy_job(1, 4, &[Late { rank: 2, phase: "load", seconds: 0.05 }]);
    let files = Vec::from_iter(states.iter().enumerate().map(|(rank, state)| {
        let file = format!("{}/{rank}.json", folder.display());
        fs::write(&file, state).map(|()| file).unwrap()
    }));
    fs::write(folder.join(".draft"), "{").unwrap();
    let folder = folder.to_str().unwrap();
    let text = command(&["ranks", folder, "--waiting-phase", "sync"]);
    assert!(text.status.success() && text.stdout.contains("Rank 2 on node0 is slow in `load`"));

    let mut arguments =
        Vec::from_iter(["ranks", "--json"].into_iter().chain(files.iter().map(|f| &**f)));
    let data = json(&command(&arguments));
    assert!(data["stragglers"][0]["rank"] == 2 && data["waiting"]["phases"][0] == "sync");
    arguments[2] = "absent.json";
    let partial = command(&arguments);
    assert!(
        partial.status.code() == Some(2)
            && partial.stderr.contains("absent.json is left out: No such file")
    );
    assert_eq!(json(&partial)["ranks"].as_array().unwrap().len(), 3);
    assert!(
        command(&["ranks", folder, "--waiting-phase=snyc"])
            .stderr
            .contains("no rank has such a timer")
    );
}

#[test]
fn a_missing_foreign_or_damaged_file_is_named_with_the_cause() {
    let whole = fs::read_to_string(fixture(3)).unwrap();
    for (file, cause) in [
        ("absent.json".into(), "No such file"),
        (saved("{\"loss\": 1}"), "not a state file"),
        (saved(&whole[..whole.len() / 2]), "truncated"),
        (saved(whole.replacen("\"paced\":", "\"paced\":9,\"x\":", 1)), "do not add up"),
        (saved(whole.replacen("\"steps\":", "\"steps\":\"\\u009b2J\",\"x\":", 1)), "damaged"),
    ] {
        for arguments in
            [&["show", &file][..], &["compare", &fixture(1), &file, "--json"], &["ranks", &file]]
        {
            let outcome = command(arguments);
            assert!(outcome.status.code() == Some(2) && outcome.stdout.is_empty(), "{arguments:?}");
            assert!(
                outcome.stderr.contains(&file)
                    && outcome.stderr.contains(cause)
                    && outcome.stderr.is_ascii()
            );
        }
    }
}

#[test]
fn a_mistake_on_the_command_line_is_named() {
    for (arguments, words) in [
        ("", "say what to do"),
        ("shwo a", "no command \"shwo\""),
        ("show a b", "one file"),
        ("compare a", "two files"),
        ("compare a b --threshold", "needs a value"),
        ("compare a b --threshold 0,5", "no percentage"),
        ("compare a b --threshold=-1", "no percentage"),
        ("show a --threshold 5", "only compare"),
        ("show a --jsno", "no option \"--jsno\""),
        ("show -- --json", "\"--json\": No such file"),
    ] {
        let outcome = command(&Vec::from_iter(arguments.split_whitespace()));
        assert!(outcome.status.code() == Some(2) && outcome.stderr.contains(words), "{arguments}");
    }
    assert!(command(&["compare", "--help"]).stdout.contains("usage: tracing-gpu show FILE"));
}

#[test]
fn names_stay_text_in_a_terminal_and_whole_in_json() {
    let (written, name) = (r"a\n\u001b[2J\u009b\u202e", "a\n\u{1b}[2J\u{9b}\u{202e}");
    let text =
        fs::read_to_string(fixture(3)).unwrap().replace("\"forward\"", &format!("\"{written}\""));
    let file = saved(text.replace("\"host_name\":\"", &format!("\"host_name\":\"{written}")));
    for arguments in [&["show", &file][..], &["compare", &fixture(3), &file], &["ranks", &file]] {
        let [text, data] = [&[][..], &["--json"]].map(|flag| command(&[arguments, flag].concat()));
        assert!(text.stdout.contains(r"a\n\u{1b}[2J"));
        assert!(
            ![&text, &data].iter().any(|o| o.stdout.contains(['\u{1b}', '\u{9b}', '\u{202e}']))
        );
        assert!(
            json(&data)["timers"].as_array().unwrap().iter().any(|timer| timer["name"] == name)
        );
    }
}
