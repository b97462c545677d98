//! Which exported span an event belongs to.
//!
//! opentelemetry-appender-tracing 0.33 takes the current span even for an event that names another
//! parent. This uses only public calls, so it can at worst become needless.

use std::sync::OnceLock;

use tracing::dispatcher::WeakDispatch;
use tracing::{Dispatch, Event, Subscriber};
use tracing_opentelemetry::get_otel_context;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

#[derive(Default)]
pub struct EventContexts(OnceLock<WeakDispatch>);

impl EventContexts {
    pub fn set_subscriber(&self, subscriber: &Dispatch) {
        self.0.get_or_init(|| subscriber.downgrade());
    }

    /// OpenTelemetry's context for an event that names its parent, or says that it has none. For any
    /// other event this returns `None`, and the current context is right.
    pub fn of<S>(
        &self,
        event: &Event<'_>,
        context: &Context<'_, S>,
    ) -> Option<opentelemetry::Context>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        let of_parent = || {
            let subscriber = self.0.get()?.upgrade()?;
            context.event_scope(event)?.find_map(|span| get_otel_context(&span.id(), &subscriber))
        };
        (!event.is_contextual()).then(|| of_parent().unwrap_or_default())
    }
}
