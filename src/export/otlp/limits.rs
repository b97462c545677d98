//! The standard limits on attributes, events and links.

use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue};
use opentelemetry_sdk::trace::SpanLimits;

use crate::base::{Error, Setting};

/// The first of `OTEL_{kind}_LIMIT` that is set.
fn read(kinds: &[&str]) -> Result<Option<u32>, Error> {
    for kind in kinds {
        if let Some(setting) = Setting::read(&format!("OTEL_{kind}_LIMIT"))? {
            let number = setting.value.parse::<u64>().map(|n| n.try_into().unwrap_or(u32::MAX));
            return number
                .map(Some)
                .map_err(|_| setting.reject("write a whole number, such as 128"));
        }
    }
    Ok(None)
}

fn count(kinds: &[&str]) -> Result<u32, Error> {
    Ok(read(kinds)?.unwrap_or(128))
}

pub fn for_spans() -> Result<SpanLimits, Error> {
    Ok(SpanLimits {
        max_attributes_per_span: count(&["SPAN_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"])?,
        max_attributes_per_event: count(&["EVENT_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"])?,
        max_attributes_per_link: count(&["LINK_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"])?,
        max_events_per_span: count(&["SPAN_EVENT_COUNT"])?,
        max_links_per_span: count(&["SPAN_LINK_COUNT"])?,
    })
}

pub fn log_attributes() -> Result<usize, Error> {
    Ok(count(&["LOGRECORD_ATTRIBUTE_COUNT", "ATTRIBUTE_COUNT"])? as usize)
}

/// The most characters that an attribute's text may have.
#[derive(Clone, Copy)]
pub struct Length(usize);

impl Length {
    /// `kind` is `SPAN` or `LOGRECORD`.
    pub fn from_env(kind: &str) -> Result<Self, Error> {
        let limit = read(&[&format!("{kind}_ATTRIBUTE_VALUE_LENGTH"), "ATTRIBUTE_VALUE_LENGTH"])?;
        Ok(Self(limit.map_or(usize::MAX, |limit| limit as usize)))
    }

    pub fn of(self, text: &str) -> &str {
        if text.len() <= self.0 {
            return text;
        }
        text.char_indices().nth(self.0).map_or(text, |(end, _)| &text[..end])
    }

    pub fn cut(self, value: &mut AnyValue) {
        match &mut value.value {
            Some(Value::StringValue(text)) => text.truncate(self.of(text).len()),
            Some(Value::BytesValue(bytes)) => bytes.truncate(self.0),
            Some(Value::ArrayValue(array)) => {
                array.values.iter_mut().for_each(|item| self.cut(item))
            }
            _ => {}
        }
    }

    pub fn cut_all(self, attributes: &mut [KeyValue]) {
        attributes
            .iter_mut()
            .filter_map(|pair| pair.value.as_mut())
            .for_each(|value| self.cut(value));
    }
}
