//! Checks that a JSON text has no part too large for a state, before `saved` builds anything from it.
//!
//! A few bytes of JSON can stand for kilobytes of memory, and running out of memory aborts the
//! process. So a large file is first walked through with nothing kept.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// No text of this size can stand for more than a few dozen MiB, so the usual file is read once.
const HARMLESS_BYTES: usize = 128 << 10;
/// A timer has at most this many buckets, and a state far fewer timers or devices.
const MAX_ITEMS: usize = 2048;
/// 500 timers have about 26,000 keys, and 2,000 more for each card that they run on. 2,000 layers
/// have 32,000, and a rank that has resumed has it all twice.
const MAX_KEYS_IN_ALL: usize = 200_000;
const MAX_TEXT_BYTES: usize = 1 << 20;

/// Returns what is too large. Any other fault is left for the real parse to find.
pub fn oversized_part(json: &[u8]) -> Option<serde_json::Error> {
    if json.len() <= HARMLESS_BYTES {
        return None;
    }
    let walk = Walk { keys: &Cell::new(0) };
    walk.deserialize(&mut serde_json::Deserializer::from_slice(json)).err().filter(|e| e.is_data())
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    keys: &'a Cell<usize>,
}

fn at_most<E: Error>(count: usize, limit: usize, what: &str) -> Result<(), E> {
    if count <= limit { Ok(()) } else { Err(E::custom(format!("more than {limit} {what}"))) }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($($value:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $value)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        at_most(text.len(), MAX_TEXT_BYTES, "bytes in one text")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let mut count = 0;
        while list.next_element_seed(self)?.is_some() {
            count += 1;
            at_most(count, MAX_ITEMS, "items in one list")?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut count = 0;
        while map.next_entry_seed(self, self)?.is_some() {
            count += 1;
            self.keys.update(|keys| keys + 1);
            at_most(count, MAX_ITEMS, "keys in one object")?;
            at_most(self.keys.get(), MAX_KEYS_IN_ALL, "keys in all")?;
        }
        Ok(())
    }
}
