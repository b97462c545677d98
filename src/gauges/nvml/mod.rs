//! The gauges of every device that NVML shows. NVML needs no CUDA context.

mod card;
mod fields;
mod health;
mod quirks;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::Sources;
use super::metrics::Point;
use crate::base::Notices;
use crate::summary::Record;
use crate::sys::nvml::is_confidential;
use crate::sys::{Device, contexts_in_use, distrust_event_times};
use card::Card;

/// Never dropped: unloading the library could pull it from under a call that hangs.
static NVML: OnceLock<Result<Nvml, NvmlError>> = OnceLock::new();

pub fn reader(sources: Sources) -> impl FnMut(bool) -> Vec<Point> {
    // By NVML's index. They are kept, because a lost GPU no longer tells its UUID.
    let mut cards: BTreeMap<u32, Card> = BTreeMap::new();
    move |is_thorough| {
        let nvml = NVML.get_or_init(start);
        // Each context has its own copy of its device, and all must learn NVML's spelling.
        let in_use: Vec<Arc<Device>> =
            contexts_in_use().iter().map(|context| context.device.clone()).collect();
        match nvml {
            Ok(nvml) if is_thorough || cards.is_empty() => {
                discover(nvml, &mut cards, &sources.notices)
            }
            Ok(_) => {}
            Err(error) => explain(error, !in_use.is_empty(), &sources.notices),
        }
        let (mut points, mut busiest) = (Vec::new(), None);
        for card in cards.values_mut() {
            let utilization = card.read(is_thorough, &in_use, &sources, &mut points);
            busiest = utilization.into_iter().chain(busiest).reduce(f64::max);
        }
        if let Some(fraction) = busiest {
            let at = sources.statistics.clock.wall_time();
            sources.statistics.activity.add(Record::Utilization { at, fraction });
        }
        points
    }
}

fn start() -> Result<Nvml, NvmlError> {
    let nvml = Nvml::init()?;
    if is_confidential(&nvml) {
        distrust_event_times();
    }
    Ok(nvml)
}

fn discover(nvml: &'static Nvml, cards: &mut BTreeMap<u32, Card>, notices: &Notices) {
    let unknown = |error: NvmlError| {
        notices.once(
            "gauges",
            "identity",
            format_args!("a GPU has no hw.* gauges, because NVML cannot identify it: {error}"),
        );
    };
    for index in 0..nvml.device_count().map_err(unknown).unwrap_or(0) {
        if cards.contains_key(&index) {
            continue;
        }
        match nvml.device_by_index(index).and_then(Card::new) {
            Ok(card) => _ = cards.insert(index, card),
            // A GPU that belongs to another job.
            Err(NvmlError::NoPermission) => {}
            Err(error) => unknown(error),
        }
    }
}

/// Having no NVML is worth a warning only on a machine that evidently has a GPU.
fn explain(error: &NvmlError, has_gpu: bool, notices: &Notices) {
    let is_absent = matches!(
        error,
        NvmlError::LibloadingError(_)
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::DriverNotLoaded
    );
    if !is_absent || has_gpu {
        let message = format_args!(
            "there are no hw.* gauges, because NVML (libnvidia-ml.so.1) did not start: {error}"
        );
        notices.once("gauges", "nvml", message);
    }
}
