//! Generated loops, run for real through the layer and the simulated driver. The crate's unit tests
//! judge thousands more in virtual time.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use cudarc::driver::CudaEvent;
use example_support::loops::{CHANNEL_SIZE, Loop, Op, card_of, generate, generate_sloppy};
use tracing_gpu::{Bound, Handle};

use crate::support::*;

struct Machine {
    streams: Vec<Gpu>,
    events: Mutex<HashMap<usize, std::sync::Arc<CudaEvent>>>,
    channels: Vec<(SyncSender<()>, Mutex<Receiver<()>>)>,
}

impl Machine {
    fn perform(&self, script: &[Op], telemetry: &Handle) {
        let (mut spans, mut step, mut number) = (Vec::new(), None, 0);
        let event = |index| self.events.lock().unwrap().get(&index).cloned();
        for &op in script {
            match op {
                Op::BeginStep => (number, step) = (number + 1, Some(telemetry.step(number + 1))),
                Op::EndStep => drop(step.take()),
                Op::Enter(name, Some(stream)) => {
                    spans.push(self.streams[stream].span(name).entered())
                }
                Op::Enter(name, None) => {
                    spans.push(info_span!("named", otel.name = name).entered())
                }
                Op::Exit => drop(spans.pop()),
                Op::Work(seconds) => sleep(Duration::from_secs_f64(seconds)),
                Op::Launch(stream, seconds) => {
                    self.streams[stream].launch(Duration::from_secs_f64(seconds))
                }
                Op::Record(stream, index) => {
                    let recorded = self.streams[stream].cuda.record_event(None).unwrap();
                    self.events.lock().unwrap().insert(index, recorded.into());
                }
                Op::StreamWait(stream, index) => {
                    self.streams[stream].cuda.wait(&event(index).unwrap()).unwrap()
                }
                Op::AwaitEvent(index) => {
                    event(index).iter().for_each(|event| event.synchronize().unwrap())
                }
                Op::Synchronize(stream) => self.streams[stream].cuda.synchronize().unwrap(),
                Op::Send(channel) => self.channels[channel].0.send(()).unwrap(),
                Op::Receive(channel) => self.channels[channel].1.lock().unwrap().recv().unwrap(),
            }
        }
    }
}

const LOOPS: usize = 8;

#[test]
fn generated_loops_on_the_simulator_are_never_wrong_and_mostly_right() {
    let right = count_right(generate);
    assert!(right > LOOPS / 2, "{right}");
}

#[test]
fn sloppy_loops_on_the_simulator_are_never_wrong_and_not_all_unclear() {
    assert_ne!(count_right(generate_sloppy), 0);
}

/// Runs the first quick loops that have a clear cause, and panics at a wrong verdict.
fn count_right(generate: fn(u64, usize, f64) -> Loop) -> usize {
    let program = |seed| generate(seed, 36, 0.02);
    let run = |seed: &str| {
        let (telemetry, program) = (init(), program(seed.parse().unwrap()));
        let channel = |_| sync_channel(CHANNEL_SIZE);
        let machine = Machine {
            streams: (0..6).map(|stream| Gpu::on_device(card_of(stream))).collect(),
            events: Mutex::default(),
            channels: (0..4)
                .map(channel)
                .map(|(sender, receiver)| (sender, receiver.into()))
                .collect(),
        };
        std::thread::scope(|threads| {
            for script in &program.threads {
                threads.spawn(|| machine.perform(script, &telemetry));
            }
        });
        let verdict = telemetry.shutdown(AMPLE).summary.verdict.unwrap();
        println!(
            "{:?}\n{verdict}\nfound: {:?} {:?}.",
            program.features, verdict.bound, verdict.span
        );
    };
    if is_the_program() {
        Program::new().run_case("", run);
    }
    let is_quick = |seed: &u64| program(*seed).run().seconds() < 4.0;
    let clear =
        (0..).filter(is_quick).filter_map(|seed| Some((seed, program(seed).clear_cause()?)));
    let mut right = 0;
    for (seed, cause) in clear.take(LOOPS) {
        let simulated = Program::new().without_export().sim("devices=2");
        let found = simulated.run_case(&seed.to_string(), run).stdout;
        let bound = if cause.is_on_gpu { Bound::Gpu } else { Bound::Host };
        if !found.contains("found: Unclear") {
            assert!(
                found.contains(&format!("found: {bound:?} {:?}.", cause.span)),
                "seed {seed}: {cause:?}\n{found}"
            );
            right += 1;
        }
    }
    right
}
