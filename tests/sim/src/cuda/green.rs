//! Green contexts, of which each GPU can have one. It may be current on only one thread at a time.
//!
//! It shares everything else with the primary context.

use crate::abi::*;
use crate::cuda::context::handle_of;
use crate::cuda::stream::{Kind, PER_THREAD, Stream};
use crate::world::{World, call};

/// From a primary context's handle to that of its green context, once converted to a `CUcontext`.
pub const CONVERTED: Handle = 0x100;
/// From a GPU's index to its `CUgreenCtx`.
const FIRST_HANDLE: Handle = 0x0b00_0000;

impl World {
    /// Notes that this thread is about to make the context `handle` current.
    pub fn note_current(&mut self, handle: Handle) {
        if handle & CONVERTED == 0 {
            return;
        }
        self.count("green_made_current", 1);
        let own = self.thread().id;
        if self.threads.iter().any(|other| other.id != own && other.contexts.contains(&handle)) {
            undefined(format_args!("a green context is current on two threads"));
        }
    }

    /// Whether the stream that the caller names, which may be a default one, is in a green context.
    pub fn is_green(&mut self, stream: Handle) -> bool {
        if stream > PER_THREAD {
            return self.streams.get(stream).is_green;
        }
        self.thread().contexts.last().is_some_and(|context| context & CONVERTED != 0)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxCreate(green: Out<Handle>, _: Handle, ordinal: i32, _: u32) -> Code {
    call("cuGreenCtxCreate", |world| {
        let gpu = world.gpu_index(ordinal)?;
        world.gpus[gpu].retains += 1;
        give(green, FIRST_HANDLE + gpu)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxFromGreenCtx(context: Out<Handle>, green: Handle) -> Code {
    call("cuCtxFromGreenCtx", |_| give(context, handle_of(green - FIRST_HANDLE) + CONVERTED))
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxStreamCreate(stream: Out<Handle>, green: Handle, _: u32, _: i32) -> Code {
    call("cuGreenCtxStreamCreate", |world| {
        let new = Stream { is_green: true, ..Stream::new(green - FIRST_HANDLE, Kind::NonBlocking) };
        give(stream, world.streams.insert(new))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx_v2(stream: Handle, primary: Out<Handle>, green: Out<Handle>) -> Code {
    call("cuStreamGetCtx", |world| {
        let (gpu, is_green) = world.context_of_stream(stream)?;
        if is_green && stream == PER_THREAD {
            return Err(INVALID_HANDLE);
        }
        give(primary, handle_of(gpu))?;
        give(green, if is_green { FIRST_HANDLE + gpu } else { 0 })
    })
}
