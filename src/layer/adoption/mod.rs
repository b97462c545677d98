//! Times spans that a library makes once, stores, and enters on every call.
//!
//! `tracing-opentelemetry` would export such a span once, when it is dropped, and file its children
//! under whichever trace was current at load. So a `stored` span is hidden from that layer, and
//! each timed entry gets a *stand-in*: an ordinary span with the same callsite and fields, which
//! lives for that entry alone. Timing, export, events and children then need no special case.
//!
//! A thread's `entries` are grouped into `calls` of the model. The `budget` says which calls are timed,
//! from the `cost` of timing them, and the others are *left out*.

mod budget;
pub mod calls;
mod cost;
pub mod entries;
mod stored;
mod targets;

pub use calls::is_call_span;
pub use cost::thread_cost;
pub use stored::{Stored, has_just_made_one, is_making_stand_in};
pub use targets::Adopted;
