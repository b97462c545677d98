//! Reads a trace of PyTorch's profiler, and turns it into a script for `player.rs`.
//!
//! Times are in seconds from the start of the first step.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;

use super::truth::Work;

/// A launch that takes this long, with this many unfinished, has met a full launch queue.
const BLOCKED_LAUNCH: (f64, usize) = (100e-6, 500);
/// Work that starts this long after it could have, and this soon after another stream's work has
/// ended, has waited for that. The traces do not say which event a stream waits for.
const STREAM_WAIT: f64 = 50e-6;

pub enum Action {
    BeginStep,
    EndStep,
    Enter(&'static str),
    Exit,
    /// The index is that of the work.
    Launch(usize),
    /// The host blocks until this work has finished. In the recording, it went on at `returned`.
    Wait {
        work: usize,
        returned: f64,
    },
}

pub struct Recording {
    /// In the order of their launches.
    pub works: Vec<Work>,
    /// The work of another stream for which each of those had to wait.
    pub dependencies: HashMap<usize, usize>,
    pub script: Vec<(f64, Action)>,
    pub seconds: f64,
}

#[derive(Deserialize)]
struct Trace {
    #[serde(rename = "traceEvents")]
    events: Vec<Event>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    cat: String,
    name: String,
    ts: f64,
    dur: f64,
    args: Arguments,
}

#[derive(Default, Deserialize)]
struct Arguments {
    correlation: Option<u64>,
    stream: Option<u64>,
}

/// Older releases of the profiler have other names for the categories.
const CALLS: [&str; 3] = ["cuda_runtime", "cuda_driver", "Runtime"];
const KERNELS: [&str; 2] = ["kernel", "Kernel"];
const COPIES: [&str; 4] = ["gpu_memcpy", "gpu_memset", "Memcpy", "Memset"];
const ANNOTATIONS: [&str; 2] = ["user_annotation", "Operator"];

impl Event {
    fn is_in(&self, categories: &[&str]) -> bool {
        categories.contains(&&*self.cat)
    }

