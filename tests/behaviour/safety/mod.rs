//! The program comes to no harm, whatever it or its device does.

mod capture;
mod device_faults;
mod endings;
mod fork;
mod harmlessness;
mod isolation;
mod lifecycle;
mod light_hand;
mod misuse;
mod process_wide;
mod raw_streams;
mod soak;
mod stalls;
mod thread_end;
