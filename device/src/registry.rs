//! The streams that the application has wrapped, and their ids.
//!
//! A span field can carry only an integer, and a `Stream` may be made before telemetry starts,
//! so the way from an id back to its stream is global.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock, RwLock, Weak};

use crate::clock::stream::ClockStream;
use crate::cuda::device::Device;
use crate::cuda::driver::Raw;
use crate::cuda_stream::CudaStream;
use crate::device_stream::{DeviceStream, StreamKind};
use crate::label::StreamLabel;
use crate::poller::pollers;
use crate::poller::thread::Owner;
use crate::process::{read, write};

/// Ids start high so that an ordinal or a counter passed by mistake names no stream, and stay
/// below 2⁵³ so that JavaScript shows them exactly.
pub const HOST_STREAM_ID: i64 = 1 << 40;
const IDS_OF_A_COPY: i64 = 1 << 24;

/// A stream's handle, with its context if the handle is one that all contexts share.
type Key = (Raw, Raw);

/// Remembers a stream's id between `Stream`s. Handles are reused, so one counts as the same stream
/// only while its `DeviceStream` or its owner lives.
struct Identity {
    id: i64,
    stream: Weak<DeviceStream>,
    owner: Option<Weak<dyn Any + Send + Sync>>,
}

impl Identity {
    fn is_alive(&self) -> bool {
        self.stream.strong_count() > 0 || self.owner.as_ref().is_some_and(|o| o.strong_count() > 0)
    }
}

#[derive(Default)]
struct Registry {
    issued: i64,
    identities: HashMap<Key, Identity>,
    by_id: BTreeMap<i64, Weak<DeviceStream>>,
    /// The devices of other clocks, by their number.
    other_devices: BTreeMap<usize, Vec<Arc<Device>>>,
    /// The raw streams that [`any_stream`] is holding just now, once for each thread that does.
    visited: Vec<Weak<DeviceStream>>,
    /// The raw streams that have lost their last `Stream` after [`only_stream_on`] gave them out.
    followed: Vec<Weak<DeviceStream>>,
}

impl Registry {
    fn issue_id(&mut self) -> i64 {
        self.identities.retain(|_, known| known.is_alive());
        self.by_id.retain(|_, stream| stream.strong_count() > 0);
        self.issued += 1;
        first_id() + self.issued
    }
}

/// A program can hold two copies of this crate, as of a library's release and the application's.
/// Each counts from a number of its own, so that the other's ids name no stream and not a wrong one.
fn first_id() -> i64 {
    let copy = BuildHasherDefault::<DefaultHasher>::default().hash_one(TypeId::of::<Registry>());
    HOST_STREAM_ID + (copy % (1 << 20)).cast_signed() * IDS_OF_A_COPY
}

/// What messages call the stream with this id: 1 for the first that was made, and so on.
pub fn stream_number(id: i64) -> i64 {
    id % IDS_OF_A_COPY
}

static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(RwLock::default);

/// # Safety
/// The stream and `context`, if not null, must live as long as `owner` does. With no owner, they
/// must meet the contract of `Stream::from_raw`.
pub unsafe fn register(raw: Raw, context: Raw, owner: Option<Owner>) -> Arc<DeviceStream> {
    let raw = if raw == Raw::NULL { Raw::LEGACY_STREAM } else { raw };
    let key = (raw, if raw.is_default_stream() { context } else { Raw::NULL });
    let mut registry = write(&REGISTRY);
    let known = registry.identities.get(&key).filter(|known| known.is_alive());
    let (id, live) = match known {
        Some(known) => (known.id, known.stream.upgrade()),
        None => (registry.issue_id(), None),
    };
    let stream = live.unwrap_or_else(|| {
        let label = StreamLabel::new(id);
        // SAFETY: the caller vouches for the stream and its context, and the owner is set below.
        let kind = StreamKind::Cuda(unsafe { CudaStream::new(label.clone(), raw, context) });
        DeviceStream::new(label, kind)
    });
    if let Some((cuda, owner)) = stream.cuda().zip(owner.as_ref()) {
        cuda.owner.get_or_init(|| owner.clone());
    }
    let owner = stream.owner().map(Arc::downgrade);
    registry.identities.insert(key, Identity { id, stream: Arc::downgrade(&stream), owner });
    registry.by_id.insert(id, Arc::downgrade(&stream));
    drop(registry);
    attach_if_wanted(&stream);
    stream
}

/// Streams that give the same number and name are on one device.
pub fn device_of_clock(number: usize, name: &str) -> Arc<Device> {
    let mut registry = write(&REGISTRY);
    let known = registry.other_devices.entry(number).or_default();
    let at = known.iter().position(|device| device.name == name).unwrap_or(known.len());
    if at == known.len() {
        known.push(Arc::new(Device::named(number, name, at)));
    }
    known[at].clone()
}

