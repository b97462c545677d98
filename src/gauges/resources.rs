//! The latest gauges as one flat map.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::metrics::Point;
use crate::base::names::{GPU_DEVICE, HW_ID};
use crate::device::contexts_in_use;

/// These describe a device, and do not tell its series apart.
const DESCRIPTIVE: [&str; 4] = ["hw.name", "hw.parent", "hw.type", "hw.driver_version"];

/// The latest reading of every gauge, for a writer such as TensorBoard's; from
/// [`Handle::resources`](crate::Handle::resources).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Resources {
    /// The number of the step that began last.
    pub step: Option<u64>,
    /// By `prefix/device/metric/attribute value`, less the parts that do not apply:
    /// `resources/cuda0/gpu.clock/sm`, `resources/process.memory.usage`. A GPU that has no
    /// [`Stream`](crate::Stream) is called by its `hw.id`.
    pub values: BTreeMap<String, f64>,
}

impl Resources {
    pub(super) fn of(points: impl Iterator<Item = Point>, prefix: &str, step: Option<u64>) -> Self {
        let ordinals: BTreeMap<String, usize> = (contexts_in_use().iter())
            .map(|context| (context.device.id().to_string(), context.device.number()))
            .collect();
        let key = |point: &Point| {
            let (mut device, mut parts) = (String::new(), vec![point.metric.name.to_owned()]);
            for label in point.labels.iter() {
                let value = label.value.to_string();
                match label.key.as_str() {
                    HW_ID => device = ordinals.get(&value).map_or(value, |n| format!("cuda{n}")),
                    GPU_DEVICE => device = format!("cuda{value}"),
                    key if DESCRIPTIVE.contains(&key) => {}
                    _ => parts.push(value),
                }
            }
            let all = [prefix.trim_end_matches('/').to_owned(), device].into_iter().chain(parts);
            all.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
        };
        Self { step, values: points.map(|point| (key(&point), point.value)).collect() }
    }
}
