//! The marks of entries that have been given up, kept to see when their stream moves again.

use std::collections::VecDeque;
use std::time::Instant;

use crate::cuda::events::{Event, EventMark, EventStore};
use crate::fault::Fault;

/// This is several times what a stream holds before its launches block.
const MAX_MARKS: usize = 8192;

/// The marks of one lane, in the order in which its stream will reach them.
#[derive(Default)]
pub struct Overdue(VecDeque<EventMark>);

impl Overdue {
    /// If there is no room, the mark's event goes to `unused`.
    pub fn add(&mut self, mark: EventMark, unused: &mut Vec<Event>) {
        if self.0.len() == MAX_MARKS {
            return unused.push(mark.event);
        }
        self.0.insert(self.0.partition_point(|other| other.recorded <= mark.recorded), mark);
    }

    /// When the host recorded the first that the stream has not been seen to reach.
    pub fn first(&self) -> Option<Instant> {
        self.0.front().map(|mark| mark.recorded)
    }

    /// Lets go of those that the stream has reached, and returns when the last of them was recorded.
    pub fn drop_reached(&mut self, events: &EventStore) -> Result<Option<Instant>, Fault> {
        let mut reached = None;
        while let Some(mark) = self.0.front()
            && events.has_happened(&mark.event)?
        {
            reached = Some(mark.recorded);
            events.give_back(self.0.pop_front().map(|mark| mark.event));
        }
        Ok(reached)
    }

    pub fn into_events(self) -> impl Iterator<Item = Event> {
        self.0.into_iter().map(|mark| mark.event)
    }
}
