//! The two built-in trims. Each gives its sizes before and after, or why it was skipped.

use tracing::Span;

use super::Options;
use crate::sys::{DeviceStream, resident_bytes, trim_host_allocator, with_live_streams};

type Skipped = &'static str;

const DISABLED: Skipped = "disabled";
const UNSUPPORTED: Skipped = "unsupported";

pub struct Sizes {
    before: u64,
    after: u64,
}

/// The bytes that each device's pool held, by ordinal.
pub struct Pools(Vec<(usize, u64)>);

impl Pools {
    pub fn measure(options: &Options) -> Result<Self, Skipped> {
        if !options.trims_pools {
            return Err(DISABLED);
        }
        with_live_streams(|streams| {
            let devices = DeviceStream::one_per_device(streams);
            let size = |s: &&DeviceStream| Some((s.device()?.number(), s.pool_memory()?.reserved));
            if devices.is_empty() {
                Err("no_stream")
            } else {
                Ok(Self(devices.iter().filter_map(size).collect()))
            }
        })
    }

    pub fn trim(self, options: &Options) -> Result<Sizes, Skipped> {
        with_live_streams(|streams| {
            if options.synchronizes && !self.0.is_empty() {
                // Stream by stream, since waiting for a whole device breaks another's capture.
                streams.iter().for_each(|stream| stream.synchronize());
            }
            let trim = |stream: &DeviceStream| {
                let ordinal = stream.device()?.number();
                let &(_, before) = self.0.iter().find(|(measured, _)| *measured == ordinal)?;
                Some(Sizes { before, after: stream.trim_pool()? })
            };
            let trimmed = DeviceStream::one_per_device(streams).into_iter().filter_map(trim);
            trimmed
                .reduce(|a, b| Sizes { before: a.before + b.before, after: a.after + b.after })
                .ok_or(UNSUPPORTED)
        })
    }
}

pub fn trim_host(options: &Options) -> Result<Sizes, Skipped> {
    if !options.trims_host {
        return Err(DISABLED);
    }
    let before = resident_bytes();
    let after = trim_host_allocator().then(resident_bytes).flatten();
    before.zip(after).map(|(before, after)| Sizes { before, after }).ok_or(UNSUPPORTED)
}

/// Fills in the fields `reclaim.{side}.*`, and returns the bytes freed.
pub fn record(span: &Span, side: &str, outcome: Result<Sizes, Skipped>) -> Option<u64> {
    let field = |name| format!("reclaim.{side}.{name}");
    let Sizes { before, after } =
        outcome.map_err(|reason| span.record(&*field("skipped"), reason)).ok()?;
    // Other threads may have allocated meanwhile.
    let freed = before.saturating_sub(after);
    for (name, bytes) in [("before", before), ("after", after), ("freed", freed)] {
        span.record(&*field(name), bytes.cast_signed());
    }
    Some(freed)
}
