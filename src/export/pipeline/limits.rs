//! The standard limits on attributes, events and links.

use opentelemetry_sdk::trace::SpanLimits;

use crate::base::{Notices, Setting};

/// The first `OTEL_{kind}_LIMIT` of `kinds` that is set and usable.
fn read(kinds: &[&str], notices: &Notices) -> Option<u32> {
    kinds.iter().find_map(|kind| {
        Setting::shared(&format!("OTEL_{kind}_LIMIT"), notices, |setting| {
            let number = setting.value.parse::<u64>().map(|n| n.try_into().unwrap_or(u32::MAX));
            number.map_err(|_| setting.reject("write a whole number, such as 128"))
        })
    })
}

const DEFAULT_COUNT: u32 = 128;

pub fn for_spans(notices: &Notices) -> SpanLimits {
    let count = |kinds: &[&str]| read(kinds, notices).unwrap_or(DEFAULT_COUNT);
    SpanLimits {
        max_attributes_per_span: count(&["SPAN_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"]),
        max_attributes_per_event: count(&["EVENT_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"]),
        max_attributes_per_link: count(&["LINK_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"]),
        max_events_per_span: count(&["SPAN_EVENT_COUNT"]),
        max_links_per_span: count(&["SPAN_LINK_COUNT"]),
    }
}

#[derive(Clone, Copy)]
pub struct AttributeLimits {
    pub count: usize,
    /// The most characters that an attribute's text may have.
    pub length: usize,
}

impl AttributeLimits {
    /// `kind` is `SPAN` or `LOGRECORD`.
    pub fn from_env(kind: &str, notices: &Notices) -> Self {
        let limit = |name: &str| read(&[&format!("{kind}_{name}"), name], notices);
        Self {
            count: limit("ATTRIBUTE_COUNT").unwrap_or(DEFAULT_COUNT) as usize,
            length: limit("ATTRIBUTE_VALUE_LENGTH").map_or(usize::MAX, |length| length as usize),
        }
    }

    /// The byte at which `text` must be cut, if it has too many characters.
    pub fn end_of(self, text: &str) -> Option<usize> {
        (text.len() > self.length)
            .then(|| text.char_indices().nth(self.length))?
            .map(|(end, _)| end)
    }
}
