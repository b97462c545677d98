//! Runs a loop's scripts in virtual time.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use super::generate::WARM_UP;
use super::{CHANNEL_SIZE, Loop, Op, Phase};

/// What a call costs its thread, how long the device takes to see it, and how long a thread takes
/// to wake.
const CALL: f64 = 3e-6;
const LATENCY: f64 = 8e-6;
const WAKE: f64 = 60e-6;
/// A launch blocks while its stream has this many waiting.
const QUEUE_SIZE: usize = 1000;

/// One span, as it ran.
pub struct SpanRun {
    /// Its name.
    pub name: &'static str,
    /// The index of its thread.
    pub thread: usize,
    /// How many spans and steps were around it.
    pub depth: usize,
    /// Its time on the host.
    pub host: Range<f64>,
    /// Its stream, and when that reached its start and its end.
    pub device: Option<(usize, Range<f64>)>,
}

/// One step, as it ran.
pub struct StepRun {
    /// Its time on the host.
    pub host: Range<f64>,
    /// The indices of its own spans, and of those that other threads ended meanwhile.
    pub spans: Range<usize>,
    /// When the last work that its own thread had queued was over.
    pub completed: f64,
}

/// One kernel or copy, as it ran.
pub struct Kernel {
    /// Its stream.
    pub stream: usize,
    /// The innermost span around its launch.
    pub span: Option<&'static str>,
    /// Whether any span around its launch was on that stream.
    pub is_timed: bool,
    /// Its time on the GPU.
    pub ran: Range<f64>,
}

