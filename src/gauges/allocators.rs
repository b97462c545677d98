//! Who has allocated device memory: the driver's pools, and the application's own allocators.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, RwLock};

use super::Memory;
use crate::base::{Deadline, Notices, Worker, read, write};
use crate::device::{Context, drop_device_resources, one_context_per_device, relax_capture_mode};

/// So many threads may be asking for memory at once, or be left behind by a driver that hangs.
const MAX_ASKING: usize = 64;

pub struct Allocator {
    pub name: Arc<str>,
    pub device: usize,
    fill_in: Box<dyn Fn(&mut Memory) + Send + Sync>,
}

pub struct Allocators {
    added: RwLock<Vec<Arc<Allocator>>>,
    /// Each thread that is asking for [`Self::all_memory_by`] holds a clone.
    asking: Arc<()>,
    notices: Arc<Notices>,
}

impl Allocators {
    pub fn new(notices: Arc<Notices>) -> Self {
        Self { added: RwLock::default(), asking: Arc::default(), notices }
    }

    pub fn add(&self, name: &str, device: usize, fill_in: Box<dyn Fn(&mut Memory) + Send + Sync>) {
        let mut added = write(&self.added);
        let _replaced = added
            .iter()
            .position(|a| *a.name == *name && a.device == device)
            .map(|i| added.remove(i));
        added.push(Arc::new(Allocator { name: name.into(), device, fill_in }));
        // Before the replaced callback is dropped, which runs the application's code.
        drop(added);
    }

    /// Lets go of whatever the callbacks have captured.
    pub fn clear(&self) {
        let added = std::mem::take(&mut *write(&self.added));
        if !added.is_empty() {
            drop_device_resources(added);
        }
    }

    /// The added allocators of `device`, or of all devices, with their figures.
    pub(super) fn read(&self, device: Option<usize>) -> Vec<(Arc<Allocator>, Memory)> {
        let added = read(&self.added).clone();
        let ask = |allocator: Arc<Allocator>| {
            let (mut memory, _relaxed) = (Memory::default(), relax_capture_mode());
            self.notices
                .catch_panic("allocator", &allocator.name, || (allocator.fill_in)(&mut memory))?;
            Some((allocator, memory))
        };
        added.into_iter().filter(|a| device.is_none_or(|d| d == a.device)).filter_map(ask).collect()
    }

    pub fn memory(&self, device: usize) -> Memory {
        self.sum(Some(device), |context| pool_of(context).and(whole_device_of(context)))
    }

    /// The memory of every device in use. One whose driver or allocator has not answered by the
    /// deadline has no figures.
    pub fn all_memory_by(self: &Arc<Self>, deadline: Deadline) -> BTreeMap<usize, Memory> {
        let mut devices =
            BTreeSet::from_iter(one_context_per_device().iter().map(|c| c.device.number()));
        devices.extend(read(&self.added).iter().map(|allocator| allocator.device));
        let start = |device: usize| {
            let (own, asking) = (self.clone(), self.asking.clone());
            let ask = move || {
                let _asking = asking;
                own.memory(device)
            };
            let has_room = Arc::strong_count(&self.asking) <= MAX_ASKING;
            (device, has_room.then(|| Worker::spawn("tgpu-status", ask).ok()).flatten())
        };
        let workers = Vec::from_iter(devices.into_iter().map(start));
        let result = |worker: Option<Worker<Memory>>| worker?.join(deadline);
        workers
            .into_iter()
            .map(|(device, worker)| (device, result(worker).unwrap_or_default()))
            .collect()
    }

    /// On `device`, or on all devices.
    pub fn allocated(&self, device: Option<usize>) -> Option<u64> {
        let pool =
            |context: &Context| Memory { allocated: context.pool_allocated(), ..Memory::default() };
        self.sum(device, pool).allocated
    }

    fn sum(&self, device: Option<usize>, ask_driver: fn(&Context) -> Memory) -> Memory {
        let mut contexts = one_context_per_device();
        contexts.retain(|context| device.is_none_or(|wanted| wanted == context.device.number()));
        let from_driver = contexts.iter().map(|context| ask_driver(context));
        let from_driver = from_driver.fold(Memory::default(), Memory::and);
        self.read(device).into_iter().fold(from_driver, |sum, (_, memory)| sum.and(memory))
    }
}

pub(super) fn pool_of(context: &Context) -> Memory {
    context.pool_memory().map_or_else(Memory::default, |pool| Memory {
        allocated: Some(pool.allocated),
        reserved: Some(pool.reserved),
        peak_allocated: Some(pool.peak_allocated),
        peak_reserved: Some(pool.peak_reserved),
        ..Memory::default()
    })
}

pub(super) fn whole_device_of(context: &Context) -> Memory {
    let (used, total) = context.device_memory().map(|device| (device.used, device.total)).unzip();
    Memory { used, total, ..Memory::default() }
}
