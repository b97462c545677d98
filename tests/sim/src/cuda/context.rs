//! Primary contexts, and each thread's stack of current ones. A context is known by its GPU.

use crate::abi::*;
use crate::cuda::green::CONVERTED;
use crate::world::{World, call, synchronise};

const FIRST_HANDLE: Handle = 0x0c00_0000;

pub fn handle_of(context: usize) -> Handle {
    FIRST_HANDLE + context
}

impl World {
    /// The GPU of this thread's current context.
    pub fn current_gpu(&mut self) -> Option<usize> {
        self.thread().contexts.last().map(|handle| (handle & !CONVERTED) - FIRST_HANDLE)
    }

    fn push_context(&mut self, handle: Handle) {
        if (handle & !CONVERTED).wrapping_sub(FIRST_HANDLE) >= self.gpus.len() {
            undefined(format_args!("{handle:#x} is not a context"));
        }
        self.note_current(handle);
        self.thread().contexts.push(handle);
    }

    /// Fails as every call does in a context that is destroyed or has a sticky error.
    pub fn usable(&mut self, context: usize) -> Outcome<usize> {
        let gpu = &self.gpus[context];
        match gpu.sticky.or((gpu.retains == 0).then_some(CONTEXT_IS_DESTROYED)) {
            None => Ok(context),
            Some(code) => {
                self.count("calls_in_dead_context", 1);
                Err(code)
            }
        }
    }

    pub fn current_context(&mut self) -> Outcome<usize> {
        let context = self.current_gpu().ok_or(INVALID_CONTEXT)?;
        self.usable(context)
    }

    fn reset(&mut self, context: usize) {
        let orphans = self.events.remove_all(|event| event.context == context);
        self.count("events_orphaned", orphans);
        self.streams.remove_all(|stream| stream.context == context);
        self.gpus[context].sticky = None;
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(handle: Out<Handle>, ordinal: i32) -> Code {
    call("cuDevicePrimaryCtxRetain", |world| {
        let context = world.gpu_index(ordinal)?;
        world.count("contexts_created", (world.gpus[context].retains == 0).into());
        world.gpus[context].retains += 1;
        give(handle, handle_of(context))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: i32) -> Code {
    call("cuDevicePrimaryCtxRelease", |world| {
        let context = world.gpu_index(ordinal)?;
        let retains = world.gpus[context].retains.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        world.gpus[context].retains = retains;
        if retains == 0 {
            world.reset(context);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) -> Code {
    call("cuDevicePrimaryCtxGetState", |world| {
        give(flags, 0)?;
        give(active, (world.gpus[world.gpu_index(ordinal)?].retains > 0).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(handle: Out<Handle>) -> Code {
    call("cuCtxGetCurrent", |world| {
        give(handle, world.thread().contexts.last().copied().unwrap_or(0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(handle: Handle) -> Code {
    call("cuCtxSetCurrent", |world| {
        world.thread().contexts.pop();
        if handle != 0 {
            world.push_context(handle);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(handle: Handle) -> Code {
    call("cuCtxPushCurrent", |world| {
        (handle != 0).then(|| world.push_context(handle)).ok_or(INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(handle: Out<Handle>) -> Code {
    call("cuCtxPopCurrent", |world| {
        let context = world.thread().contexts.pop().ok_or(INVALID_CONTEXT)?;
        give(handle, context).or(Ok(()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(ordinal: Out<i32>) -> Code {
    call("cuCtxGetDevice", |world| {
        let context = world.current_context()?;
        let position = world.visible.iter().flatten().position(|&gpu| gpu == context);
        give(ordinal, position.ok_or(INVALID_CONTEXT)? as i32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    synchronise("cuCtxSynchronize", |world| {
        let context = world.current_context()?;
        // This conflicts with any capture in the context, whatever the modes.
        world.invalidate_captures(CAPTURE_UNSUPPORTED, |stream, _| stream.context == context)?;
        let streams = world.streams.live.values().filter(|stream| stream.context == context);
        Ok(streams.map(|stream| stream.tail.clone()).collect())
    })
}

/// It is only for contexts from `cuCtxCreate`, and there are none.
#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(_context: usize) -> Code {
    call("cuCtxDestroy", |_| Err(INVALID_CONTEXT))
}