/// All that happened.
#[derive(Default)]
pub struct Run {
    /// The spans, in the order of their exits.
    pub spans: Vec<SpanRun>,
    /// The steps.
    pub steps: Vec<StepRun>,
    /// The kernels and copies.
    pub kernels: Vec<Kernel>,
    /// When a thread worked, and in which span.
    pub host_work: Vec<(Option<&'static str>, Range<f64>)>,
    /// When the steps' thread was in a synchronise, and in which span.
    pub synchronises: Vec<(Option<&'static str>, Range<f64>)>,
    pub(super) phases: BTreeSet<Phase>,
}

impl Run {
    /// From the end of the warm-up to the completion of the last step.
    pub fn seconds(&self) -> f64 {
        let completed = |steps: &[StepRun]| steps.iter().map(|s| s.completed).fold(0.0, f64::max);
        completed(&self.steps) - completed(&self.steps[..WARM_UP])
    }
}

#[derive(Default)]
struct Thread {
    now: f64,
    next: usize,
    open: Vec<SpanRun>,
    /// When the open step began, and how many spans had ended by then.
    step: Option<(f64, usize)>,
    queued_until: f64,
}

#[derive(Default)]
struct Channel {
    sent: Vec<f64>,
    received: Vec<f64>,
}

#[derive(Default)]
struct Machine {
    /// When each stream's latest operations end.
    streams: [VecDeque<f64>; 8],
    events: [f64; 8],
    channels: [Channel; 8],
    shortened: Option<(Phase, f64)>,
    run: Run,
}

pub fn run(program: &Loop, shortened: Option<(Phase, f64)>) -> Run {
    let mut machine = Machine { shortened, ..Machine::default() };
    let mut threads = Vec::from_iter(program.threads.iter().map(|_| Thread::default()));
    while threads[0].next < program.threads[0].len() {
        // The thread that is furthest behind goes next, so that shared streams get their work in order.
        let ready = threads.iter().enumerate().filter_map(|(index, thread)| {
            let op = *program.threads[index].get(thread.next)?;
            Some((machine.ready_at(op, thread.now)?, index, op))
        });
        let (now, index, op) = ready.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a deadlock");
        let thread = &mut threads[index];
        (thread.now, thread.next) = (now, thread.next + 1);
        machine.perform(op, index, thread);
    }
    machine.run
}

impl Machine {
    /// Returns `None` while `op` waits for another thread.
    fn ready_at(&self, op: Op, now: f64) -> Option<f64> {
        let woken_by = |at: f64| if at > now { at + WAKE } else { now };
        match op {
            Op::Receive(channel) => {
                let Channel { sent, received } = &self.channels[channel];
                sent.get(received.len()).copied().map(woken_by)
            }
            Op::Send(channel) => {
                let Channel { sent, received } = &self.channels[channel];
                let Some(freed) = sent.len().checked_sub(CHANNEL_SIZE) else { return Some(now) };
                received.get(freed).copied().map(woken_by)
            }
            _ => Some(now),
        }
    }

    fn perform(&mut self, op: Op, index: usize, thread: &mut Thread) {
        thread.now += CALL;
        let (span, began) = (thread.span(), thread.now);
        match op {
            Op::BeginStep => thread.step = Some((thread.now, self.run.spans.len())),
            Op::EndStep => {
                let (began, first) = thread.step.take().expect("a step");
                let (host, spans) = (began..thread.now, first..self.run.spans.len());
                let completed = thread.queued_until.max(thread.now);
                self.run.steps.push(StepRun { host, spans, completed });
            }
            Op::Enter(name, stream) => {
                let stream = stream.or_else(|| Some(thread.open.last()?.device.as_ref()?.0));
                let (depth, entered) =
                    (thread.open.len() + usize::from(thread.step.is_some()), thread.now);
                let device = stream.map(|stream| (stream, self.queue(stream, 0.0, 0.0, thread)));
                thread.open.push(SpanRun {
                    name,
                    thread: index,
                    depth,
                    host: entered..0.0,
                    device,
                });
            }
            Op::Exit => {
                let mut span = thread.open.pop().expect("a span");
                if let Some((stream, ran)) = &mut span.device {
                    ran.end = self.queue(*stream, 0.0, 0.0, thread).end;
                }
                span.host.end = thread.now;
                self.run.spans.push(span);
            }
            Op::Work(seconds) => thread.now += self.length(seconds, false, thread),
            Op::Launch(stream, seconds) => {
                let seconds = self.length(seconds, true, thread);
                let ran = self.queue(stream, 0.0, seconds, thread);
                let mut timed = thread.open.iter().filter_map(|span| span.device.as_ref());
                let is_timed = timed.any(|device| device.0 == stream);
                self.run.kernels.push(Kernel { stream, span, is_timed, ran });
            }
            Op::Record(stream, event) => {
                self.events[event] = self.queue(stream, 0.0, 0.0, thread).end
            }
            Op::StreamWait(stream, event) => {
                _ = self.queue(stream, self.events[event], 0.0, thread)
            }
            Op::AwaitEvent(event) => thread.wait_until(self.events[event]),
            Op::Synchronize(stream) => {
                thread.wait_until(*self.streams[stream].back().unwrap_or(&0.0))
            }
            Op::Send(channel) => self.channels[channel].sent.push(thread.now),
            Op::Receive(channel) => self.channels[channel].received.push(thread.now),
        }
        match op {
            Op::Work(_) => self.run.host_work.push((span, began..thread.now)),
            Op::AwaitEvent(_) | Op::Synchronize(_) if index == 0 => {
                self.run.synchronises.push((span, began..thread.now));
            }
            _ => {}
        }
    }

    fn length(&mut self, seconds: f64, is_on_gpu: bool, thread: &Thread) -> f64 {
        let phase = Phase { span: thread.span(), is_on_gpu };
        match self.shortened {
            Some((shortened, factor)) if shortened == phase => return seconds * factor,
            Some(_) => {}
            None => _ = self.run.phases.insert(phase),
        }
        seconds
    }

    /// Returns when the stream runs an operation of so many seconds, which cannot start before `after`.
    fn queue(
        &mut self,
        stream: usize,
        after: f64,
        seconds: f64,
        thread: &mut Thread,
    ) -> Range<f64> {
        let queue = &mut self.streams[stream];
        if queue.len() == QUEUE_SIZE {
            thread.now = thread.now.max(queue.pop_front().unwrap_or(0.0));
        }
        let start = queue.back().unwrap_or(&0.0).max(thread.now + LATENCY).max(after);
        queue.push_back(start + seconds);
        thread.queued_until = thread.queued_until.max(start + seconds);
        start..start + seconds
    }
}

impl Thread {
    fn span(&self) -> Option<&'static str> {
        self.open.last().map(|span| span.name).or(self.step.map(|_| "step"))
    }

    fn wait_until(&mut self, moment: f64) {
        if moment > self.now {
            self.now = moment + WAKE;
        }
    }
}
