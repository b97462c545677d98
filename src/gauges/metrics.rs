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
    IntegerCounter,
}

pub type Labels = Arc<[KeyValue]>;

/// One value of one series. An `f64` holds byte counts exactly up to 8 PiB.
#[derive(Clone)]
pub struct Point {
    pub metric: &'static Metric,
    pub value: f64,
    pub labels: Labels,
}

impl Point {
    pub fn is(&self, metric: &Metric) -> bool {
        std::ptr::eq(self.metric, metric)
    }
}

/// The figures that are known. A ratio to nothing is not.
#[cfg(feature = "host")]
pub fn unlabelled<const N: usize>(
    figures: [(&'static Metric, Option<f64>); N],
) -> impl Iterator<Item = Point> {
    let point = |(metric, value): (&'static Metric, Option<f64>)| {
        Some(metric.point(value.filter(|value| value.is_finite())?, &Labels::default()))
    };
    figures.into_iter().filter_map(point)
}

/// That of the first point of `metric` that has `label`.
#[cfg(feature = "nvml")]
pub fn value_of(points: &[Point], metric: &Metric, label: Option<(&str, &str)>) -> Option<f64> {
    let is_label = |own: &KeyValue| label == Some((own.key.as_str(), &own.value.as_str()));
    let has_label = |point: &Point| label.is_none() || point.labels.iter().any(is_label);
    points.iter().find(|point| point.is(metric) && has_label(point)).map(|point| point.value)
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
    MEMORY_FREE = "gpu.memory.free", IntegerGauge, "By", "Device memory that can still be allocated";
    MEMORY_OVERHEAD = "gpu.memory.overhead", IntegerGauge, "By", "Device memory set aside by the driver and firmware";
    PROCESS_MEMORY = "gpu.memory.process", IntegerGauge, "By", "Device memory in use by this process";
    POOL_ALLOCATED = "gpu.memory.pool.allocated", IntegerGauge, "By", "Live allocations in this process's CUDA pool";
    POOL_RESERVED = "gpu.memory.pool.reserved", IntegerGauge, "By", "Device memory held by this process's CUDA pool";
    POOL_PEAK_ALLOCATED = "gpu.memory.pool.peak_allocated", IntegerGauge, "By", "Most memory ever allocated from the pool at once";
    POOL_PEAK_RESERVED = "gpu.memory.pool.peak_reserved", IntegerGauge, "By", "Most memory ever held by the pool";

    CLOCK = "gpu.clock", IntegerGauge, "Hz", "Clock frequency";
    THROTTLED = "gpu.throttled", IntegerGauge, "", "1 while the clocks are held down for this reason";
    POWER_LIMIT = "gpu.power.limit", Gauge, "W", "The power limit in force";
    PCIE_THROUGHPUT = "gpu.pcie.throughput", IntegerGauge, "By/s", "PCIe traffic over 20 ms";
    LAST_XID = "gpu.xid", IntegerGauge, "", "Code of the last Xid error";
    REMAPPED_ROWS = "gpu.remapped_rows", IntegerCounter, "{row}", "Memory rows replaced after errors";
    REMAP_FAILED = "gpu.remap_failed", IntegerGauge, "", "1 if a memory row could not be replaced";
    LICENSED = "gpu.licensed", IntegerGauge, "", "1 if this vGPU has its licence";

    HW_TEMPERATURE = "hw.temperature", Gauge, "Cel", "Temperature of the GPU";
    HW_TEMPERATURE_LIMIT = "hw.temperature.limit", Gauge, "Cel", "Temperature at which the GPU protects itself";
    HW_POWER = "hw.power", Gauge, "W", "Power drawn by the GPU";
    HW_ENERGY = "hw.energy", Counter, "J", "Energy used since the driver was loaded";
    HW_UTILIZATION = "hw.gpu.utilization", Gauge, "1", "Fraction of time spent in a task";
    HW_IO = "hw.gpu.io", IntegerCounter, "By", "Bytes received and transmitted by the GPU";
    HW_ERRORS = "hw.errors", IntegerCounter, "{error}", "Errors of the GPU";
    HW_STATUS = "hw.status", IntegerUpDownCounter, "1", "1 for the state that the GPU is in";
    HW_MEMORY_USAGE = "hw.gpu.memory.usage", IntegerUpDownCounter, "By", "GPU memory used";
    HW_MEMORY_LIMIT = "hw.gpu.memory.limit", IntegerUpDownCounter, "By", "Size of the GPU memory";
    HW_MEMORY_UTILIZATION = "hw.gpu.memory.utilization", Gauge, "1", "Fraction of GPU memory used";

    CPU_TIME = "process.cpu.time", Counter, "s", "CPU time used by this process";
    CPU_UTILIZATION = "process.cpu.utilization", Gauge, "1", "Fraction of the available CPUs used by this process";
    CPU_CORES = "process.cpu.cores", Gauge, "{cpu}", "CPUs' worth of time used by this process";
    CPU_LIMIT = "process.cpu.limit", IntegerUpDownCounter, "{cpu}", "CPUs that the affinity and the cgroup's quota allow";
    MEMORY_UTILIZATION = "process.memory.utilization", Gauge, "1", "Resident memory as a fraction of the cgroup's limit, or else of RAM";
    RESIDENT_MEMORY = "process.memory.usage", IntegerUpDownCounter, "By", "Resident memory of this process";
    VIRTUAL_MEMORY = "process.memory.virtual", IntegerUpDownCounter, "By", "Virtual memory of this process";
    THREADS = "process.thread.count", IntegerUpDownCounter, "{thread}", "Threads in this process";
    CONTAINER_MEMORY_LIMIT = "container.memory.limit", IntegerUpDownCounter, "By", "The tightest memory limit of this process's cgroups";
    CONTAINER_MEMORY_USAGE = "container.memory.usage", IntegerUpDownCounter, "By", "Memory charged against that limit";
    CONTAINER_MEMORY_UTILIZATION = "container.memory.utilization", Gauge, "1", "Fraction of that limit in use";

    SYSTEM_CPU_COUNT = "system.cpu.logical.count", IntegerUpDownCounter, "{cpu}", "Logical CPUs of the machine";
    SYSTEM_CPU_UTILIZATION = "system.cpu.utilization", Gauge, "1", "Fraction of all CPUs in use";
    BUSIEST_CORE = "system.cpu.busiest", Gauge, "1", "Utilisation of the busiest CPU";
    IDLEST_CORE = "system.cpu.idlest", Gauge, "1", "Utilisation of the idlest CPU";
    ACTIVE_CORES = "system.cpu.active.count", IntegerUpDownCounter, "{cpu}", "CPUs used for more than 5% of the time";
    ACTIVE_CORES_MEAN = "system.cpu.active.utilization", Gauge, "1", "Mean utilisation of those CPUs";
    LOAD_1M = "system.cpu.load_average.1m", Gauge, "{thread}", "Load average over 1 minute";
    LOAD_5M = "system.cpu.load_average.5m", Gauge, "{thread}", "Load average over 5 minutes";
    LOAD_15M = "system.cpu.load_average.15m", Gauge, "{thread}", "Load average over 15 minutes";
    LOAD_PER_CPU = "system.cpu.load_average.per_cpu", Gauge, "{thread}", "Load average over 1 minute, for each CPU";
    SYSTEM_MEMORY_USAGE = "system.memory.usage", IntegerUpDownCounter, "By", "RAM of the machine, by state";
    SYSTEM_MEMORY_LIMIT = "system.memory.limit", IntegerUpDownCounter, "By", "Size of the machine's RAM";
    SYSTEM_MEMORY_UTILIZATION = "system.memory.utilization", Gauge, "1", "Fraction of RAM, by state";
    SWAP_USAGE = "system.paging.usage", IntegerUpDownCounter, "By", "Swap space, by state";
    SWAP_UTILIZATION = "system.paging.utilization", Gauge, "1", "Fraction of swap space, by state";
}

impl Metric {
    pub fn point(&'static self, value: f64, labels: &Labels) -> Point {
        Point { metric: self, value, labels: labels.clone() }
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
                            instrument.observe(point.value as $number, &point.labels);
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
            Kind::IntegerCounter => observe!(u64_observable_counter, u64),
        }
    }
}
