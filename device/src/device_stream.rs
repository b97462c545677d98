//! One of the application's streams, whichever clock times it.
//!
//! A mark goes only to the stream that made it, or to one that shares its poller.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::Instant;

use crate::clock::stream::ClockStream;
use crate::command::{Command, LaneKey, Mark, ProgressQuery, StreamProgress, WindowId};
use crate::cuda::events::{EventMark, ensure_trusted_times};
use crate::cuda_stream::CudaStream;
use crate::fault::Fault;
use crate::label::StreamLabel;
use crate::poller::thread::{Owner, Poller};
use crate::process::UniqueId;
use crate::untimed::Untimed;

pub struct DeviceStream {
    pub label: Arc<StreamLabel>,
    pub(crate) kind: StreamKind,
    /// How many `Stream`s the application has made of it and not dropped.
    pub(crate) handles: AtomicUsize,
    /// A span has been timed on it that neither named nor inherited it.
    pub(crate) was_followed: AtomicBool,
}

pub(crate) enum StreamKind {
    Cuda(CudaStream),
    Clock(Arc<ClockStream>),
}

impl DeviceStream {
    pub(crate) fn new(label: Arc<StreamLabel>, kind: StreamKind) -> Arc<Self> {
        Arc::new(Self { label, kind, handles: 0.into(), was_followed: false.into() })
    }

    /// Finds its context or starts its clock's thread, neither of which is done before telemetry
    /// runs. If that fails, the first span tries again and reports why.
    pub(crate) fn attach(&self) {
        match &self.kind {
            StreamKind::Cuda(stream) => _ = stream.bind(),
            StreamKind::Clock(stream) => _ = stream.start_thread(),
        }
    }

    /// Both marks of an entry must be recorded on one thread, since a stream may be a different one
    /// on each.
    pub fn mark_start(&self) -> Result<Mark, Fault> {
        match &self.kind {
            StreamKind::Cuda(stream) => {
                ensure_trusted_times()?;
                let (event, recorded) = stream.record(Instant::now)?;
                Ok(Mark::Event(EventMark { event, recorded }))
            }
            StreamKind::Clock(stream) => stream.begin_window(),
        }
    }

    /// `window` is that of the start's mark. The host's time is taken afterwards, so that it can also
    /// serve as the span's exit.
    pub fn mark_end(&self, window: Option<WindowId>) -> Result<Mark, Fault> {
        match &self.kind {
            StreamKind::Cuda(stream) => {
                let (event, ()) = stream.record(|| ())?;
                Ok(Mark::Event(EventMark { event, recorded: Instant::now() }))
            }
            StreamKind::Clock(stream) => stream.end_window(window.ok_or(Fault::Released)?),
        }
    }

    /// Takes back a mark of this stream that nobody will read.
    pub fn discard(&self, mark: Mark) {
        match (&self.kind, mark) {
            (StreamKind::Cuda(stream), Mark::Event(mark)) => stream.discard(mark.event),
            (StreamKind::Clock(stream), Mark::Window { window, .. }) => stream.discard(window),
            _ => {}
        }
    }

    /// Whether the stream certainly has work to do before it reaches `mark`.
    pub fn is_behind(&self, mark: &Mark) -> bool {
        let (Some(poller), Mark::Event(mark)) = (self.cuda().and_then(CudaStream::poller), mark)
        else {
            return false;
        };
        let context = &poller.context;
        context.run_relaxed(|| context.events.has_happened(&mark.event)).is_ok_and(|has| !has)
    }

    /// The number of the device whose context is current on this thread, if that is not this stream's.
    pub fn other_current_device(&self) -> Option<usize> {
        self.cuda()?.poller()?.context.other_current_device()
    }

    pub fn is_cuda(&self) -> bool {
        self.cuda().is_some()
    }

    /// Whether a clock of the application's times it.
    pub fn has_another_clock(&self) -> bool {
        !self.is_cuda() && !self.label.device().is_some_and(|device| device.is_cpu())
    }

