//! `doctor` passes on healthy devices, and each check fails on a device that has its fault.

use std::path::Path;

use crate::support::*;

fn failed_checks(doctor: &Path, settings: &str) -> Vec<String> {
    let outcome = Program::new().sim(settings).may_fail().run_binary(doctor, &["--device", "1"]);
    assert!(outcome.stdout.contains("is simulated") && outcome.stdout.contains("checks failed"));
    let failures = outcome
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("FAILED")?.split_whitespace().next());
    let failures: Vec<String> = failures.map(String::from).collect();
    assert_eq!(outcome.status.code(), Some(i32::from(!failures.is_empty())));
    failures
}

#[test]
fn doctor_passes_on_a_healthy_driver() {
    assert_eq!(failed_checks(example("doctor"), "devices=2,reversed=1"), [""; 0]);
}

#[test]
fn doctor_fails_on_a_sick_one() {
    let settings = "devices=2,drift_ppm=5000,nvmlDeviceGetTemperature=3";
    let failures = failed_checks(example("doctor"), settings);
    assert!(
        ["drift", "NVML"].iter().all(|check| failures.iter().any(|f| f == check)),
        "{failures:?}"
    );
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
fn doctor_passes_on_a_mig_instance_a_jetson_and_a_card_as_harsh_as_real_ones() {
    let devices = [
        "devices=2,mig=1",
        "devices=2,integrated=1,bare_uuids=1,unified.1=1,nvmlDeviceGetTemperature=3",
        "devices=2,connections=8,launch_queue=1000,noise_ns=20000,record_ns=2500,nvml_ns=50000",
    ];
    for settings in devices {
        assert_eq!(failed_checks(example("doctor"), settings), [""; 0], "{settings}");
    }
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
fn each_hard_question_fails_on_a_device_with_its_fault() {
    for (check, fault) in [
        ("durations", "record_ns=200000"),
        ("placement", "noise_ns=20000000"),
        ("saturation", "drift_ppm=5000"),
        ("many streams", "connections=8,drift_ppm=20000"),
        ("one connection", "drift_ppm=20000"),
        ("launch queue", "launch_queue=1000,record_ns=200000"),
        ("stalled stream", "connections=1"),
        ("overlap", "connections=1"),
        ("short kernels", "record_ns=60000"),
        ("driver calls", "record_ns=200000"),
        ("NVML calls", "nvml_ns=5000000"),
        ("capture callbacks", "never_relaxed=1"),
        ("exit", "early_teardown=1"),
        ("active, gaps", "utilization_gain=150"),
        ("active, gaps", "stamp_error_ns=3600000000000"),
        ("active, bursts", "utilization_gain=60"),
        ("active, saturated", "utilization_gain=75"),
        ("NVML identity", "nvmlDeviceGetUUID=3"),
        ("verdict", "negative_one_in=2"),
    ] {
        let program = Program::new().sim(fault).may_fail();
        let outcome = program.run_binary(example("doctor"), &["--only", check]);
        assert!(outcome.stdout.contains(&format!("FAILED  {check}")), "{check}");
        assert_eq!(outcome.status.code(), Some(1), "{check}");
    }
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
fn active_time_passes_with_awkward_samples_and_is_skipped_where_there_can_be_none() {
    let cases = [
        "ok,sample_period_ns=166666667,sample_lag_ns=400000000,stamp_lag_ns=100000000",
        "ok,sample_lag_ns=900000000,stamp_lag_ns=500000000,foreign_pids.0=1",
        "ok,sample_period_ns=166666667,idle_samples=0",
        "SKIPPED,other_percent.0=30",
        "SKIPPED,mps.0=1",
        "SKIPPED,mig=1",
    ];
    side_by_side(&cases, |case| {
        let (mark, settings) = case.split_once(',').unwrap();
        for check in ["active, gaps", "active, bursts", "active, saturated"] {
            let outcome =
                Program::new().sim(settings).run_binary(example("doctor"), &["--only", check]);
            assert!(
                outcome.stdout.contains(&format!("{mark:8}{check}")),
                "{check} with {settings}"
            );
        }
    });
}

#[test]
fn overlap_that_one_connection_costs_is_noted_with_the_setting_that_times_less() {
    let outcome = Program::new().run_binary(example("doctor"), &["--only", "one-queue overlap"]);
    assert!(outcome.stdout.contains("note    one-queue overlap"));
    assert!(outcome.stdout.contains("use TRACING_GPU_TIME_ONE_IN"));
}

#[test]
fn the_report_is_in_its_file_even_with_no_gpu() {
    let path = scratch().join("report.txt");
    let program = Program::new().without_driver().may_fail();
    let outcome = program.run_binary(example("doctor"), &["--report", path.to_str().unwrap()]);
    assert!(outcome.stdout.contains("No check could run"));
    assert_eq!(std::fs::read_to_string(path).unwrap(), outcome.stdout);
}
