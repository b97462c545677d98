//! The driver's objects, and the calls on them.

pub mod capture;
pub mod context;
pub mod device;
pub mod event;
pub mod green;
pub mod kernel;
pub mod memory;
pub mod pool;
pub mod stream;
