//! The streams that the application has wrapped, and their ids.
//!
//! A span field can carry only an integer, and a `Stream` may be made before telemetry starts,
//! so the way from an id back to its stream is global.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, RwLock, Weak};

use super::context::Context;
use super::device::Device;
use super::driver::{Driver, Raw, check};
use super::fault::Fault;
use super::label::StreamLabel;
use super::retired::{Borrow, Owner, Retired};
use crate::base::{Alarm, Untimed, lock, read, write};

/// Ids start high so that an ordinal or a counter passed by mistake names no stream, and stay
/// below 2⁵³ so that JavaScript shows them exactly.
pub const HOST_STREAM_ID: i64 = 1 << 40;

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
}

static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(RwLock::default);
static CONTEXTS: LazyLock<Mutex<HashMap<Raw, Weak<Context>>>> = LazyLock::new(Mutex::default);
static WATCHERS: Mutex<Vec<Weak<Alarm>>> = Mutex::new(Vec::new());

/// One of the application's streams, which is alive for as long as this is.
pub struct DeviceStream {
    pub label: Arc<StreamLabel>,
    pub(super) raw: Raw,
    /// The context that the binding says the stream is in, or null.
    stated_context: Raw,
    context: OnceLock<Arc<Context>>,
    owner: OnceLock<Owner>,
}

impl DeviceStream {
    /// # Safety
    /// The stream and `context`, if not null, must live as long as `owner` does. With no owner,
    /// they must meet the contract of `Stream::from_raw`.
    pub(super) unsafe fn register(raw: Raw, context: Raw, owner: Option<Owner>) -> Arc<Self> {
        let raw = if raw == Raw::NULL { Raw::LEGACY_STREAM } else { raw };
        let key = (raw, if raw.is_default_stream() { context } else { Raw::NULL });
        let mut registry = write(&REGISTRY);
        let known = registry.identities.get(&key).filter(|known| known.is_alive());
        let (id, live) = match known {
            Some(known) => (known.id, known.stream.upgrade()),
            None => {
                registry.identities.retain(|_, known| known.is_alive());
                registry.by_id.retain(|_, stream| stream.strong_count() > 0);
                registry.issued += 1;
                (HOST_STREAM_ID + registry.issued, None)
            }
        };
        let stream = live.unwrap_or_else(|| {
            Arc::new(Self {
                label: StreamLabel::new(id),
                raw,
                stated_context: context,
                context: OnceLock::new(),
                owner: OnceLock::new(),
            })
        });
        if let Some(owner) = &owner {
            stream.owner.get_or_init(|| owner.clone());
        }
        let owner = stream.owner.get().map(Arc::downgrade);
        registry.identities.insert(key, Identity { id, stream: Arc::downgrade(&stream), owner });
        registry.by_id.insert(id, Arc::downgrade(&stream));
        drop(registry);
        // If this fails, the first span tries again and reports why.
        let _ = stream.bind();
        stream
    }

    pub fn id(&self) -> i64 {
        self.label.id()
    }

    pub fn name(&self) -> Option<Arc<str>> {
        self.label.name()
    }

    pub(super) fn set_name(&self, name: &str) {
        *lock(&self.label.name) = Some(name.into());
    }

    /// `None` until the driver has told us.
    pub fn device(&self) -> Option<&Arc<Device>> {
        self.context().map(|context| &context.device)
    }

    pub fn is_per_thread(&self) -> bool {
        self.raw == Raw::PER_THREAD_STREAM
    }

    pub fn is_capturing(&self) -> bool {
        // SAFETY: the stream outlives `self`.
        let status =
            self.bind().and_then(|c| c.run(|| unsafe { c.driver.ensure_not_capturing(self.raw) }));
        status.is_err_and(|fault| fault.reason() == Untimed::Capturing)
    }

    /// Waits for the stream, unless it is capturing. Only the two options that say so call this.
    pub fn synchronize(&self) {
        let Ok(context) = self.bind() else { return };
        // A failure that matters is sticky, so the application's next call reports it too.
        // SAFETY: the stream outlives `self`.
        let _ = context.run_relaxed(|| unsafe {
            context.driver.ensure_not_capturing(self.raw)?;
            check("cuStreamSynchronize", (context.driver.api.synchronize_stream)(self.raw))
        });
    }

    /// The upkeep of this stream's context. Call it often while spans are being timed.
    pub fn maintain_context(&self) {
        self.context().inspect(|context| context.maintain());
    }

    /// Destroys the events and the stream that we made in this stream's context.
    pub fn release_context(&self) {
        self.context().inspect(|context| context.release());
    }

