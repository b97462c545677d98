//! All the simulator's state, and the way in to it.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::abi::*;
use crate::clock::DeviceClock;
use crate::cuda::capture::{GLOBAL, Mode};
use crate::cuda::device::Gpu;
use crate::cuda::event::Event;
use crate::cuda::kernel::Launch;
use crate::cuda::memory::Allocation;
use crate::cuda::stream::Stream;
use crate::exit::{is_torn_down, late_call};
use crate::fork::is_forked;
use crate::nvml::EventSet;
use crate::ptx::Kernel;
use crate::queues::await_turn;
use crate::schedule::{Finish, Schedule};

pub struct World {
    /// In NVML's order.
    pub gpus: Vec<Gpu>,
    /// The GPU behind each CUDA ordinal; `None` before `cuInit`.
    pub visible: Option<Vec<usize>>,
    pub nvml_users: u32,
    pub event_sets: Table<EventSet>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub modules: Table<Vec<(String, Handle)>>,
    pub kernels: Table<Kernel>,
    pub graphs: Table<Vec<Launch>>,
    pub allocations: BTreeMap<u64, Allocation>,
    pub schedule: Schedule,
    pub clock: DeviceClock,
    pub settings: HashMap<String, i64>,
    pub counts: HashMap<&'static str, i64>,
    /// The functions that do not return for now, each with the GPU in whose context that is so.
    pub blocked: Vec<(String, usize)>,
    pub threads: Vec<Thread>,
    /// How many NVML calls there have been about each GPU.
    pub nvml_calls: HashMap<usize, i64>,
}

pub struct Thread {
    pub id: usize,
    /// The stack of current contexts.
    pub contexts: Vec<Handle>,
    pub capture_mode: Mode,
    pub calls: i64,
    /// The finish and length of the last kernel that this thread launched.
    pub last_kernel: Option<(Finish, u64)>,
}

impl World {
    fn new() -> Self {
        let mut world = Self {
            gpus: vec![Gpu::new(0)],
            visible: None,
            nvml_users: 0,
            event_sets: Table::new("event set", 0x0f00_0000),
            streams: Table::new("stream", 0x1000_0000),
            events: Table::new("event", 0x2000_0000),
            modules: Table::new("module", 0x3000_0000),
            kernels: Table::new("function", 0x4000_0000),
            graphs: Table::new("graph", 0x5000_0000),
            allocations: BTreeMap::new(),
            schedule: Schedule::default(),
            clock: DeviceClock { drift_ppm: 20, noise: 0, leaps: Vec::new() },
            settings: HashMap::new(),
            counts: HashMap::new(),
            blocked: Vec::new(),
            threads: Vec::new(),
            nvml_calls: HashMap::new(),
        };
        world.apply_environment();
        world
    }

    pub fn thread(&mut self) -> &mut Thread {
        thread_local!(static ID: Cell<Option<usize>> = const { Cell::new(None) });
        let id = ID.get().unwrap_or(self.threads.len());
        if id == self.threads.len() {
            ID.set(Some(id));
            let contexts = Vec::new();
            self.threads.push(Thread {
                id,
                contexts,
                capture_mode: GLOBAL,
                calls: 0,
                last_kernel: None,
            });
        }
        &mut self.threads[id]
    }

    pub fn count(&mut self, name: &'static str, by: usize) {
        *self.counts.entry(name).or_default() += by as i64;
    }

    fn blocks(&mut self, name: &str) -> bool {
        let context = self.current_gpu();
        self.blocked.iter().any(|(function, gpu)| function == name && Some(*gpu) == context)
    }

    pub fn setting(&self, name: &str) -> Option<i64> {
        self.settings.get(name).copied()
    }
}

pub fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(|| Mutex::new(World::new()));
    WORLD.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts and runs a call that needs no `cuInit`.
pub fn call_uninitialised(name: &'static str, body: impl FnOnce(&mut World) -> Outcome) -> Code {
    let mut world = world();
    world.count(name, 1);
    world.thread().calls += 1;
    if is_torn_down() {
        world.count("calls_during_exit", 1);
    }
    while !world.blocked.is_empty() && world.blocks(name) {
        world.count("calls_blocked", 1);
        drop(world);
        std::thread::sleep(Duration::from_millis(1));
        world = self::world();
    }
    body(&mut await_turn(world, name)).err().unwrap_or(0)
}

/// Counts and runs a driver call.
pub fn call(name: &'static str, body: impl FnOnce(&mut World) -> Outcome) -> Code {
    if is_forked() {
        return NOT_INITIALIZED;
    }
    call_uninitialised(name, |world| {
        world.visible.as_ref().ok_or(NOT_INITIALIZED)?;
        if is_torn_down() { late_call(name) } else { body(world) }
    })
}

/// Runs a call that waits for the work that `body` names.
pub fn synchronise(
    name: &'static str,
    body: impl FnOnce(&mut World) -> Outcome<Vec<Finish>>,
) -> Code {
    let mut work = Vec::new();
    let code = call(name, |world| {
        world.count("synchronisations", 1);
        body(world).map(|awaited| work = awaited)
    });
    while !work.iter().all(Finish::has_passed) {
        std::thread::sleep(Duration::from_micros(50));
    }
    if code == 0 {
        world().gpus.iter_mut().for_each(|gpu| gpu.pool.synchronised());
    }
    code
}
