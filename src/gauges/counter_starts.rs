//! Since when the counters that we only read have been counting.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::metrics::{CPU_TIME, HW_ENERGY, HW_ERRORS, HW_IO, REMAPPED_ROWS};

/// Each is no later than the true start. The Unix epoch stands for one that is not known.
pub struct CounterStarts {
    boot: SystemTime,
    process: SystemTime,
}

impl CounterStarts {
    pub fn find() -> Self {
        let boot = boot_time();
        let process = boot.zip(uptime_at_process_start()).map(|(boot, later)| boot + later);
        Self { boot: boot.unwrap_or(UNIX_EPOCH), process: process.unwrap_or(UNIX_EPOCH) }
    }

    /// Returns `None` for a series that began with us.
    pub fn of(&self, metric: &str, error_type: Option<&str>) -> Option<SystemTime> {
        // The driver counts from when it was loaded. NVML does not say when that was.
        let is_the_drivers = [HW_ENERGY.name, HW_IO.name, HW_ERRORS.name].contains(&metric);
        match metric {
            _ if is_the_drivers => (error_type != Some("xid")).then_some(self.boot),
            // The card keeps this for life.
            _ if metric == REMAPPED_ROWS.name => Some(UNIX_EPOCH),
            _ => (metric == CPU_TIME.name).then_some(self.process),
        }
    }
}

fn boot_time() -> Option<SystemTime> {
    let text = std::fs::read_to_string("/proc/stat").ok()?;
    let seconds = text.lines().find_map(|line| line.strip_prefix("btime ")?.trim().parse().ok())?;
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

/// It is the 22nd field, in hundredths of a second. The second is a name that may hold blanks.
fn uptime_at_process_start() -> Option<Duration> {
    let text = std::fs::read_to_string("/proc/self/stat").ok()?;
    let ticks: u64 = text.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    Some(Duration::from_millis(ticks.checked_mul(10)?))
}
