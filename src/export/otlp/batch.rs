//! Items that are encoded already, from which a request can be made of any run of them.
//!
//! The requests of all three signals have one shape: a resource, with scopes, with items.

use std::ops::Range;

use bytes::Bytes;
use opentelemetry_proto::tonic::common::v1::InstrumentationScope;
use prost::encoding::{WireType, encode_key, encode_varint, message, string};

/// The field of a resource or a scope within its group, of what the group holds, and of its schema.
const HEAD: u32 = 1;
const CONTENTS: u32 = 2;
const SCHEMA: u32 = 3;

/// The fields of a group of scopes or of items, less what it holds.
pub fn header(head: &impl prost::Message, schema_url: Option<&str>) -> Vec<u8> {
    let mut bytes = Vec::new();
    message::encode(HEAD, head, &mut bytes);
    schema_url
        .filter(|url| !url.is_empty())
        .inspect(|&url| string::encode(SCHEMA, &url.into(), &mut bytes));
    bytes
}

/// Appends field `tag`, a message whose own fields `write` appends.
pub fn nested(tag: u32, bytes: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    encode_key(tag, WireType::LengthDelimited, bytes);
    let at = bytes.len();
    bytes.push(0);
    write(bytes);
    match bytes.len() - at - 1 {
        short @ ..128 => bytes[at] = short as u8,
        length => {
            let mut prefix = [0; 10];
            encode_varint(length as u64, &mut &mut prefix[..]);
            bytes.splice(at..=at, prefix[..prost::length_delimiter_len(length)].iter().copied());
        }
    }
}

#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    /// Each item's scope, and its place in `bytes`.
    items: Vec<(usize, Range<usize>)>,
    scopes: Vec<Vec<u8>>,
    /// The items that must be in one request with the item before them, in order.
    followers: Vec<usize>,
}

impl Batch {
    /// For the items that are added from now on.
    pub fn begin_scope(&mut self, scope: &InstrumentationScope, schema_url: Option<&str>) {
        self.scopes.push(header(scope, schema_url));
    }

    pub fn add(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        nested(CONTENTS, &mut self.bytes, write);
        self.items.push((self.scopes.len() - 1, start..self.bytes.len()));
    }

    /// Keeps the next item in one request with the last.
    pub fn attach_next(&mut self) {
        self.followers.push(self.items.len());
    }

    /// Gives back its spare memory, and returns how much it keeps.
    pub fn seal(&mut self) -> usize {
        self.bytes.shrink_to_fit();
        self.bytes.len()
            + size_of_val(&self.items[..])
            + size_of_val(&self.followers[..])
            + self.scopes.iter().map(Vec::len).sum::<usize>()
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn size(&self, items: Range<usize>) -> usize {
        self.items[items].iter().map(|(_, place)| place.len()).sum()
    }

    /// How many of `items`, from the first on, fit into `bytes`. That is at least one, with its
    /// follower.
    pub fn fitting(&self, items: Range<usize>, bytes: usize) -> usize {
        let end = self.items[items.start].1.start.saturating_add(bytes);
        let count = self.items[items.clone()].partition_point(|(_, place)| place.end <= end).max(1);
        match self.followers.binary_search(&(items.start + count)) {
            Ok(_) if count == items.len() => count,
            Ok(_) if count == 1 => 2,
            Ok(_) => count - 1,
            Err(_) => count,
        }
    }

    /// `resource` is a [`header`].
    pub fn request(&self, resource: &[u8], items: Range<usize>) -> Bytes {
        let mut request = Vec::with_capacity(self.size(items.clone()) + resource.len() + 256);
        nested(1, &mut request, |group| {
            group.extend_from_slice(resource);
            for run in self.items[items].chunk_by(|a, b| a.0 == b.0) {
                nested(CONTENTS, group, |scope| {
                    scope.extend_from_slice(&self.scopes[run[0].0]);
                    scope.extend_from_slice(&self.bytes[run[0].1.start..run[run.len() - 1].1.end]);
                });
            }
        });
        request.into()
    }
}

#[test]
fn a_request_never_ends_between_an_item_and_its_follower() {
    let mut batch = Batch::default();
    batch.begin_scope(&InstrumentationScope::default(), None);
    for is_follower in [false, true, false, true, false] {
        if is_follower {
            batch.attach_next();
        }
        // Each takes 10 bytes, with its key and its length.
        batch.add(|bytes| bytes.extend([0; 8]));
    }
    assert_eq!([0, 10, 20, 30, 40, 50].map(|bytes| batch.fitting(0..5, bytes)), [2, 2, 2, 2, 4, 5]);
    assert_eq!(batch.fitting(4..5, 0), 1);
}
