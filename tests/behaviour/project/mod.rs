//! The repository's own tools and layout.

mod layout;
mod simulator;