pub fn register_clock(clock: ClockStream, device: Arc<Device>) -> Arc<DeviceStream> {
    let mut registry = write(&REGISTRY);
    let label = StreamLabel::new(registry.issue_id());
    label.device.get_or_init(|| device);
    let stream = DeviceStream::new(label, StreamKind::Clock(Arc::new(clock)));
    registry.by_id.insert(stream.label.id(), Arc::downgrade(&stream));
    drop(registry);
    attach_if_wanted(&stream);
    stream
}

/// Nothing is attached before the first telemetry starts, which then attaches all that it finds here.
fn attach_if_wanted(stream: &DeviceStream) {
    if pollers::has_had_a_user() {
        stream.attach();
    }
}

pub fn find_stream(id: i64) -> Option<Arc<DeviceStream>> {
    read(&REGISTRY).by_id.get(&id)?.upgrade()
}

/// The CUDA stream of this device that the application has a `Stream` for, if there is exactly one.
pub fn only_stream_on(device: usize) -> Option<Arc<DeviceStream>> {
    let all = Vec::from_iter(read(&REGISTRY).by_id.values().filter_map(Weak::upgrade));
    let is_named = |stream: &DeviceStream| stream.handles.load(Ordering::SeqCst) > 0;
    let mut found = all.into_iter().filter(|stream| {
        let is_there = stream.label.device().is_some_and(|own| own.number() == device);
        is_there && stream.cuda().is_some() && is_named(stream)
    });
    let (Some(stream), None) = (found.next(), found.next()) else { return None };
    // In this order, either we see that its last `Stream` has gone, or that one's drop sees this.
    stream.was_followed.store(true, Ordering::SeqCst);
    is_named(&stream).then_some(stream)
}

/// Counts as one of the application's `Stream`s for as long as it lives.
pub struct Handle(pub Arc<DeviceStream>);

impl Handle {
    pub fn new(stream: Arc<DeviceStream>) -> Arc<Self> {
        stream.handles.fetch_add(1, Ordering::SeqCst);
        Arc::new(Self(stream))
    }
}

impl Drop for Handle {
    /// A span may be timed on a raw stream that it never named, through [`only_stream_on`]. The
    /// application cannot know of such spans, so a flush waits for them before it may destroy the stream.
    fn drop(&mut self) {
        let Self(stream) = self;
        let was_last = stream.handles.fetch_sub(1, Ordering::SeqCst) == 1;
        if was_last && stream.was_followed.load(Ordering::SeqCst) && stream.owner().is_none() {
            let followed = &mut write(&REGISTRY).followed;
            followed.retain(|other| other.strong_count() > 0);
            followed.push(Arc::downgrade(stream));
        }
    }
}

/// Visits the live streams, oldest first, until `visit` returns true for one.
///
/// It holds one stream at a time, so a call that hangs keeps only that one from being released.
pub fn any_stream(mut visit: impl FnMut(&DeviceStream) -> bool) -> bool {
    let all = Vec::from_iter(read(&REGISTRY).by_id.values().cloned());
    all.into_iter().any(|weak| {
        let mut registry = write(&REGISTRY);
        let Some(stream) = weak.upgrade() else { return false };
        if stream.owner().is_none() {
            registry.visited.push(weak.clone());
        }
        drop(registry);
        let is_found = visit(&stream);
        drop(stream);
        let visited = &mut write(&REGISTRY).visited;
        if let Some(at) = visited.iter().position(|other| other.ptr_eq(&weak)) {
            visited.swap_remove(at);
        }
        is_found
    })
}

/// Whether we still hold some raw stream that the application has every reason to think is dropped.
pub fn holds_a_dropped_stream() -> bool {
    let registry = read(&REGISTRY);
    let visitors = |stream| registry.visited.iter().filter(|other| other.ptr_eq(stream)).count();
    let is_visited = registry.visited.iter().any(|own| own.strong_count() <= visitors(own));
    let followed = Vec::from_iter(registry.followed.iter().filter_map(Weak::upgrade));
    drop(registry);
    is_visited || followed.iter().any(|stream| stream.handles.load(Ordering::SeqCst) == 0)
}

/// Takes this file's global lock, and returns what the child of a `fork` calls to release it.
#[cfg(unix)]
pub fn lock_for_fork() -> Box<dyn FnOnce()> {
    let mut registry = write(&REGISTRY);
    Box::new(move || registry.visited.clear())
}

pub fn has_had_a_stream() -> bool {
    read(&REGISTRY).issued > 0
}
