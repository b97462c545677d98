//! Recordings of real cards, replayed through the simulator and the real layer.
//!
//! Every other test's input is of our own making. These are other people's traces, which are not in
//! the repository; docs/performance.md says where they are from.

mod player;
mod ranks;
mod recording;
mod truth;

use std::path::PathBuf;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use tracing_gpu::{Bound, Verdict};

use crate::support::*;
use player::{Player, Spans};
use recording::Recording;
use truth::{Work, busiest_stream, share_with_work};

const FOLDER: &str = "KERNEL_TRACES";
const RECORDINGS: [&str; 7] = [
    "bert-inference",
    "ddp-launch-bound",
    "resnet50-no-workers",
    "recommender",
    "resnet50-four-workers",
    "timesformer-inference",
    "ddp-saturated",
];
/// Each placement of spans, with one of the extremes of NVML's period. The samples are late in both.
const SET_UPS: [(&str, Spans, &str); 2] = [
    ("phases", Spans::Phases, "sample_period_ns=1000000000,sample_lag_ns=200000000"),
    ("whole step", Spans::WholeStep, "sample_period_ns=166666667,sample_lag_ns=200000000"),
];
/// The verdict needs 3 s of samples after the warm-up.
const SECONDS: f64 = 5.0;
const TOLERANCE: f64 = 0.12;
const HEADING: &str = "| Spans | Recording | Recorded: stream | card | Replayed: stream | card \
                       | Held | Active | Unknown | Idle | Verdict |";

/// The shares of the time in which the busiest stream had work, and in which any had.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct HadWork {
    stream: f64,
    card: f64,
}

impl HadWork {
    fn of(works: &[Work], end: f64) -> Self {
        let busiest = busiest_stream(works);
        let stream = share_with_work(works.iter().filter(|work| work.stream == busiest), end);
        Self { stream, card: share_with_work(works, end) }
    }
}

#[derive(Serialize, Deserialize)]
struct Replay {
    recorded: HadWork,
    replayed: HadWork,
    /// These three are shares of the replay's time.
    held: f64,
    active: f64,
    unknown: f64,
    verdict: Verdict,
}

fn path_of(name: &str) -> PathBuf {
    let folder = std::env::var_os(FOLDER);
    let folder = folder.unwrap_or_else(|| panic!("{FOLDER} must name the folder of recordings"));
    PathBuf::from(folder).join(format!("{name}.json.gz"))
}

fn replay(name: &str, spans: Spans) -> Replay {
    let (recording, telemetry) = (Recording::read(&path_of(name)), init());
    let (played, ended) = Player::new(&recording).play(&telemetry, spans, SECONDS);
    let seconds = played.iter().map(|work| work.run.end).fold(ended, f64::max);
    let summary = telemetry.shutdown(AMPLE).summary;
    let time = summary.devices.iter().find_map(|device| device.active).unwrap();
    Replay {
        recorded: HadWork::of(&recording.works, recording.seconds),
        replayed: HadWork::of(&played, ended),
        held: time.held / seconds,
        active: time.active / seconds,
        unknown: time.unknown / seconds,
        verdict: summary.verdict.unwrap(),
    }
}

impl Replay {
    fn row(&self) -> String {
        let Self { recorded, replayed, held, active, unknown, verdict } = self;
        let percent = |share: f64| format!("{:.0}%", share * 100.0);
        let shares = [
            recorded.stream,
            recorded.card,
            replayed.stream,
            replayed.card,
            *held,
            *active,
            *unknown,
        ];
        let idle = verdict.gpu_idle.map_or("none".into(), percent);
        format!("{} | {idle} | {:?}", shares.map(percent).join(" | "), verdict.bound)
    }

    fn is_faithful(&self) -> bool {
        (self.replayed.card - self.recorded.card).abs() <= TOLERANCE
    }

    /// The figures are held to what the simulator ran, and that to the recording.
    fn faults(&self) -> Vec<String> {
        let (mut faults, truth) = (Vec::new(), self.replayed.card);
        for (what, share, truth) in [
            ("the replay's own work", Some(truth), self.recorded.card),
            ("active time", Some(self.active), truth),
            ("the idle share", self.verdict.gpu_idle, 1.0 - truth),
        ] {
            if !share.is_some_and(|share| (share - truth).abs() <= TOLERANCE) {
                faults.push(format!("{what} is {share:.3?}, and should be {truth:.3}"));
            }
        }
        match (self.verdict.bound, self.recorded.stream) {
            (Bound::Host, 0.9..) | (Bound::Gpu, ..0.45) => faults.push(self.verdict.to_string()),
            _ => {}
        }
        faults
    }
}

/// Replays one recording in a process of its own.
fn run(name: &str, set_up: &str) -> Replay {
    let find = |label: &str| SET_UPS.into_iter().find(|own| own.0 == label);
    let program = Program::new().sim(find(set_up).map_or("", |own| own.2));
    let outcome = program.run_case(&format!("{name},{set_up}"), |case| {
        let (name, set_up) = case.split_once(',').unwrap();
        let replay = replay(name, find(set_up).unwrap().1);
        println!("replay: {}", serde_json::to_string(&replay).unwrap());
    });
    outcome.printed("replay: ")
}

#[test]
#[ignore = "needs recordings in the folder KERNEL_TRACES; .ci/run runs it if they are there"]
fn active_time_and_the_verdict_are_true_of_recordings_of_real_cards() {
    for path in RECORDINGS.map(path_of) {
        assert!(path.is_file(), "{} is missing", path.display());
    }
    let results = Mutex::new(Vec::new());
    side_by_side(&SET_UPS.map(|own| own.0), |set_up| {
        for name in RECORDINGS {
            // A busy machine can spoil a replay. Only that earns a second try, and no wrong answer does.
            let first = Some(run(name, set_up)).filter(Replay::is_faithful);
            let replay = first.unwrap_or_else(|| run(name, set_up));
            results.lock().unwrap().push((set_up, name, replay));
        }
    });
    let mut results = results.into_inner().unwrap();
    results.sort_by_key(|(set_up, ..)| *set_up);
    let mut faults = Vec::new();
    println!("{HEADING}");
    for (set_up, name, replay) in results {
        println!("| {set_up} | {name} | {} |", replay.row());
        faults.extend(replay.faults().iter().map(|fault| format!("{name}, {set_up}: {fault}")));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
