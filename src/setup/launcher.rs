//! What the program that started this process says about the job.

use crate::base::{Error, Rank, Setting};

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
        attempt: &["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT", SLURM_STEP],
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

fn value(name: &str) -> Result<Option<String>, Error> {
    Ok(Setting::read(name)?.map(|setting| setting.value))
}

/// The first of `names` that is set, with its number.
fn number(names: &[&'static str]) -> Result<(&'static str, Option<u32>), Error> {
    for name in names {
        if let Some(setting) = Setting::read(name)? {
            let remedy = "write a whole number from 0, or unset it";
            return Ok((name, Some(setting.value.parse().map_err(|_| setting.reject(remedy))?)));
        }
    }
    Ok(("", None))
}

impl Launcher {
    /// Only a rank makes one present: scripts often set `WORLD_SIZE` or `LOCAL_RANK=-1` alone.
    pub fn find() -> Result<Option<&'static Self>, Error> {
        for launcher in &LAUNCHERS {
            if value(launcher.rank)?.is_some() {
                return Ok(Some(launcher));
            }
        }
        Ok(None)
    }

    pub fn rank(&self) -> Result<Rank, Error> {
        let (name, rank) = number(&[self.rank])?;
        let (local_name, local_rank) = number(self.local_rank)?;
        let (size_name, world_size) = number(self.world_size)?;
        Rank { rank: rank.unwrap_or(0), local_rank, world_size }
            .checked([name, local_name, size_name])
    }

    /// Empty if it gives the job no name.
    pub fn job(&self) -> Result<Vec<String>, Error> {
        let values = self.job.iter().filter_map(|name| value(name).transpose());
        // torchrun's default.
        values.filter(|value| !value.as_ref().is_ok_and(|value| value == "none")).collect()
    }

    pub fn attempt(&self) -> Result<Vec<String>, Error> {
        // A script that calls `srun` once for each node gives each node a step of its own.
        let is_one_step = self.rank != "RANK"
            || value("SLURM_STEP_NUM_NODES")?.is_none()
            || value("SLURM_STEP_NUM_NODES")? == value("SLURM_JOB_NUM_NODES")?;
        let names = self.attempt.iter().filter(|&&name| name != SLURM_STEP || is_one_step);
        names.map(|name| Ok(value(name)?.unwrap_or_default())).collect()
    }
}
