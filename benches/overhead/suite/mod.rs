//! The rows that the benchmark prints, and that `doctor --overhead` prints on a real GPU.
//!
//! Subscribers are global, so each measurement is a process: this program again, given a `Case`.

mod allocations;
mod case;
mod clocks;
mod lab;
mod receiver;
mod rows;
mod subjects;
mod table;

pub use case::run_case_if_asked;
pub use lab::{Drivers, Lab};
pub use rows::print_rows;
#[allow(unused_imports, reason = "doctor has no rows of its own")]
pub use table::{Spread, print_row};
