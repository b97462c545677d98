//! GPU and host gauges. Each source is read on a thread of its own, because any call into a sick
//! GPU may hang; the metric callbacks only copy the latest readings.

mod driver;
#[cfg(feature = "host")]
mod host;
mod metrics;
#[cfg(feature = "nvml")]
mod nvml;
mod sampler;

use std::sync::Arc;

use opentelemetry::metrics::Meter;

use crate::base::{Deadline, Error, Notices};
use sampler::Sampler;

pub struct Gauges {
    samplers: Vec<Sampler>,
}

impl Gauges {
    #[cfg_attr(not(feature = "nvml"), expect(unused_variables))]
    pub fn start(meter: &Meter, notices: &Arc<Notices>) -> Result<Self, Error> {
        // Where two report the same series, the earlier one wins.
        let samplers = vec![
            #[cfg(feature = "nvml")]
            Sampler::start("tgpu-nvml", nvml::reader(notices.clone()))?,
            Sampler::start("tgpu-pool", driver::read)?,
            #[cfg(feature = "host")]
            Sampler::start("tgpu-host", host::reader())?,
        ];
        let sources: Vec<_> = samplers.iter().map(Sampler::readings).collect();
        for metric in metrics::ALL {
            let sources = sources.clone();
            metric.register(meter, move || sampler::latest(&sources, metric));
        }
        Ok(Self { samplers })
    }

    /// Takes one last reading of everything, and stops.
    pub fn finish(&mut self, deadline: Deadline) {
        self.samplers.iter().for_each(Sampler::stop);
        self.samplers.iter_mut().for_each(|sampler| sampler.join(deadline));
    }
}
