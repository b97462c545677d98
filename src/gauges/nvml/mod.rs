//! The gauges of every device that NVML shows. NVML needs no CUDA context.

mod card;
mod fields;
mod health;
mod processes;
mod quirks;
mod utilization;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, OnceLock};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::Options;
use super::metrics::Point;
use crate::base::Notices;
use crate::device::{Device, contexts_in_use, distrust_event_times, register_exit_handler};
use crate::stats::Statistics;
use crate::sys::nvml::is_confidential;
use card::{Card, Reporting};

/// Never dropped: unloading the library could pull it from under a call that hangs.
static NVML: OnceLock<Result<Nvml, NvmlError>> = OnceLock::new();

/// How a card was asked for.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Address {
    Index(u32),
    PciBus(String),
}

pub fn reader(
    options: Options,
    statistics: Arc<Statistics>,
    notices: Arc<Notices>,
) -> impl FnMut(bool) -> Vec<Point> {
    let reporting = Reporting { options, statistics, notices };
    // They are kept, because a lost GPU no longer tells its UUID.
    let mut cards: BTreeMap<Address, Card> = BTreeMap::new();
    move |is_thorough| {
        let nvml = NVML.get_or_init(start);
        // Each context has its own copy of its device, and all must learn NVML's spelling.
        let in_use: Vec<Arc<Device>> =
            contexts_in_use().iter().map(|context| context.device.clone()).collect();
        match nvml {
            Ok(nvml) if is_thorough || cards.is_empty() => {
                let wanted = (!reporting.options.all_gpus).then_some(&in_use[..]);
                discover(nvml, wanted, &mut cards, &reporting.notices);
            }
            Ok(_) => {}
            Err(error) => explain(error, !in_use.is_empty(), &reporting.notices),
        }
        let mut points = Vec::new();
        for card in cards.values_mut() {
            card.read(is_thorough, &in_use, &reporting, &mut points);
        }
        points
    }
}

fn start() -> Result<Nvml, NvmlError> {
    let nvml = Nvml::init()?;
    register_exit_handler();
    if is_confidential(&nvml) {
        distrust_event_times();
    }
    Ok(nvml)
}

/// Adds the cards of the `wanted` devices, or else all. Getting a card's handle initialises that
/// card, and a search by UUID may initialise others, so a wanted one is asked for by its address.
fn discover(
    nvml: &'static Nvml,
    wanted: Option<&[Arc<Device>]>,
    cards: &mut BTreeMap<Address, Card>,
    notices: &Notices,
) {
    for device in wanted.unwrap_or_default() {
        if !cards.values().any(|card| card.has(device))
            && let Some(id) = &device.pci_bus_id
            && let Entry::Vacant(vacant) = cards.entry(Address::PciBus(id.clone()))
            && let Ok(card) = nvml.device_by_pci_bus_id(&**id).and_then(Card::new)
        {
            vacant.insert(card);
        }
    }
    // A GPU that is part of the host's chip may have no such address, so it is searched for.
    let is_complete = |cards: &BTreeMap<Address, Card>| {
        let is_found = |device: &Arc<Device>| cards.values().any(|card| card.has(device));
        wanted.is_some_and(|wanted| wanted.iter().all(is_found))
    };
    if is_complete(cards) {
        return;
    }
    let unknown = |error: NvmlError| {
        notices.once(
            "gauges",
            "identity",
            format_args!("a GPU has no hw.* gauges, because NVML cannot identify it: {error}"),
        );
    };
    for index in 0..nvml.device_count().map_err(unknown).unwrap_or(0) {
        if cards.contains_key(&Address::Index(index)) || is_complete(cards) {
            continue;
        }
        match nvml.device_by_index(index).and_then(Card::new) {
            Ok(card) if cards.values().any(|known| known.id() == card.id()) => {}
            Ok(card) => _ = cards.insert(Address::Index(index), card),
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
