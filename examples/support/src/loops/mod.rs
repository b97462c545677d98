//! Made-up loops whose true bottleneck is known.
//!
//! A loop is a script for each of its threads. `model` runs the scripts in virtual time, by CUDA's
//! rules for streams. The truth is found by experiment: shorten each phase in turn, and see what
//! the steps gain. Nothing here knows how tracing-gpu reaches its verdict.

mod generate;
mod model;

pub use generate::{WARM_UP, card_of, generate, generate_sloppy};
pub use model::{Kernel, Run, SpanRun, StepRun};

/// Each phase in turn is shortened to this much of its time.
const SHORTENED_TO: f64 = 0.7;
/// A cause is clear if that gains this much of the time, and twice what any other phase gains.
const CLEAR_GAIN: f64 = 0.09;

/// Work that could be sped up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Phase {
    /// The innermost span around it, if there is one.
    pub span: Option<&'static str>,
    /// Whether it is a kernel or a copy, and not the host's work.
    pub is_on_gpu: bool,
}

/// One thing that a thread does. Streams, events and channels are numbered from 0.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// Begins a step.
    BeginStep,
    /// Ends it.
    EndStep,
    /// Enters a span, on a stream or on none.
    Enter(&'static str, Option<usize>),
    /// Exits the innermost span.
    Exit,
    /// Works on the host for so many seconds.
    Work(f64),
    /// Queues so many seconds of work on a stream.
    Launch(usize, f64),
    /// Records an event on a stream, in that order.
    Record(usize, usize),
    /// Makes a stream wait for an event, in that order.
    StreamWait(usize, usize),
    /// Waits for an event.
    AwaitEvent(usize),
    /// Waits for a stream.
    Synchronize(usize),
    /// Sends on a channel, and waits while that holds [`CHANNEL_SIZE`] items.
    Send(usize),
    /// Waits for an item of a channel.
    Receive(usize),
}

/// How many items a channel holds.
pub const CHANNEL_SIZE: usize = 2;

/// A whole program.
#[derive(Clone, Debug)]
pub struct Loop {
    /// Each thread's script. The first has the steps.
    pub threads: Vec<Vec<Op>>,
    /// What it is made of, for a test's message.
    pub features: Vec<&'static str>,
}

impl Loop {
    /// Runs it in virtual time.
    pub fn run(&self) -> Run {
        model::run(self, None)
    }

    /// The one phase whose shortening gains far more than any other's, if there is one.
    pub fn clear_cause(&self) -> Option<Phase> {
        let usual = self.run();
        let gain = |&phase: &Phase| {
            let shortened = model::run(self, Some((phase, SHORTENED_TO)));
            (1.0 - shortened.seconds() / usual.seconds(), phase)
        };
        let mut gains = Vec::from_iter(usual.phases.iter().map(gain));
        gains.sort_by(|a, b| b.0.total_cmp(&a.0));
        let [(best, phase), (second, _), ..] = gains[..] else { return None };
        (best >= CLEAR_GAIN && best >= 2.0 * second).then_some(phase)
    }
}
