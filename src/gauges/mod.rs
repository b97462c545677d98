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

use std::sync::{Arc, OnceLock};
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

pub struct Gauges {
    samplers: OnceLock<Vec<Sampler>>,
    options: Options,
}

impl Gauges {
    /// There are no readings until [`Self::start`].
    pub fn new(options: Options) -> Self {
        Self { samplers: OnceLock::new(), options }
    }

    /// They run even with nothing exported, for the summary and for [`Self::resources`].
    pub fn start(
        &self,
        statistics: Arc<Statistics>,
        allocators: Arc<Allocators>,
        #[cfg_attr(not(feature = "nvml"), expect(unused_variables))] notices: Arc<Notices>,
    ) -> Result<(), Error> {
        // Where two report the same series, the earlier one wins.
        let mut samplers = Vec::with_capacity(3);
        #[cfg(feature = "nvml")]
        if self.options.nvml {
            let reader = nvml::reader(self.options, statistics.clone(), notices);
            samplers.push(Sampler::start("tgpu-nvml", reader)?);
        }
        let nvml = samplers.first().map(Sampler::readings);
        samplers.extend([
            Sampler::start("tgpu-pool", pools::reader(statistics.clone(), allocators, nvml))?,
            #[cfg(feature = "host")]
            Sampler::start("tgpu-host", host::reader(statistics, self.options))?,
        ]);
        self.samplers.get_or_init(|| samplers);
        Ok(())
    }

    fn samplers(&self) -> impl Iterator<Item = &Sampler> {
        self.samplers.get().into_iter().flatten()
    }

    fn readings(&self) -> Vec<Arc<Readings>> {
        self.samplers().map(Sampler::readings).collect()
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
        let points = self.shown().flat_map(|metric| sampler::latest(&readings, metric));
        Resources::of(points, prefix, step)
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
        self.samplers().for_each(Sampler::stop);
        self.samplers().for_each(|sampler| sampler.join(deadline));
    }
}
