//! Graph capture, what breaks it, and the graphs that it yields.

use crate::abi::*;
use crate::cuda::kernel::Launch;
use crate::cuda::stream::{Kind, Stream};
use crate::world::{World, call};

pub type Mode = u32;
pub const GLOBAL: Mode = 0;
const RELAXED: Mode = 2;

pub struct Capture {
    pub stream: Handle,
    pub launches: Vec<Launch>,
    mode: Mode,
    thread: usize,
    is_invalidated: bool,
}

impl World {
    /// Ruins each capture that `conflicts`, and fails with `code` if there was one.
    pub fn invalidate_captures(
        &mut self,
        code: Code,
        conflicts: impl Fn(&Stream, &Capture) -> bool,
    ) -> Outcome {
        let mut outcome = Ok(());
        for stream in self.streams.live.values_mut() {
            let conflict = stream.capture.as_ref().is_some_and(|c| conflicts(stream, c));
            if let (true, Some(capture)) = (conflict, &mut stream.capture) {
                capture.is_invalidated = true;
                outcome = Err(code);
            }
        }
        outcome
    }

    /// The check in every "potentially unsafe" call. CUDA does not list them, so all that are not
    /// known to be safe make it.
    pub fn unsafe_call(&mut self) -> Outcome {
        let (thread, mode) = (self.thread().id, self.thread().capture_mode);
        let mode = if self.setting("never_relaxed") == Some(1) { GLOBAL } else { mode };
        self.invalidate_captures(CAPTURE_UNSUPPORTED, |_, capture| {
            if capture.thread == thread {
                mode != RELAXED && capture.mode != RELAXED
            } else {
                mode == GLOBAL && capture.mode == GLOBAL
            }
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut Mode>) -> Code {
    call("cuThreadExchangeStreamCaptureMode", |world| {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(INVALID_VALUE)?;
        std::mem::swap(mode, &mut world.thread().capture_mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(handle: Handle, mode: Mode) -> Code {
    call("cuStreamBeginCapture", |world| {
        let (handle, thread) = (world.stream(handle)?, world.thread().id);
        let stream = world.streams.get(handle);
        match stream {
            Stream { kind: Kind::Legacy, .. } => return Err(CAPTURE_UNSUPPORTED),
            Stream { capture: Some(_), .. } => return Err(ILLEGAL_STATE),
            _ => {}
        }
        let launches = Vec::new();
        stream.capture =
            Some(Capture { stream: handle, launches, mode, thread, is_invalidated: false });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(handle: Handle, graph: Out<Handle>) -> Code {
    call("cuStreamEndCapture", |world| {
        let (handle, thread) = (world.stream(handle)?, world.thread().id);
        let capture = world.streams.get(handle).capture.take().ok_or(ILLEGAL_STATE)?;
        if capture.mode != RELAXED && capture.thread != thread {
            return Err(CAPTURE_WRONG_THREAD);
        }
        if capture.is_invalidated {
            return give(graph, 0).and(Err(CAPTURE_INVALIDATED));
        }
        give(graph, world.graphs.insert(capture.launches))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(handle: Handle, status: Out<u32>) -> Code {
    call("cuStreamIsCapturing", |world| {
        let handle = world.stream(handle)?;
        let &mut Stream { context, kind, ref capture, .. } = world.streams.get(handle);
        let answer = capture.as_ref().map_or(0, |capture| 1 + u32::from(capture.is_invalidated));
        let mut capturing = world.streams.live.values().filter(|stream| stream.capture.is_some());
        if kind == Kind::Legacy && capturing.any(|stream| stream.is_ordered_with(context, kind)) {
            return Err(CAPTURE_IMPLICIT);
        }
        give(status, answer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>) -> Code {
    call("cuGraphGetNodes", |world| match nodes {
        None => give(count, world.graphs.get(graph).len()),
        Some(_) => Err(NOT_SUPPORTED),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    _flags: u64,
) -> Code {
    call("cuGraphInstantiate", |world| {
        let launches = world.graphs.get(graph).clone();
        give(executable, world.graphs.insert(launches))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Code {
    call("cuGraphLaunch", |world| {
        let stream = world.stream(stream)?;
        let launches = world.graphs.get(executable).clone();
        launches.into_iter().try_for_each(|launch| world.launch(stream, launch))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    call("cuGraphDestroy", |world| {
        world.graphs.remove(graph);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Code {
    cuGraphDestroy(executable)
}
