//! The sampled metrics. Their names are public API; docs/reference.md explains each.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

pub struct Metric {
    pub name: &'static str,
    kind: Kind,
    unit: &'static str,
    description: &'static str,
}

/// As the semantic conventions give them, for the names that they define.
enum Kind {
    Gauge,
    IntegerGauge,
    IntegerUpDownCounter,
    Counter,
}

/// One value of one series. An `f64` holds byte counts exactly up to 8 PiB.
#[derive(Clone)]
pub struct Point {
    pub metric: &'static Metric,
    pub value: f64,
    pub attributes: Arc<[KeyValue]>,
}

macro_rules! metrics {
    ($($id:ident = $name:literal, $kind:ident, $unit:literal, $description:literal;)*) => {
        $(pub static $id: Metric =
            Metric { name: $name, kind: Kind::$kind, unit: $unit, description: $description };)*
        pub static ALL: &[&Metric] = &[$(&$id),*];
    };
}

metrics! {
    MEMORY_USED = "gpu.memory.used", IntegerGauge, "By", "Device memory in use, by all processes";
    MEMORY_TOTAL = "gpu.memory.total", IntegerGauge, "By", "Size of the device's memory";
    POOL_ALLOCATED = "gpu.memory.pool.allocated", IntegerGauge, "By", "Live allocations in this process's CUDA pool";
    POOL_RESERVED = "gpu.memory.pool.reserved", IntegerGauge, "By", "Device memory held by this process's CUDA pool";
    POOL_PEAK_ALLOCATED = "gpu.memory.pool.peak_allocated", IntegerGauge, "By", "Most memory ever allocated from the pool at once";
    POOL_PEAK_RESERVED = "gpu.memory.pool.peak_reserved", IntegerGauge, "By", "Most memory ever held by the pool";
    HW_TEMPERATURE = "hw.temperature", Gauge, "Cel", "Temperature of the GPU die";
    HW_MEMORY_USAGE = "hw.gpu.memory.usage", IntegerUpDownCounter, "By", "GPU memory used";
    HW_MEMORY_LIMIT = "hw.gpu.memory.limit", IntegerUpDownCounter, "By", "Size of the GPU memory";
    HW_MEMORY_UTILIZATION = "hw.gpu.memory.utilization", Gauge, "1", "Fraction of GPU memory used";
    CPU_TIME = "process.cpu.time", Counter, "s", "CPU time used by this process";
    CPU_UTILIZATION = "process.cpu.utilization", Gauge, "1", "Fraction of the available CPUs used by this process";
    RESIDENT_MEMORY = "process.memory.usage", IntegerUpDownCounter, "By", "Resident memory of this process";
    VIRTUAL_MEMORY = "process.memory.virtual", IntegerUpDownCounter, "By", "Virtual memory of this process";
    THREADS = "process.thread.count", IntegerUpDownCounter, "{thread}", "Threads in this process";
}

impl Metric {
    pub fn point(&'static self, value: f64, attributes: &Arc<[KeyValue]>) -> Point {
        Point { metric: self, value, attributes: attributes.clone() }
    }

    pub fn register(&self, meter: &Meter, points: impl Fn() -> Vec<Point> + Send + Sync + 'static) {
        macro_rules! observe {
            ($instrument:ident, $number:ty) => {
                _ = meter
                    .$instrument(self.name)
                    .with_unit(self.unit)
                    .with_description(self.description)
                    .with_callback(move |instrument| {
                        for point in points() {
                            instrument.observe(point.value as $number, &point.attributes);
                        }
                    })
                    .build()
            };
        }
        match self.kind {
            Kind::Gauge => observe!(f64_observable_gauge, f64),
            Kind::IntegerGauge => observe!(i64_observable_gauge, i64),
            Kind::IntegerUpDownCounter => observe!(i64_observable_up_down_counter, i64),
            Kind::Counter => observe!(f64_observable_counter, f64),
        }
    }
}
