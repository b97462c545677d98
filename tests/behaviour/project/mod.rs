//! The repository's own tools and layout.

mod layout;
mod packages;
mod simulator;
