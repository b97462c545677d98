//! The repository's own tools and layout.

mod layout;
mod manual;
mod packages;
mod simulator;