    fn time(&self) -> Range<f64> {
        self.ts..self.ts + self.dur
    }
}

/// When each annotation whose name begins like this was open, in order.
fn annotated(events: &[Event], prefix: &str) -> Vec<Range<f64>> {
    let is_wanted = |event: &&Event| event.is_in(&ANNOTATIONS) && event.name.starts_with(prefix);
    events.iter().filter(is_wanted).map(Event::time).collect()
}

/// The spans that a user would put into one step, in order.
fn phases(events: &[Event], step: &Range<f64>) -> Vec<(&'static str, Range<f64>)> {
    let find = |prefix| annotated(events, prefix).into_iter().find(|own| step.contains(&own.start));
    let named = [
        ("load", "## load_batch ##"),
        ("forward", "## forward ##"),
        ("backward", "## backward ##"),
        ("optimizer", "## optimizer ##"),
    ];
    let named = Vec::from_iter(named.iter().filter_map(|&(name, own)| Some((name, find(own)?))));
    match ["enumerate(DataLoader)", "Optimizer.zero_grad", "Optimizer.step"].map(find) {
        _ if !named.is_empty() => named,
        // This program has only PyTorch's own annotations, and clears its gradients after `forward`.
        [Some(load), Some(clear), Some(optimizer)] => vec![
            ("load", load.clone()),
            ("forward", load.end..clear.start),
            ("backward", clear.start..optimizer.start),
            ("optimizer", optimizer),
        ],
        _ => vec![("forward", step.clone())],
    }
}

/// Each kernel and copy, after the call that launched it, in the order of those calls.
fn launches(events: &[Event]) -> Vec<(&Event, &Event)> {
    let on_device = events.iter().filter(|event| event.is_in(&KERNELS) || event.is_in(&COPIES));
    let mut on_device: HashMap<_, _> = on_device.map(|own| (own.args.correlation, own)).collect();
    let calls = events.iter().filter(|event| event.is_in(&CALLS));
    let all = calls.filter_map(|call| Some((call, on_device.remove(&call.args.correlation)?)));
    let all = Vec::from_iter(all);
    assert_eq!(on_device.len(), 0, "some kernels have no launch");
    all
}

/// Of these works, the one that was the last to finish by `moment`.
fn last_finished(works: &[Work], moment: f64) -> Option<usize> {
    let finished = works.iter().enumerate().filter(|(_, work)| work.run.end <= moment);
    finished.max_by(|(_, a), (_, b)| a.run.end.total_cmp(&b.run.end)).map(|(index, _)| index)
}

fn dependencies(works: &[Work]) -> HashMap<usize, usize> {
    let mut stream_ends = HashMap::new();
    let dependency = |(index, work): (usize, &Work)| {
        let previous_end = stream_ends.insert(work.stream, work.run.end).unwrap_or(0.0);
        if work.run.start - work.queued.max(previous_end) < STREAM_WAIT {
            return None;
        }
        let other = last_finished(&works[..index], work.run.start)?;
        (work.run.start - works[other].run.end < STREAM_WAIT).then_some((index, other))
    };
    works.iter().enumerate().filter_map(dependency).collect()
}

/// The calls in which the host waited for the device.
fn waits(events: &[Event], launches: &[(&Event, &Event)], works: &[Work]) -> Vec<(f64, Action)> {
    let wait = |call: &Event, work| (call.ts, Action::Wait { work, returned: call.time().end });
    let mut waits = Vec::new();
    for call in events.iter().filter(|own| own.is_in(&CALLS) && own.name.ends_with("Synchronize")) {
        let earlier = &works[..launches.partition_point(|(launch, _)| launch.ts < call.ts)];
        waits.extend(last_finished(earlier, call.time().end).map(|work| wait(call, work)));
    }
    for (index, (call, launched)) in launches.iter().enumerate() {
        let (earlier, (long, many)) = (&works[..index], BLOCKED_LAUNCH);
        let unfinished = || earlier.iter().filter(|work| work.run.end > call.ts).count();
        if launched.name.contains("Pageable") {
            waits.push(wait(call, index));
        } else if call.dur > long && unfinished() > many {
            waits.extend(last_finished(earlier, call.time().end).map(|work| wait(call, work)));
        }
    }
    waits
}

/// The trace's events in order, with their times in seconds from the first step, and its steps.
fn events_and_steps(path: &Path) -> (Vec<Event>, Vec<Range<f64>>) {
    let file = std::fs::File::open(path);
    let file = file.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let mut json = String::new();
    flate2::read::GzDecoder::new(file).read_to_string(&mut json).unwrap();
    let mut events = serde_json::from_str::<Trace>(&json).unwrap().events;
    events.sort_by(|a, b| a.ts.total_cmp(&b.ts));

    let mut steps = annotated(&events, "ProfilerStep#");
    // A lone step is mostly the profiler's own starting and stopping.
    if let [only] = &mut steps[..] {
        let launches = launches(&events);
        let last_end = launches.iter().map(|(_, work)| work.time().end).fold(0.0, f64::max);
        *only = launches[0].0.ts..last_end;
    }
    let origin = steps[0].start;
    let seconds = |microseconds: f64| (microseconds - origin) / 1e6;
    events.iter_mut().for_each(|own| (own.ts, own.dur) = (seconds(own.ts), own.dur / 1e6));
    (events, steps.iter().map(|step| seconds(step.start)..seconds(step.end)).collect())
}

impl Recording {
    pub fn read(path: &Path) -> Self {
        let (events, steps) = events_and_steps(path);
        let launches = launches(&events);
        let work = |(call, launched): &(&Event, &Event)| Work {
            stream: launched.args.stream.unwrap(),
            is_copy: launched.is_in(&COPIES),
            queued: call.time().end.min(launched.ts),
            run: launched.time(),
        };
        let works = Vec::from_iter(launches.iter().map(work));
        let seconds = steps.last().unwrap().end;

        let mut script = Vec::new();
        for step in &steps {
            script.push((step.start, Action::BeginStep));
            for (name, time) in phases(&events, step) {
                script.extend([(time.start, Action::Enter(name)), (time.end, Action::Exit)]);
            }
            script.push((step.end, Action::EndStep));
        }
        let launch_times = launches.iter().map(|(call, _)| call.ts);
        script.extend(launch_times.zip((0..).map(Action::Launch)));
        // The profiler synchronises as it stops, which the program would not have.
        script.extend(waits(&events, &launches, &works).into_iter().filter(|own| own.0 < seconds));
        script.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self { dependencies: dependencies(&works), works, script, seconds }
    }
}
