//! The ways to start, their settings, and the released interface.

mod code_settings;
mod one_layer;
mod parts;
pub mod released;
mod settings;
