//! What burn's `Backend` hides of the cubecl runtime beneath it: its captures and its device thread.

use std::cell::RefCell;

use burn_backend::{Backend, DeviceOps, cubecl};
use tracing_gpu::RelaxedCapture;

thread_local! {
    /// On a device thread, this has one entry for each call of ours that is under way.
    static RELAXED: RefCell<Vec<RelaxedCapture>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone)]
pub struct Runtime {
    /// Such as `cuda` or `wgpu`.
    pub name: String,
    /// This is `None` for a backend that does not run cubecl in this process.
    device: Option<cubecl::Device>,
}

/// Undoes one entry of [`RELAXED`] when it is dropped, also in a panic.
struct Restore<'a>(&'a cubecl::Device);

impl Runtime {
    pub fn of<B: Backend>(device: &B::Device) -> Self {
        let backend = B::name(device);
        let device = backend.contains("cubecl<").then(|| cubecl::Device::from_id(device.id()));
        Self { name: runtime_in(&backend).into(), device }
    }

    pub fn is_cubecl(&self) -> bool {
        self.device.is_some()
    }

    /// Whether a window is two events, which are read by a synchronise that spins. Its ticks are then
    /// on the host's clock.
    pub fn times_with_events(&self) -> bool {
        matches!(&*self.name, "cuda" | "hip")
    }

    /// Whether this thread is recording a graph, or warming up to.
    pub fn is_capturing(&self) -> bool {
        self.device.as_ref().is_some_and(|device| device.client().is_capturing())
    }

    /// Runs `call` while burn's device thread, which makes the driver calls for it, is in relaxed
    /// capture mode. Opening a window may create an event and synchronise on another, which would
    /// otherwise break a capture on any other stream of the process.
    pub fn relaxed<T>(&self, call: impl FnOnce() -> T) -> T {
        let relax = || RELAXED.with_borrow_mut(|calls| calls.push(RelaxedCapture::enter()));
        let _restore = match &self.device {
            Some(device) if self.name == "cuda" => {
                device.client().exclusive(relax).ok().map(|()| Restore(device))
            }
            _ => None,
        };
        call()
    }
}

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        _ = self.0.client().exclusive(|| drop(RELAXED.with_borrow_mut(Vec::pop)));
    }
}

/// A backend is named from the outside in, as in `dispatch<fusion<cubecl<cuda>>>`.
fn runtime_in(name: &str) -> &str {
    let inside = name.rsplit_once("cubecl<").map_or(name, |(_, inside)| inside);
    let mut words = inside.split(['<', '>']).filter(|word| !word.is_empty());
    words.find(|word| !["dispatch", "autodiff", "fusion"].contains(word)).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use burn::backend::{Dispatch, DispatchDevice};
    use burn::tensor::{Device, DeviceType};

    use super::*;

    #[test]
    fn the_runtime_is_found_inside_the_backends_that_wrap_it() {
        let names = ["dispatch<fusion<cubecl<wgpu<msl>>>>", "cubecl<cuda>", "dispatch<flex>", ""];
        assert_eq!(names.map(runtime_in), ["wgpu", "cuda", "flex", ""]);
    }

    /// cubecl gives every runtime the same kind of device thread, so wgpu's stands in for CUDA's.
    #[test]
    fn the_device_thread_is_relaxed_during_a_call_and_only_then() {
        let adapters = Device::enumerate(DeviceType::Wgpu);
        let device = adapters.first().expect("install mesa-vulkan-drivers").clone();
        let DispatchDevice::Cube(own) = device.as_dispatch() else { panic!("wgpu is cubecl's") };
        let depth = || own.client().exclusive(|| RELAXED.with_borrow(Vec::len)).unwrap();

        let wgpu = Runtime::of::<Dispatch>(device.clone().autodiff().as_dispatch());
        assert_eq!(wgpu.relaxed(depth), 0);
        let cuda = Runtime { name: "cuda".into(), ..wgpu };
        assert_eq!(cuda.relaxed(depth), 1);
        assert_eq!(cuda.relaxed(|| cuda.relaxed(depth)), 2);
        assert_eq!(depth(), 0);
        let fail = std::panic::AssertUnwindSafe(|| cuda.relaxed::<()>(|| panic!("as asked")));
        assert!(std::panic::catch_unwind(fail).is_err());
        assert_eq!(depth(), 0);
    }
}
