//! Xid errors, which reach only the sets that were registered when they happened.

use std::collections::VecDeque;
use std::time::Duration;

use super::{FIRST_HANDLE, NOT_SUPPORTED, ask, call};
use crate::abi::{Code, Handle, Out, give};
use crate::world::world;

const XID: u64 = 0x8;
const TIMEOUT: Code = 10;

#[derive(Default)]
pub struct EventSet {
    cards: Vec<usize>,
    raised: VecDeque<(usize, u64)>,
}

impl EventSet {
    pub fn raise(&mut self, card: usize, xid: u64) {
        self.raised.extend(self.cards.contains(&card).then_some((card, xid)));
    }
}

#[repr(C)]
struct Event {
    device: Handle,
    kind: u64,
    data: u64,
    instances: [u32; 2],
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetCreate(set: Out<Handle>) -> Code {
    call("nvmlEventSetCreate", |world| give(set, world.event_sets.insert(EventSet::default())))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(set: Handle) -> Code {
    call("nvmlEventSetFree", |world| {
        world.event_sets.remove(set);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(handle: Handle, kinds: u64, set: Handle) -> Code {
    let code = ask("nvmlDeviceRegisterEvents", handle, |card| {
        if card.is_instance || kinds != XID { Err(NOT_SUPPORTED) } else { Ok(()) }
    });
    world().event_sets.get(set).cards.extend((code == 0).then(|| handle - FIRST_HANDLE));
    code
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(set: Handle, event: Out<Event>, milliseconds: u32) -> Code {
    let code = call("nvmlEventSetWait", |world| {
        let (card, data) = world.event_sets.get(set).raised.pop_front().ok_or(TIMEOUT)?;
        give(
            event,
            Event { device: FIRST_HANDLE + card, kind: XID, data, instances: [u32::MAX; 2] },
        )
    });
    if code == TIMEOUT {
        std::thread::sleep(Duration::from_millis(milliseconds.into()));
    }
    code
}
