//! The CUDA driver, and what we keep for each of the application's contexts.
//!
//! One rule keeps these calls sound: a context is called only by someone who holds one of its
//! streams, or who has passed its gate. The gate is closed, and empty, before we let go of whatever
//! keeps the context alive.

pub mod context;
pub mod device;
pub mod driver;
pub mod events;
pub mod pool;
