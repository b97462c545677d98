//! What is said of a stream, which can be kept without keeping the stream alive.

use std::sync::{Arc, Mutex, OnceLock};

use crate::cuda::device::Device;
use crate::process::lock;

pub struct StreamLabel {
    id: i64,
    name: Mutex<Option<Arc<str>>>,
    pub(crate) device: OnceLock<Arc<Device>>,
}

impl StreamLabel {
    pub(crate) fn new(id: i64) -> Arc<Self> {
        Arc::new(Self { id, name: Mutex::default(), device: OnceLock::new() })
    }

    pub fn id(&self) -> i64 {
        self.id
    }

    pub fn name(&self) -> Option<Arc<str>> {
        lock(&self.name).clone()
    }

    pub(crate) fn set_name(&self, name: &str) {
        *lock(&self.name) = Some(name.into());
    }

    /// Returns `None` until the driver has told us.
    pub fn device(&self) -> Option<&Arc<Device>> {
        self.device.get()
    }
}
