//! The builder's options, with their defaults, their variables and their checks.

mod service_setters;
mod setters;
pub mod spelling;

use std::time::Duration;

use super::job::role;
use super::{Console, timing};
use crate::base::names::{HW_ID, TIMER_NAME};
use crate::base::{Error, Notices, Rank, Setting};
use crate::device::Timeout;
use crate::export::timeline;
use crate::usage::LabelNames;
use crate::{gauges, reclaim};

#[derive(Debug)]
pub struct Options {
    pub timing: timing::Options,
    pub reclaim: reclaim::Options,
    pub gauges: gauges::Options,
    pub timeline: timeline::Options,
    pub role: role::Options,
    /// If this is absent, a variable or else the default in `timing` applies.
    pub stall_after: Option<Duration>,
    /// Likewise for these two, and `gauges`.
    pub nvml: Option<bool>,
    pub all_gpus: Option<bool>,
    pub filter: Option<String>,
    pub console: Option<Console>,
    pub takes_log_records: bool,
    pub flushes_on_signal: bool,
    pub warm_up: u64,
    pub log_every: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timing: timing::Options {
                max_pending: 65_536,
                pending_timeout: Timeout {
                    after: Duration::from_secs(30),
                    restarts_on_progress: true,
                },
                stall_after: Duration::from_secs(30),
                time_one_in: None,
                synchronizes: false,
                adopted: Vec::new(),
                adopts_one_in: None,
                labels: LabelNames::default(),
                on_resolved: None,
            },
            reclaim: reclaim::Options::default(),
            gauges: gauges::Options {
                cpu: true,
                ram: true,
                process: true,
                system: false,
                nvml: true,
                all_gpus: true,
                hot_from: 78.0,
            },
            timeline: timeline::Options::default(),
            role: role::Options::default(),
            stall_after: None,
            nvml: None,
            all_gpus: None,
            filter: None,
            console: None,
            takes_log_records: true,
            flushes_on_signal: true,
            warm_up: 2,
            log_every: 50,
        }
    }
}

impl Options {
    /// Those of the timers, with the environment's.
    pub fn for_timing(&self) -> Result<timing::Options, Error> {
        let stall_after =
            Setting::unless_chosen(self.stall_after, "TRACING_GPU_STALL_AFTER", |s| s.duration())?;
        let stall_after = stall_after.unwrap_or(self.timing.stall_after);
        let as_count = |setting: Setting| match &*setting.value.to_lowercase() {
            _ if setting.is_off() => Ok(0),
            word if word == "all" || setting.is_on() => Ok(1),
            number => number.parse().map_err(|_| {
                setting.reject("write a whole number: 10 times one step in ten, 1 all and 0 none")
            }),
        };
        let time_one_in =
            Setting::unless_chosen(self.timing.time_one_in, "TRACING_GPU_TIME_ONE_IN", as_count)?;
        Ok(timing::Options { stall_after, time_one_in, ..self.timing.clone() })
    }

    /// Those of the gauges, with the environment's and with what follows from this process's `rank`.
    pub fn for_gauges(
        &self,
        rank: Option<Rank>,
        notices: &Notices,
    ) -> Result<gauges::Options, Error> {
        let nvml = Setting::unless_chosen(self.nvml, "TRACING_GPU_NVML", |s| s.switch())?;
        let nvml = nvml.unwrap_or_else(|| {
            let is_in_wsl = is_in_wsl();
            if is_in_wsl && cfg!(feature = "nvml") {
                let message = "there are no hw.* gauges, because NVML has crashed processes on some \
                               WSL drivers; TRACING_GPU_NVML=on uses it all the same";
                notices.once("gauges", "wsl", message);
            }
            !is_in_wsl
        });
        let is_first_on_machine = rank.is_none_or(|own| own.local_rank.unwrap_or(own.rank) == 0);
        let all_gpus = self.all_gpus.unwrap_or(is_first_on_machine);
        Ok(gauges::Options { nvml, all_gpus, ..self.gauges })
    }

    pub fn check(&self) -> Result<(), Error> {
        let nothing_timed = "no span could be timed; use a value above 0";
        if self.timing.max_pending == 0 {
            return Err(Error::setting("Builder::max_pending", "0", nothing_timed));
        }
        if self.timing.pending_timeout.after.is_zero() {
            return Err(Error::setting("Builder::pending_timeout", "0s", nothing_timed));
        }
        if self.timing.adopts_one_in == Some(0) {
            return Err(Error::setting("Builder::adopt_one_in", "0", nothing_timed));
        }
        let is_no_target = |target: &&String| target.is_empty() || target.contains([',', '=', '*']);
        if let Some(target) = self.timing.adopted.iter().find(is_no_target) {
            let remedy = "name one crate or module for each call, as in candle_transformers";
            return Err(Error::setting("Builder::adopt", target, remedy));
        }
        let is_no_label = |name: &str| {
            name.is_empty() || name.contains([',', '=']) || [TIMER_NAME, HW_ID].contains(&name)
        };
        if let Some(name) = self.timing.labels.0.iter().find(|name| is_no_label(name)) {
            let remedy = "name one span field for each call, as in tenant; gpu.time has timer.name \
                          and hw.id already";
            return Err(Error::setting("Builder::label", &**name, remedy));
        }
        if self.gauges.hot_from.is_nan() {
            let remedy = "write degrees Celsius, or f64::INFINITY for no warning";
            return Err(Error::setting("Builder::hot_from", "NaN", remedy));
        }
        Ok(())
    }
}

/// A container there has the device file, but not the variable.
fn is_in_wsl() -> bool {
    Setting::value_of("WSL_DISTRO_NAME").is_some() || std::path::Path::new("/dev/dxg").exists()
}
