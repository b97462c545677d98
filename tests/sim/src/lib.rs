//! A simulated CUDA driver and NVML, loaded in place of `libcuda.so.1` and `libnvidia-ml.so.1`.
//!
//! It follows NVIDIA's documented contract, and takes the strict reading where that is silent.
//! What CUDA leaves undefined, such as using a destroyed event, aborts the process. Work takes
//! real time on the host's clock, but no CPU. `docs/testing.md` lists what is modelled.

mod abi;
mod capture;
mod clock;
mod context;
mod control;
mod device;
mod event;
mod fork;
mod kernel;
mod memory;
mod nvml;
mod pool;
mod ptx;
mod queues;
mod schedule;
mod stream;
mod world;
