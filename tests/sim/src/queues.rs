//! The hardware queues that a context's streams share, and the launch queue in front of them.
//!
//! NVIDIA documents neither as a contract, so both are off unless a setting asks for them.

use std::collections::{HashMap, VecDeque};
use std::sync::MutexGuard;
use std::time::Duration;

use crate::schedule::Finish;
use crate::world::{World, world};

/// These calls need room in the launch queue.
const SUBMISSIONS: [&str; 3] = ["cuEventRecord", "cuLaunchKernel", "cuGraphLaunch"];
/// These need only the context's lock, which a blocked submission holds.
const HELD_UP: [&str; 3] = ["cuEventCreate", "cuEventQuery", "cuEventElapsedTime"];

#[derive(Default)]
pub struct Queues {
    /// When the last work in each hardware queue starts. Later work cannot start before that.
    pub last_starts: HashMap<usize, Finish>,
    pub launched: VecDeque<Finish>,
    /// The context's lock is taken in the order of arrival.
    tickets_given: u64,
    tickets_served: u64,
}

impl Queues {
    fn has_room_within(&mut self, size: usize) -> bool {
        if self.launched.len() >= size {
            self.launched.retain(|finish| !finish.has_passed());
        }
        self.launched.len() < size
    }
}

/// Waits until the call `name` may go on in this thread's context.
pub fn await_turn(mut state: MutexGuard<'static, World>, name: &str) -> MutexGuard<'static, World> {
    let Some(size) = state.setting("launch_queue") else { return state };
    let is_submission = SUBMISSIONS.contains(&name);
    let context = state.current_gpu();
    let Some(gpu) = context.filter(|_| is_submission || HELD_UP.contains(&name)) else {
        return state;
    };
    let ticket = state.gpus[gpu].queues.tickets_given;
    state.gpus[gpu].queues.tickets_given += 1;
    loop {
        let queues = &mut state.gpus[gpu].queues;
        if queues.tickets_served == ticket
            && (!is_submission || queues.has_room_within(size as usize))
        {
            queues.tickets_served += 1;
            return state;
        }
        state.count("calls_blocked", 1);
        drop(state);
        std::thread::sleep(Duration::from_micros(20));
        state = world();
    }
}
