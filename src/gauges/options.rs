//! Which gauges are wanted.

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub cpu: bool,
    pub ram: bool,
    pub process: bool,
    pub system: bool,
    #[cfg_attr(not(feature = "nvml"), expect(dead_code))]
    pub nvml: bool,
    #[cfg_attr(not(feature = "nvml"), expect(dead_code))]
    pub all_gpus: bool,
    /// In degrees Celsius.
    pub hot_from: f64,
}

impl Options {
    pub fn shows(&self, metric: &str) -> bool {
        let mut parts = metric.split('.');
        let scope = match parts.next() {
            Some("process" | "container") => self.process,
            Some("system") => self.system,
            _ => return true,
        };
        scope && if matches!(parts.next(), Some("memory" | "paging")) { self.ram } else { self.cpu }
    }
}
