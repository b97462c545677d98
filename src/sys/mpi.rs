//! MPI messages that may outlast the call that started them.

use std::mem;
use std::ptr::NonNull;

use mpi::point_to_point::{Destination, Source};
use mpi::request::{Request, StaticScope};
use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::traits::Equivalence;

/// A send or a receive, with its buffer. If it is dropped unfinished, both are leaked: MPI may
/// still use the buffer, and cancelling could wait for a rank that is gone.
pub struct Transfer {
    request: Option<Request<'static, [u8]>>,
    bytes: NonNull<[u8]>,
}

impl Transfer {
    pub fn send(communicator: &SimpleCommunicator, to: i32, bytes: Vec<u8>) -> Self {
        let bytes = NonNull::from(Box::leak(bytes.into_boxed_slice()));
        // SAFETY: the buffer is freed only after the request, which has the reference, is finished.
        let lent = unsafe { bytes.as_ref() };
        Self {
            request: Some(communicator.process_at_rank(to).immediate_send(StaticScope, lent)),
            bytes,
        }
    }

    /// Starts on a message that is waiting, if there is one, and says whose it is.
    pub fn receive(communicator: &SimpleCommunicator) -> Option<(i32, Self)> {
        let (message, status) = communicator.any_process().immediate_matched_probe()?;
        let length = usize::try_from(status.count(u8::equivalent_datatype())).unwrap_or(0);
        let mut bytes = NonNull::from(Box::leak(vec![0; length].into_boxed_slice()));
        // SAFETY: the buffer is read or freed only after the request, which has the reference, is
        // finished.
        let request =
            message.immediate_matched_receive_into(StaticScope, unsafe { bytes.as_mut() });
        Some((status.source_rank(), Self { request: Some(request), bytes }))
    }

    /// The message, once the transfer has finished. It never waits.
    pub fn poll(&mut self) -> Option<&[u8]> {
        self.request = self.request.take().and_then(|request| request.test().err());
        if self.request.is_some() {
            return None;
        }
        // SAFETY: with no request, nothing else refers to the buffer, and it lives as long as we do.
        Some(unsafe { self.bytes.as_ref() })
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        match self.request.take() {
            Some(request) => mem::forget(request),
            // SAFETY: it came from a `Box`, and with no request nothing else refers to it.
            None => drop(unsafe { Box::from_raw(self.bytes.as_ptr()) }),
        }
    }
}
