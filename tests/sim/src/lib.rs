//! A simulated CUDA driver and NVML, loaded in place of `libcuda.so.1` and `libnvidia-ml.so.1`.
//!
//! It follows NVIDIA's documented contract, and takes the strict reading where that is silent.
//! What CUDA leaves undefined, such as using a destroyed event, aborts the process. Work takes
//! real time on the host's clock, but no CPU.
//!
//! | It models | It does not model |
//! |---|---|
//! | Primary contexts, context stacks, reused handles, a forked child's errors, and calls during exit | Contexts from `cuCtxCreate` |
//! | Green contexts, which only one thread may have current | Their share of the card |
//! | Created, legacy and per-thread streams, and the order between them | Contention between kernels, and time-slicing |
//! | Events with 512 ns resolution and `f32` times, on a clock that drifts | What a driver call costs, beyond a set time for each record and NVML call |
//! | On request: streams that share hardware queues, a launch queue that fills and then blocks other threads too, noisy and negative times | Which streams share a queue on a real card |
//! | The three capture modes, and what invalidates a capture | Captures that span streams or allocate |
//! | Pools, their release threshold and frees that the host has not observed | Fragmentation |
//! | `CUDA_VISIBLE_DEVICES`, NVML's different order, MIG with one instance a card, and Jetson's UUIDs | Sensors that react to load: only utilisation follows the kernels |
//! | NVML's buffer of utilisation samples, in whole percents, late or with gaps; another process on the card, and MPS | How a real card samples, and what another process costs this one |
//! | Stalled streams, sticky errors, throttling, Xid events, CUDA calls that block, and NVML calls that fail or hang | Kernels that slow down when throttled |
//!
//! A kernel named `spin_ns` takes the time that it is given. So does `copy_ns`, which stands for a
//! copy and is not in utilisation. Others go through a small PTX interpreter, which checks the
//! arithmetic and bounds of `train`'s kernels. A day of uptime is a leap of the device's clock alone.
//! `control.rs` lists what a test can set and read.

mod abi;
mod clock;
mod control;
mod cuda;
mod exit;
mod fork;
mod nvml;
mod ptx;
mod queues;
mod schedule;
mod world;