    pub(super) fn context(&self) -> Option<&Context> {
        self.context.get().map(Arc::as_ref)
    }

    /// Finds the stream's context, once.
    pub(super) fn bind(&self) -> Result<&Context, Fault> {
        if let Some(context) = self.context() {
            return Ok(context);
        }
        let driver = Driver::get()?;
        let raw = self.ask_for_context(driver)?;
        // SAFETY: only streams hold the result, and each keeps the context alive until `Retired`
        // has dropped its share.
        let fresh = Arc::new(unsafe { Context::new(driver, raw) }?);
        let mut contexts = lock(&CONTEXTS);
        contexts.retain(|_, context| context.strong_count() > 0);
        let context = self.context.get_or_init(|| {
            let context =
                contexts.get(&raw).and_then(Weak::upgrade).unwrap_or_else(|| fresh.clone());
            self.label.device.get_or_init(|| context.device.clone());
            context
        });
        contexts.insert(raw, Arc::downgrade(context));
        drop(contexts);
        if Arc::ptr_eq(context, &fresh) {
            context.hold_if_wanted();
            lock(&WATCHERS).iter().filter_map(Weak::upgrade).for_each(|alarm| alarm.ring());
        }
        Ok(context)
    }

    fn ask_for_context(&self, driver: &'static Driver) -> Result<Raw, Fault> {
        let stated = Some(self.stated_context).filter(|&context| context != Raw::NULL);
        if self.raw.is_default_stream() {
            // The call is for its error: without a working driver, that is the better reason.
            return stated
                .ok_or_else(|| driver.current_context().err().unwrap_or(Fault::NoContext));
        }
        // Only the driver knows that a stream is in a green context, where our events must be too.
        let mut context = Raw::NULL;
        // SAFETY: the stream and its context outlive `self`, and the pointer is to a live local.
        unsafe {
            let _current = stated.map(|context| driver.make_current(context)).transpose()?;
            // Asking a capturing stream about itself can break the capture.
            driver.ensure_not_capturing(self.raw)?;
            check("cuStreamGetCtx", (driver.api.stream_context)(self.raw, &mut context))?;
        }
        Ok(context)
    }
}

impl Drop for DeviceStream {
    fn drop(&mut self) {
        Retired { context: self.context.take(), owner: self.owner.take() }.release_soon();
    }
}

pub fn find_stream(id: i64) -> Option<Arc<DeviceStream>> {
    const REMEMBERED: usize = 16;
    thread_local! {
        /// So that threads do not meet at the registry's lock for every span.
        static RECENT: RefCell<[(i64, Weak<DeviceStream>); REMEMBERED]> =
            const { RefCell::new([const { (0, Weak::new()) }; REMEMBERED]) };
    }
    let slot = id as usize % REMEMBERED;
    let recent = RECENT.try_with(|recent| {
        let (known, stream) = &recent.borrow()[slot];
        if *known == id { stream.upgrade() } else { None }
    });
    recent.ok().flatten().or_else(|| {
        let stream = read(&REGISTRY).by_id.get(&id)?.upgrade()?;
        _ = RECENT.try_with(|recent| recent.borrow_mut()[slot] = (id, Arc::downgrade(&stream)));
        Some(stream)
    })
}

/// Lends every live stream to `visit`, oldest first.
pub fn with_live_streams<T>(visit: impl FnOnce(&[Arc<DeviceStream>]) -> T) -> T {
    let _borrow = Borrow::begin();
    let streams: Vec<_> = read(&REGISTRY).by_id.values().filter_map(Weak::upgrade).collect();
    visit(&streams)
}

/// Rings `alarm` whenever the first stream of a context is wrapped.
pub fn on_new_context(alarm: &Arc<Alarm>) {
    let mut watchers = lock(&WATCHERS);
    watchers.retain(|alarm| alarm.strong_count() > 0);
    watchers.push(Arc::downgrade(alarm));
}

/// Every global lock of this file.
#[cfg(unix)]
pub(super) struct Locks {
    _registry: std::sync::RwLockWriteGuard<'static, Registry>,
    contexts: std::sync::MutexGuard<'static, HashMap<Raw, Weak<Context>>>,
    watchers: std::sync::MutexGuard<'static, Vec<Weak<Alarm>>>,
}

#[cfg(unix)]
impl Locks {
    pub fn take() -> Self {
        Self { _registry: write(&REGISTRY), contexts: lock(&CONTEXTS), watchers: lock(&WATCHERS) }
    }

    pub fn release_in_child(mut self) {
        self.contexts.clear();
        self.watchers.clear();
    }
}
