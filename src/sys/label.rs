//! What is said of a stream, which can be kept without keeping the stream alive.

use std::sync::{Arc, Mutex, OnceLock};

use super::device::Device;
use crate::base::lock;

pub struct StreamLabel {
    id: i64,
    name: Mutex<Option<Arc<str>>>,
    pub(super) device: OnceLock<Arc<Device>>,
}

impl StreamLabel {
    pub(super) fn new(id: i64) -> Arc<Self> {
        Arc::new(Self { id, name: Mutex::default(), device: OnceLock::new() })
    }

    pub fn id(&self) -> i64 {
        self.id
    }

    pub fn name(&self) -> Option<Arc<str>> {
        lock(&self.name).clone()
    }

    pub(super) fn set_name(&self, name: &str) {
        *lock(&self.name) = Some(name.into());
    }

    /// Returns `None` until the driver has told us.
    pub fn device(&self) -> Option<&Arc<Device>> {
        self.device.get()
    }
}