    /// The lane of the marks that `thread` records on this stream.
    pub fn lane(&self, thread: usize) -> LaneKey {
        let is_per_thread = match &self.kind {
            StreamKind::Cuda(stream) => stream.is_per_thread(),
            StreamKind::Clock(stream) => stream.is_per_thread,
        };
        (self.label.id(), is_per_thread.then_some(thread))
    }

    pub fn probe(&self, lane: LaneKey) -> Probe {
        let reader = match &self.kind {
            StreamKind::Cuda(stream) => {
                ProbeTarget::Poller(stream.poller().map(Arc::downgrade).unwrap_or_default())
            }
            StreamKind::Clock(stream) => ProbeTarget::Clock(Arc::downgrade(stream)),
        };
        Probe { reader, lane }
    }

    /// Hands `commands` to the thread that reads this stream's marks, and empties them.
    pub fn submit(&self, commands: &mut Vec<Command>) {
        match &self.kind {
            StreamKind::Cuda(stream) => stream.submit(commands),
            StreamKind::Clock(stream) => stream.submit(commands),
        }
    }

    pub fn shares_poller_with(&self, other: &Self) -> bool {
        match self.cuda().zip(other.cuda()) {
            Some((a, b)) => a.poller().map(Arc::as_ptr) == b.poller().map(Arc::as_ptr),
            None => std::ptr::eq(self, other),
        }
    }

    /// Whether it may have another entry, if all streams together may have `limit`.
    pub fn has_room_within(&self, limit: usize) -> bool {
        match &self.kind {
            StreamKind::Cuda(stream) => stream.has_room_within(limit),
            StreamKind::Clock(stream) => stream.has_room_within(limit),
        }
    }

    pub fn is_poller_blocked(&self) -> bool {
        match &self.kind {
            StreamKind::Cuda(stream) => stream.is_poller_blocked(),
            StreamKind::Clock(stream) => stream.is_blocked(),
        }
    }

    pub fn is_capturing(&self) -> bool {
        self.cuda().is_some_and(CudaStream::is_capturing)
    }

    /// Another clock has no way to wait for its device.
    pub fn synchronize(&self) {
        if let Some(stream) = self.cuda() {
            stream.synchronize();
        }
    }

    /// What another clock has said of its spans that are untimed for `reason`.
    pub fn explanation(&self, reason: Untimed) -> Option<String> {
        let StreamKind::Clock(stream) = &self.kind else { return None };
        stream.explanation(reason)
    }

    pub(crate) fn cuda(&self) -> Option<&CudaStream> {
        if let StreamKind::Cuda(stream) = &self.kind { Some(stream) } else { None }
    }

    pub(crate) fn owner(&self) -> Option<&Owner> {
        self.cuda()?.owner.get()
    }
}

/// Asks about one lane, without keeping that lane's stream alive.
pub struct Probe {
    reader: ProbeTarget,
    lane: LaneKey,
}

enum ProbeTarget {
    Poller(Weak<Poller>),
    Clock(Weak<ClockStream>),
}

impl Probe {
    pub fn ask(&self, starts: Vec<UniqueId>, asked: Instant, reply: Sender<StreamProgress>) {
        let query = Box::new(ProgressQuery { lane: self.lane, starts, asked, reply });
        let commands = &mut vec![Command::Query(query)];
        match &self.reader {
            ProbeTarget::Poller(poller) => poller.upgrade().map(|poller| poller.submit(commands)),
            ProbeTarget::Clock(stream) => stream.upgrade().map(|stream| stream.submit(commands)),
        };
    }

    /// Whether its reader has had its last stream, so that no reply will come.
    pub fn is_gone(&self) -> bool {
        match &self.reader {
            ProbeTarget::Poller(poller) => {
                poller.upgrade().is_none_or(|poller| !poller.has_streams())
            }
            ProbeTarget::Clock(stream) => stream.strong_count() == 0,
        }
    }
}
