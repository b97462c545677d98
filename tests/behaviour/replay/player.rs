//! Plays a recording's script on the simulator, inside real spans.
//!
//! One thread makes all the launches. PyTorch makes those of `backward` on a second one, in no span
//! of its own, and events cannot tell the difference.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use cudarc::driver::CudaEvent;
use tracing_gpu::Telemetry;

use super::recording::{Action, Recording};
use super::truth::{Work, busiest_stream};
use crate::support::*;

/// Where the user has written `gpu.stream`.
#[derive(Clone, Copy, PartialEq)]
pub enum Spans {
    /// On `forward`, `backward` and `optimizer`.
    Phases,
    /// On a span around the whole step, from which all the phases inherit it, even `load`.
    WholeStep,
}

pub struct Player<'a> {
    recording: &'a Recording,
    /// Only the busiest is given to tracing-gpu. The others belong to NCCL and to the loader.
    streams: HashMap<u64, PlainStream>,
    timed: Stream,
    /// The works that the host or another stream waits for, and each one's latest event and planned end.
    awaited: HashSet<usize>,
    finishes: HashMap<usize, (CudaEvent, f64)>,
    /// When each stream would finish its work, had the host never been late.
    planned_ends: HashMap<u64, f64>,
    /// When the replay began, in `wall_seconds`. All other times are counted from it.
    began: f64,
    /// The time at which the script's own clock reads zero. Each wait moves it.
    origin: f64,
    played: Vec<Work>,
}

impl<'a> Player<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let mut streams = HashMap::new();
        for work in &recording.works {
            streams.entry(work.stream).or_insert_with(PlainStream::new);
        }
        let timed = Stream::new(&streams[&busiest_stream(&recording.works)].cuda);
        let by_host = recording.script.iter().filter_map(|(_, action)| match action {
            Action::Wait { work, .. } => Some(*work),
            _ => None,
        });
        let awaited = by_host.chain(recording.dependencies.values().copied()).collect();
        let (finishes, planned_ends, played) = Default::default();
        Self {
            recording,
            streams,
            timed,
            awaited,
            finishes,
            planned_ends,
            began: 0.0,
            origin: 0.0,
            played,
        }
    }

    /// Loops the steps for at least so long. Returns what the simulator truly ran, and when the
    /// last step ended.
    pub fn play(mut self, telemetry: &Telemetry, spans: Spans, seconds: f64) -> (Vec<Work>, f64) {
        // Launches are tens of microseconds apart, and by default a sleep may be 50 too long.
        // SAFETY: this option takes one number, and changes only this thread's timers.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong) }, 0);
        let stream = self.timed.id();
        let (mut steps, mut open_step, mut open_phase) = (0, None, None);
        self.began = wall_seconds();
        while self.now() < seconds {
            for (due, action) in &self.recording.script {
                self.sleep_until(*due);
                match *action {
                    Action::BeginStep => {
                        steps += 1;
                        let step = telemetry.step(steps);
                        let whole = || info_span!("whole", gpu.stream = stream).entered();
                        open_step = Some(((spans == Spans::WholeStep).then(whole), step));
                    }
                    Action::Enter(name) => {
                        let own = (spans == Spans::Phases && name != "load").then_some(stream);
                        let span = info_span!("phase", otel.name = name, gpu.stream = own);
                        open_phase = Some(span.entered());
                    }
                    Action::Exit => drop(open_phase.take().unwrap()),
                    Action::EndStep => drop(open_step.take().unwrap()),
                    Action::Launch(work) => self.launch(*due, work),
                    Action::Wait { work, returned } => self.wait(*due, work, returned),
                }
            }
            self.origin += self.recording.seconds;
        }
        let ended = self.now();
        (self.played, ended)
    }

    fn now(&self) -> f64 {
        wall_seconds() - self.began
    }

    /// A host that is late catches up, so a busy machine changes the shares but little.
    fn sleep_until(&self, due: f64) {
        if let Ok(left) = Duration::try_from_secs_f64(self.origin + due - self.now()) {
            sleep(left);
        }
    }

    fn launch(&mut self, due: f64, index: usize) {
        let Work { stream: number, is_copy, ref run, .. } = self.recording.works[index];
        let (stream, length) = (&self.streams[&number], run.end - run.start);
        let planned_end = self.planned_ends.entry(number).or_default();
        if let Some(other) = self.recording.dependencies.get(&index) {
            let (event, others_end) = &self.finishes[other];
            stream.cuda.wait(event).unwrap();
            *planned_end = planned_end.max(*others_end);
        }
        *planned_end = planned_end.max(self.origin + due) + length;
        let planned_end = *planned_end;
        let launch = if is_copy { PlainStream::copy } else { PlainStream::launch };
        launch(stream, Duration::from_secs_f64(length));
        let (returned, end) = (self.now(), sim::kernel_end() - self.began);
        let (queued, run) = (returned.min(end - length), end - length..end);
        self.played.push(Work { stream: number, is_copy, queued, run });
        if self.awaited.contains(&index) {
            self.finishes.insert(index, (stream.cuda.record_event(None).unwrap(), planned_end));
        }
    }

    /// The host goes on as long after the work's end as it did in the recording. The script's
    /// clock follows the plan, or each delay of this machine's would stay in it for good.
    fn wait(&mut self, called: f64, work: usize, returned: f64) {
        let (event, planned_end) = &self.finishes[&work];
        event.synchronize().unwrap();
        let released = called.max(self.recording.works[work].run.end).min(returned);
        self.origin = planned_end.max(self.origin + called) - released;
    }
}
