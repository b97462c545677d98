//! The two built-in trims. Each gives its sizes before and after, or why it was skipped.

use std::sync::Arc;

use tracing::Span;

use super::Options;
use crate::device::{Context, Trim, any_stream, one_context_per_device};
use crate::sys::trim_host_allocator;

type Skipped = &'static str;

const DISABLED: Skipped = "disabled";
const UNSUPPORTED: Skipped = "unsupported";

pub struct Sizes {
    before: u64,
    pub after: u64,
}

impl Sizes {
    /// Other threads may have allocated meanwhile.
    pub fn freed(&self) -> u64 {
        self.before.saturating_sub(self.after)
    }
}

/// A context of each device, with the bytes that the device's pool held.
pub struct Pools(Vec<(Arc<Context>, u64)>);

impl Pools {
    pub fn measure(options: &Options) -> Result<Self, Skipped> {
        if options.trims_pools == Some(false) {
            return Err(DISABLED);
        }
        let contexts = one_context_per_device();
        if contexts.is_empty() {
            return Err("no_stream");
        }
        let measure =
            |context: Arc<Context>| Some((context.clone(), context.pool_memory()?.reserved));
        Ok(Self(contexts.into_iter().filter_map(measure).collect()))
    }

    pub fn held(&self) -> u64 {
        self.0.iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn trim(self, options: &Options, extent: Trim) -> Result<Sizes, Skipped> {
        if options.synchronizes && !self.0.is_empty() {
            // Stream by stream, since waiting for a whole device breaks another's capture.
            any_stream(|stream| {
                stream.synchronize();
                false
            });
        }
        let trim = |(context, before): (Arc<Context>, u64)| {
            Some(Sizes { before, after: context.trim_pool(extent)? })
        };
        (self.0.into_iter().filter_map(trim))
            .reduce(|a, b| Sizes { before: a.before + b.before, after: a.after + b.after })
            .ok_or(UNSUPPORTED)
    }
}

pub fn trim_host(options: &Options) -> Result<Sizes, Skipped> {
    if options.trims_host == Some(false) {
        return Err(DISABLED);
    }
    trim_host_allocator().map(|(before, after)| Sizes { before, after }).ok_or(UNSUPPORTED)
}

/// Fills in the fields `reclaim.{side}.*`, and returns the bytes freed.
pub fn record(span: &Span, side: &str, outcome: Result<Sizes, Skipped>) -> Option<u64> {
    let field = |name| format!("reclaim.{side}.{name}");
    let sizes = outcome.map_err(|reason| span.record(&*field("skipped"), reason)).ok()?;
    let (Sizes { before, after }, freed) = (&sizes, sizes.freed());
    for (name, bytes) in [("before", *before), ("after", *after), ("freed", freed)] {
        span.record(&*field(name), bytes.cast_signed());
    }
    Some(freed)
}
