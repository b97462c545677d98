//! Who has allocated device memory: the driver's pools, and the application's own allocators.

use std::sync::{Arc, RwLock};

use super::Memory;
use crate::base::{Notices, read, write};
use crate::sys::{DeviceStream, with_live_streams};

pub struct Allocator {
    pub name: Arc<str>,
    pub device: usize,
    fill_in: Box<dyn Fn(&mut Memory) + Send + Sync>,
}

pub struct Allocators {
    added: RwLock<Vec<Arc<Allocator>>>,
    notices: Arc<Notices>,
}

impl Allocators {
    pub fn new(notices: Arc<Notices>) -> Self {
        Self { added: RwLock::default(), notices }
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
        let _added = std::mem::take(&mut *write(&self.added));
    }

    /// The added allocators of `device`, or of all devices, with their figures.
    pub(super) fn read(&self, device: Option<usize>) -> Vec<(Arc<Allocator>, Memory)> {
        let added = read(&self.added).clone();
        let ask = |allocator: Arc<Allocator>| {
            let mut memory = Memory::default();
            self.notices
                .survive("allocator", &allocator.name, || (allocator.fill_in)(&mut memory))?;
            Some((allocator, memory))
        };
        added.into_iter().filter(|a| device.is_none_or(|d| d == a.device)).filter_map(ask).collect()
    }

    pub fn memory(&self, device: usize) -> Memory {
        self.sum(Some(device), |stream| pool_of(stream).and(whole_device_of(stream)))
    }

    /// On `device`, or on all devices.
    pub fn allocated(&self, device: Option<usize>) -> Option<u64> {
        self.sum(device, |stream| Memory {
            allocated: stream.pool_allocated(),
            ..Memory::default()
        })
        .allocated
    }

    fn sum(&self, device: Option<usize>, ask_driver: fn(&DeviceStream) -> Memory) -> Memory {
        let from_driver = with_live_streams(|streams| {
            let is_wanted =
                |s: &&DeviceStream| device.is_none() || s.device().map(|d| d.number()) == device;
            let wanted = DeviceStream::one_per_device(streams).into_iter().filter(is_wanted);
            wanted.map(ask_driver).fold(Memory::default(), Memory::and)
        });
        self.read(device).into_iter().fold(from_driver, |sum, (_, memory)| sum.and(memory))
    }
}

pub(super) fn pool_of(stream: &DeviceStream) -> Memory {
    stream.pool_memory().map_or_else(Memory::default, |pool| Memory {
        allocated: Some(pool.allocated),
        reserved: Some(pool.reserved),
        peak_allocated: Some(pool.peak_allocated),
        peak_reserved: Some(pool.peak_reserved),
        ..Memory::default()
    })
}

pub(super) fn whole_device_of(stream: &DeviceStream) -> Memory {
    let (used, total) = stream.device_memory().map(|device| (device.used, device.total)).unzip();
    Memory { used, total, ..Memory::default() }
}
