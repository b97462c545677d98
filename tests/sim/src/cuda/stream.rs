//! Streams, and the order between them.

use crate::abi::*;
use crate::clock::now;
use crate::cuda::capture::Capture;
use crate::cuda::context::handle_of;
use crate::cuda::green::CONVERTED;
use crate::schedule::Finish;
use crate::world::{World, call, synchronise};

pub const PER_THREAD: Handle = 2;
/// From a submission until an idle device starts on it.
const LATENCY_NS: i64 = 5_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Legacy,
    PerThread(usize),
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub context: usize,
    pub kind: Kind,
    pub tail: Finish,
    pub capture: Option<Capture>,
    pub is_green: bool,
}

impl Stream {
    pub fn new(context: usize, kind: Kind) -> Self {
        Self { context, kind, tail: Finish::already(), capture: None, is_green: false }
    }

    /// The legacy stream and the blocking streams of a context wait for each other.
    pub fn is_ordered_with(&self, context: usize, kind: Kind) -> bool {
        let kinds = [self.kind, kind];
        self.context == context
            && kinds.contains(&Kind::Legacy)
            && !kinds.contains(&Kind::NonBlocking)
    }
}

impl World {
    /// Resolves the special handles, through this thread and its current context.
    pub fn stream(&mut self, handle: Handle) -> Outcome<Handle> {
        if handle > PER_THREAD {
            let context = self.streams.get(handle).context;
            return self.usable(context).map(|_| handle);
        }
        let context = self.current_context()?;
        let kind =
            if handle == PER_THREAD { Kind::PerThread(self.thread().id) } else { Kind::Legacy };
        let known = self.streams.live.iter().find(|(_, s)| s.context == context && s.kind == kind);
        let known = known.map(|(&handle, _)| handle);
        Ok(known.unwrap_or_else(|| self.streams.insert(Stream::new(context, kind))))
    }

    /// The stream's GPU, and whether the stream is in its green context.
    pub fn context_of_stream(&mut self, named: Handle) -> Outcome<(usize, bool)> {
        let handle = self.stream(named)?;
        self.invalidate_captures(CAPTURE_UNSUPPORTED, |_, capture| capture.stream == handle)?;
        Ok((self.streams.get(handle).context, self.is_green(named)))
    }

    /// Queues work of `length` host nanoseconds, which also waits for `other`.
    pub fn enqueue(
        &mut self,
        handle: Handle,
        length: u64,
        other: Option<Finish>,
    ) -> Outcome<Finish> {
        let &mut Stream { context, kind, ref tail, .. } = self.streams.get(handle);
        let mut after: Vec<Finish> = other.into_iter().chain([tail.clone()]).collect();
        self.invalidate_captures(CAPTURE_UNSUPPORTED, |_, capture| capture.stream == handle)?;
        if kind == Kind::Legacy {
            self.invalidate_captures(CAPTURE_IMPLICIT, |s, _| s.is_ordered_with(context, kind))?;
        }
        let ordered = self.streams.live.values().filter(|s| s.is_ordered_with(context, kind));
        after.extend(ordered.map(|stream| stream.tail.clone()));
        let earliest = now() + self.setting("latency_ns").unwrap_or(LATENCY_NS) as u64;
        let finish = match self.hardware_queue(handle) {
            None => self.schedule.add(earliest, after, length),
            // Kernels of two streams still overlap, but one that waits holds up all behind it.
            Some(queue) => {
                let last_starts = &mut self.gpus[context].queues.last_starts;
                after.extend(last_starts.remove(&queue));
                let start = self.schedule.add(earliest, after, 0);
                last_starts.insert(queue, start.clone());
                self.schedule.add(earliest, vec![start], length)
            }
        };
        if self.setting("launch_queue").is_some() {
            self.gpus[context].queues.launched.push_back(finish.clone());
        }
        self.streams.get(handle).tail = finish.clone();
        Ok(finish)
    }

    /// Streams take the queues in turn. With no limit on those, each has one to itself.
    fn hardware_queue(&self, stream: Handle) -> Option<usize> {
        (stream / HANDLE_SPACING).checked_rem(self.setting("connections")? as usize)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(handle: Out<Handle>, flags: u32) -> Code {
    call("cuStreamCreate", |world| {
        let context = world.current_context()?;
        world.unsafe_call()?;
        let kind = if flags & 1 == 0 { Kind::Blocking } else { Kind::NonBlocking };
        let stream = Stream { is_green: world.is_green(0), ..Stream::new(context, kind) };
        give(handle, world.streams.insert(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(handle: Handle) -> Code {
    call("cuStreamDestroy", |world| {
        if handle <= PER_THREAD {
            return Err(INVALID_HANDLE);
        }
        world.stream(handle)?;
        world.unsafe_call()?;
        world.streams.remove(handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(handle: Handle, context: Out<Handle>) -> Code {
    call("cuStreamGetCtx", |world| {
        let (gpu, is_green) = world.context_of_stream(handle)?;
        give(context, handle_of(gpu) + if is_green { CONVERTED } else { 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(handle: Handle) -> Code {
    synchronise("cuStreamSynchronize", |world| {
        let handle = world.stream(handle)?;
        world.unsafe_call()?;
        Ok(vec![world.enqueue(handle, 0, None)?])
    })
}
