//! Modules and launches.

use std::ffi::{CStr, c_char};

use crate::abi::*;
use crate::world::{World, call};
use crate::{exit, ptx};

/// A kernel of this name is not interpreted: it takes its one argument's worth of nanoseconds.
const SPIN: &str = "spin_ns";
/// So does this, which stands for a copy: it takes its stream's time, and is not in utilisation.
const COPY: &str = "copy_ns";

#[derive(Clone)]
pub struct Launch {
    kernel: Handle,
    blocks: u32,
    threads_per_block: u32,
    arguments: Vec<u64>,
}

impl World {
    pub fn launch(&mut self, stream: Handle, launch: Launch) -> Outcome {
        if let Some(capture) = &mut self.streams.get(stream).capture {
            capture.launches.push(launch);
            return Ok(());
        }
        if self.setting("early_teardown") == Some(1) {
            exit::register_teardown();
        }
        let kernel = self.kernels.get(launch.kernel).clone();
        let nanoseconds = if [SPIN, COPY].contains(&&*kernel.name) {
            *launch.arguments.first().ok_or(INVALID_VALUE)?
        } else {
            match kernel.run(launch.blocks, launch.threads_per_block, &launch.arguments, self) {
                Ok(instructions) => 3_000 + instructions / 1_000,
                Err(ILLEGAL_ADDRESS) => {
                    // As on a device, the launch succeeds and later calls report the fault.
                    let context = self.streams.get(stream).context;
                    self.gpus[context].sticky = Some(ILLEGAL_ADDRESS);
                    0
                }
                Err(code) => return Err(code),
            }
        };
        let length = self.clock.host_duration(nanoseconds);
        let (finish, context) =
            (self.enqueue(stream, length, None)?, self.streams.get(stream).context);
        if kernel.name != COPY {
            self.sample_utilization(context);
            self.gpus[context].meter.add_kernel(finish.clone(), length);
        }
        self.thread().last_kernel = Some((finish, length));
        Ok(())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Code {
    call("cuModuleLoadData", |world| {
        world.current_context()?;
        world.unsafe_call()?;
        // SAFETY: CUDA's contract ends a PTX image with a NUL.
        let text = unsafe { CStr::from_ptr(image) }.to_str().or(Err(INVALID_PTX))?;
        let kernels = ptx::parse(text).ok_or(INVALID_PTX)?.into_iter();
        let functions = kernels.map(|k| (k.name.clone(), world.kernels.insert(k))).collect();
        give(module, world.modules.insert(functions))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Code {
    call("cuModuleGetFunction", |world| {
        // SAFETY: CUDA's contract ends the name with a NUL.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let found = world.modules.get(module).iter().find(|(own, _)| *own == name);
        give(function, found.ok_or(NOT_FOUND)?.1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Code {
    call("cuModuleUnload", |world| {
        world.unsafe_call()?;
        for (_, function) in std::mem::take(world.modules.get(module)) {
            world.kernels.remove(function);
        }
        world.modules.remove(module);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    kernel: Handle,
    blocks: u32,
    grid_y: u32,
    grid_z: u32,
    threads_per_block: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: Handle,
    pointers: *const *const u8,
    _extra: usize,
) -> Code {
    call("cuLaunchKernel", |world| {
        let (context, stream) = (world.current_context()?, world.stream(stream)?);
        if world.streams.get(stream).context != context {
            return Err(INVALID_HANDLE);
        }
        if blocks == 0 || !(1..=1024).contains(&threads_per_block) {
            return Err(INVALID_VALUE);
        }
        if [grid_y, grid_z, block_y, block_z] != [1; 4] {
            return Err(NOT_SUPPORTED);
        }
        let sizes = world.kernels.get(kernel).parameter_sizes.iter().enumerate();
        let read = |(index, &size): (usize, &usize)| {
            let mut bytes = [0; 8];
            // SAFETY: CUDA's contract gives one pointer for each parameter, to a value of its size.
            unsafe { pointers.add(index).read().copy_to_nonoverlapping(bytes.as_mut_ptr(), size) };
            u64::from_le_bytes(bytes)
        };
        let arguments = sizes.map(read).collect();
        world.launch(stream, Launch { kernel, blocks, threads_per_block, arguments })
    })
}
