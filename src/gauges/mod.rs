//! GPU and host gauges. Each source is read on a thread of its own, because any call into a sick
//! GPU may hang; the metric callbacks only copy the latest readings.

mod allocators;
#[cfg(feature = "_otlp")]
mod counter_starts;
#[cfg(feature = "host")]
mod host;
mod memory;
mod metrics;
#[cfg(feature = "nvml")]
mod nvml;
mod options;
mod pools;
mod resources;
mod sampler;

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::metrics::Meter;

pub use allocators::Allocators;
#[cfg(feature = "_otlp")]
pub use counter_starts::CounterStarts;
pub use memory::{Memory, MemoryUnit};
pub use options::Options;
pub use resources::Resources;

use crate::base::{Deadline, Error, Notices};
use crate::stats::Statistics;
use metrics::{Metric, Point};
use sampler::{Readings, Sampler};

/// The last reading is not worth a longer wait, even if shutdown has the time.
const LAST_READING: Duration = Duration::from_secs(2);

/// What a source needs, and where it reports.
#[derive(Clone)]
pub struct Sources {
    pub options: Options,
    pub statistics: Arc<Statistics>,
    pub allocators: Arc<Allocators>,
    #[cfg_attr(not(feature = "nvml"), expect(dead_code))]
    pub notices: Arc<Notices>,
}

pub struct Gauges {
    samplers: Vec<Sampler>,
    options: Options,
}

impl Gauges {
    /// They run even with nothing exported, for the summary and for [`Self::resources`].
    pub fn start(sources: &Sources) -> Result<Self, Error> {
        // Where two report the same series, the earlier one wins.
        let mut samplers = Vec::with_capacity(3);
        #[cfg(feature = "nvml")]
        if sources.options.nvml {
            samplers.push(Sampler::start("tgpu-nvml", nvml::reader(sources.clone()))?);
        }
        let nvml = samplers.first().map(Sampler::readings);
        samplers.extend([
            Sampler::start("tgpu-pool", pools::reader(sources.clone(), nvml))?,
            #[cfg(feature = "host")]
            Sampler::start("tgpu-host", host::reader(sources.statistics.clone(), sources.options))?,
        ]);
        Ok(Self { samplers, options: sources.options })
    }

    pub fn none(options: Options) -> Self {
        Self { samplers: Vec::new(), options }
    }

    fn readings(&self) -> Vec<Arc<Readings>> {
        self.samplers.iter().map(Sampler::readings).collect()
    }

    fn shown(&self) -> impl Iterator<Item = &'static Metric> {
        metrics::ALL.iter().copied().filter(|metric| self.options.shows(metric.name))
    }

    pub fn register_metrics(&self, meter: &Meter) {
        for metric in self.shown() {
            let readings = self.readings();
            metric.register(meter, move || sampler::latest(&readings, metric));
        }
    }

    pub fn resources(&self, prefix: &str, step: Option<u64>) -> Resources {
        let readings = self.readings();
        Resources::of(
            self.shown().flat_map(|metric| sampler::latest(&readings, metric)),
            prefix,
            step,
        )
    }

    /// The fractions of RAM and of swap in use. RAM is the cgroup's, if that has a limit.
    pub fn ram_and_swap(&self) -> [Option<f64>; 2] {
        let readings = self.readings();
        let value = |metric| sampler::latest(&readings, metric).first().map(|p: &Point| p.value);
        let ram = value(&metrics::CONTAINER_MEMORY_UTILIZATION)
            .or_else(|| value(&metrics::SYSTEM_MEMORY_UTILIZATION));
        [ram, value(&metrics::SWAP_UTILIZATION)]
    }

    /// Takes one last reading of everything, and stops.
    pub fn finish(&self, deadline: Deadline) {
        let deadline = deadline.within(LAST_READING);
        self.samplers.iter().for_each(Sampler::stop);
        self.samplers.iter().for_each(|sampler| sampler.join(deadline));
    }
}
