//! Gives a span event's unsigned fields back their type. tracing-opentelemetry 0.34 makes them text.
//!
//! Nothing can be attached to the event on its way, so we remember which fields of which source
//! line have held an unsigned integer, and find the line again in the exported event. If that
//! fails, or the field is a number already, nothing is changed.

use std::fmt;
use std::sync::{Arc, RwLock};

use foldhash::HashSet;
use opentelemetry::{KeyValue, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

use super::unsigned_fields::as_integer;
use crate::base::{read, write};

/// A field's name, with the file and line of its event.
type FieldSite<'a> = (&'a str, &'a str, i64);

#[derive(Clone, Default)]
pub struct UnsignedEventFields(Arc<RwLock<HashSet<FieldSite<'static>>>>);

impl UnsignedEventFields {
    pub fn restore(&self, attributes: &mut [KeyValue]) {
        let find = |key| attributes.iter().rfind(|pair| pair.key.as_str() == key).map(|p| &p.value);
        let (Some(Value::String(file)), Some(&Value::I64(line))) =
            (find("code.file.path").cloned(), find("code.line.number"))
        else {
            return;
        };
        let known = read(&self.0);
        for KeyValue { key, value, .. } in attributes {
            let known: &HashSet<FieldSite<'_>> = &known;
            if let Some(number) = as_integer(value)
                && known.contains(&(key.as_str(), file.as_str(), line))
            {
                *value = Value::I64(number);
            }
        }
    }
}

impl<S: Subscriber> Layer<S> for UnsignedEventFields {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut Finder(self, event.metadata()));
    }
}

struct Finder<'a>(&'a UnsignedEventFields, &'static Metadata<'static>);

impl Visit for Finder<'_> {
    fn record_u64(&mut self, field: &Field, _: u64) {
        let Self(UnsignedEventFields(known), event) = self;
        let Some((file, line)) = event.file().zip(event.line()) else { return };
        let place = (field.name(), file, line.into());
        if !read(known).contains(&place) {
            write(known).insert(place);
        }
    }

    fn record_i128(&mut self, field: &Field, _: i128) {
        self.record_u64(field, 0);
    }

    fn record_u128(&mut self, field: &Field, _: u128) {
        self.record_u64(field, 0);
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}
