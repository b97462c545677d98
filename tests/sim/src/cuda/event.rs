//! Events.

use crate::abi::*;
use crate::clock::{now, scrambled};
use crate::schedule::Finish;
use crate::world::{World, call, synchronise};

const DISABLE_TIMING: u32 = 2;

pub struct Event {
    pub context: usize,
    has_timing: bool,
    state: State,
}

#[derive(Clone)]
enum State {
    NeverRecorded,
    Recorded { finish: Finish, denials_left: i64 },
    Captured { stream: Handle },
}

impl World {
    /// What the event stands for, to a call that looks at it from the host.
    fn inspect(&mut self, handle: Handle) -> Outcome<Option<Finish>> {
        let &mut Event { context, ref state, .. } = self.events.get(handle);
        let state = state.clone();
        self.usable(context)?;
        self.unsafe_call()?;
        match state {
            State::NeverRecorded => Ok(None),
            State::Recorded { finish, .. } => Ok(Some(finish)),
            State::Captured { stream } => {
                self.invalidate_captures(CAPTURED_EVENT, |_, capture| capture.stream == stream)?;
                Err(CAPTURED_EVENT)
            }
        }
    }

    fn timestamp(&mut self, handle: Handle) -> Outcome<u64> {
        let finish = self.inspect(handle)?.filter(|_| self.events.get(handle).has_timing);
        let finish = finish.ok_or(INVALID_HANDLE)?;
        Ok(self.clock.timestamp(finish.time().filter(|_| finish.has_passed()).ok_or(NOT_READY)?))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(handle: Out<Handle>, flags: u32) -> Code {
    call("cuEventCreate", |world| {
        let context = world.current_context()?;
        world.unsafe_call()?;
        let has_timing = flags & DISABLE_TIMING == 0;
        give(
            handle,
            world.events.insert(Event { context, has_timing, state: State::NeverRecorded }),
        )?;
        let peak = world.counts.entry("events_peak").or_default();
        *peak = (*peak).max(world.events.live.len() as i64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(handle: Handle) -> Code {
    call("cuEventDestroy", |world| {
        world.events.get(handle);
        world.current_context()?;
        world.unsafe_call()?;
        world.events.remove(handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(handle: Handle, stream: Handle) -> Code {
    let mut cost = 0;
    let code = call("cuEventRecord", |world| {
        world.current_context()?;
        cost = world.setting("record_ns").unwrap_or(0) as u64;
        let stream = world.stream(stream)?;
        if world.events.get(handle).context != world.streams.get(stream).context {
            return Err(INVALID_HANDLE);
        }
        let state = if world.streams.get(stream).capture.is_some() {
            world.count("events_captured", 1);
            State::Captured { stream }
        } else {
            let denials_left = world.setting("not_ready").unwrap_or(0);
            State::Recorded { finish: world.enqueue(stream, cost, None)?, denials_left }
        };
        world.events.get(handle).state = state;
        Ok(())
    });
    let until = now() + cost;
    while now() < until {
        std::hint::spin_loop();
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(handle: Handle) -> Code {
    call("cuEventQuery", |world| {
        if world.inspect(handle)?.is_some_and(|finish| !finish.has_passed()) {
            return Err(NOT_READY);
        }
        if let State::Recorded { denials_left: left @ 1.., .. } =
            &mut world.events.get(handle).state
        {
            *left -= 1;
            return Err(NOT_READY);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> Code {
    call("cuEventElapsedTime", |world| {
        world.current_context()?;
        if world.events.get(start).context != world.events.get(end).context {
            return Err(INVALID_HANDLE);
        }
        let (start, end) = (world.timestamp(start)?, world.timestamp(end)?);
        let mut nanoseconds = end as i64 - start as i64;
        let one_in = world.setting("negative_one_in").unwrap_or(0) as u64;
        if scrambled((start, end)).checked_rem(one_in) == Some(0) {
            nanoseconds = -nanoseconds.abs() - 1000;
        }
        give(milliseconds, (nanoseconds as f64 / 1e6) as f32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Code {
    cuEventElapsedTime_v2(milliseconds, start, end)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(handle: Handle) -> Code {
    synchronise("cuEventSynchronize", |world| Ok(Vec::from_iter(world.inspect(handle)?)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, handle: Handle, _flags: u32) -> Code {
    call("cuStreamWaitEvent", |world| {
        let stream = world.stream(stream)?;
        match world.events.get(handle).state.clone() {
            State::NeverRecorded => Ok(()),
            State::Recorded { finish, .. } => world.enqueue(stream, 0, Some(finish)).map(drop),
            // Captures that span several streams are not modelled.
            State::Captured { .. } => Err(NOT_SUPPORTED),
        }
    })
}
