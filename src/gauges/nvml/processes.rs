//! Whether another process had a part in a card's utilisation.
//!
//! NVML names the processes whose kernels ran. In a container it may name them by the host's ids,
//! and some cards name none. Its list of the processes that have a context then helps, but is slow.

use std::time::{Duration, Instant};

use nvml_wrapper::Device;

use crate::sys::nvml::busy_processes;

const LIST_EVERY: Duration = Duration::from_secs(10);

pub struct Processes {
    can_list: bool,
    /// This process's id as NVML has it, once the list has shown that.
    own_id: Option<u32>,
    list: Option<List>,
}

struct List {
    taken: Instant,
    memory_used: Option<f64>,
    has_only_us: bool,
}

impl Processes {
    pub fn new(can_list: bool) -> Self {
        Self { can_list, own_id: None, list: None }
    }

    /// Whether the card's work since this stamp may not all have been ours.
    pub fn may_have_others(
        &mut self,
        device: &Device<'_>,
        since: u64,
        has_context: bool,
        memory_used: Option<f64>,
    ) -> bool {
        let recent = self.list.as_ref().filter(|list| list.taken.elapsed() < LIST_EVERY);
        match busy_processes(device, since)[..] {
            [only] if only == self.own_id.unwrap_or_else(std::process::id) => false,
            [only] => {
                if self.own_id.is_none() && recent.is_none() {
                    self.take_list(device, has_context, memory_used);
                }
                self.own_id != Some(only)
            }
            [] => {
                // A context takes memory, so no process has come or gone while that is unchanged.
                if recent
                    .is_none_or(|list| memory_used.is_none() || list.memory_used != memory_used)
                {
                    // One that has just gone may have worked in these samples.
                    let had_others = self.list.as_ref().is_some_and(|list| !list.has_only_us);
                    self.take_list(device, has_context, memory_used);
                    if had_others {
                        return true;
                    }
                }
                self.list.as_ref().is_none_or(|list| !list.has_only_us)
            }
            _ => true,
        }
    }

    fn take_list(&mut self, device: &Device<'_>, has_context: bool, memory_used: Option<f64>) {
        let listed = self.can_list.then(|| device.running_compute_processes().ok()).flatten();
        let ids: Vec<u32> = listed.iter().flatten().map(|process| process.pid).collect();
        if ids.contains(&std::process::id()) {
            self.own_id = Some(std::process::id());
        } else if let [only] = ids[..]
            && has_context
            && !device.mps_running_compute_processes().is_ok_and(|clients| !clients.is_empty())
        {
            // The one process with a context is this one, unless it is a server for many.
            self.own_id = Some(only);
        }
        let has_only_us = self.own_id.is_some_and(|own| ids == [own]);
        self.list = Some(List { taken: Instant::now(), memory_used, has_only_us });
    }
}
