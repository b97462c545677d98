//! What the program that started this process says about the job.

use crate::base::{Error, Notices, Rank, Setting};

pub struct Launcher {
    rank: &'static str,
    /// Of these two, the first that is set.
    local_rank: &'static [&'static str],
    world_size: &'static [&'static str],
    /// Each is the same on all ranks, and names this job among others.
    job: &'static [&'static str],
    /// Each is the same on all ranks, and changes when the job starts again.
    attempt: &'static [&'static str],
}

const SLURM_STEP: &str = "SLURM_STEP_ID";

/// Innermost first: under `srun torchrun`, Slurm counts the agents and torchrun the workers.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        local_rank: &["LOCAL_RANK"],
        world_size: &["WORLD_SIZE"],
        job: &["TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"],
        // Each node's agent counts its own restarts, so ranks can disagree on torchrun's count.
        attempt: &["SLURM_RESTART_COUNT", SLURM_STEP],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        world_size: &["OMPI_COMM_WORLD_SIZE"],
        // The first is random for each launch.
        job: &["OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE"],
        attempt: &[],
    },
    Launcher {
        rank: "PMI_RANK",
        local_rank: &["MPI_LOCALRANKID", "PMI_LOCAL_RANK", "SLURM_LOCALID"],
        world_size: &["PMI_SIZE"],
        job: &["PMI_JOBID", "SLURM_JOB_ID"],
        attempt: &["SLURM_RESTART_COUNT", SLURM_STEP],
    },
    Launcher {
        rank: "SLURM_PROCID",
        local_rank: &["SLURM_LOCALID"],
        world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        job: &["SLURM_JOB_ID"],
        attempt: &["SLURM_RESTART_COUNT", SLURM_STEP],
    },
];

/// The first of `names` that is set, with its number. Scripts write -1 for a process on its own.
fn number(names: &[&'static str]) -> Result<(&'static str, Option<u32>), Error> {
    for name in names {
        if let Some(setting) = Setting::read(name)?.filter(|setting| setting.value != "-1") {
            let remedy = "write a whole number from 0, or unset it";
            return Ok((name, Some(setting.value.parse().map_err(|_| setting.reject(remedy))?)));
        }
    }
    Ok(("", None))
}

impl Launcher {
    /// The first that gives this process a rank. Its variables are shared with other programs, so
    /// ones that make no sense are passed over with a warning.
    pub fn find(notices: &Notices) -> Option<(&'static Self, Rank)> {
        LAUNCHERS.iter().find_map(|launcher| {
            let rank = launcher.rank().inspect_err(|error| notices.ignore(error));
            Some((launcher, rank.ok()??))
        })
    }

    /// Only a rank makes one present: scripts often set `WORLD_SIZE` or `LOCAL_RANK` alone.
    fn rank(&self) -> Result<Option<Rank>, Error> {
        let (name, Some(rank)) = number(&[self.rank])? else { return Ok(None) };
        let (local_name, local_rank) = number(self.local_rank)?;
        let (size_name, world_size) = number(self.world_size)?;
        let has_peers = world_size.is_some_and(|size| size > 1);
        // `sbatch` gives its script task 0's number, and so everything that it starts without `srun`.
        let is_batch_script = (name, size_name) == ("SLURM_PROCID", "SLURM_NTASKS")
            && has_peers
            && Setting::value_of("SLURM_JOB_ID").is_some()
            && Setting::value_of(SLURM_STEP).is_none();
        let says_alone =
            !has_peers && Setting::value_of("LOCAL_RANK").is_some_and(|number| number == "-1");
        if rank == 0 && (is_batch_script || says_alone) {
            return Ok(None);
        }
        Rank { rank, local_rank, world_size }.checked([name, local_name, size_name]).map(Some)
    }

    /// Empty if it gives the job no name.
    pub fn job(&self) -> Vec<String> {
        // "none" is torchrun's default.
        self.job
            .iter()
            .filter_map(|name| Setting::value_of(name))
            .filter(|value| value != "none")
            .collect()
    }

    pub fn attempt(&self) -> Vec<String> {
        // A script that calls `srun` once for each node gives each node a step of its own.
        let is_one_step = self.rank != "RANK"
            || Setting::value_of("SLURM_STEP_NUM_NODES").is_none()
            || Setting::value_of("SLURM_STEP_NUM_NODES")
                == Setting::value_of("SLURM_JOB_NUM_NODES");
        let names = self.attempt.iter().filter(|&&name| name != SLURM_STEP || is_one_step);
        names.map(|name| Setting::value_of(name).unwrap_or_default()).collect()
    }
}
