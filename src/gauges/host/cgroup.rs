//! The memory limit of this process's cgroup, of either version.
//!
//! sysinfo follows a process to its cgroup only in releases that need a newer Rust than we do.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// In bytes.
pub struct CgroupMemory {
    pub limit: u64,
    pub used: u64,
}

/// That of whichever cgroup has the tightest limit, from the process's own up to the mounted root.
pub fn memory() -> Option<CgroupMemory> {
    let groups = read_to_string("/proc/self/cgroup").ok()?;
    let mounts = read_to_string("/proc/self/mountinfo").ok()?;
    let (mount_point, own, files) = locate(&groups, &mounts)?;
    let read = |folder: &Path| {
        let number = |name| read_to_string(folder.join(name)).ok()?.trim().parse().ok();
        Some(CgroupMemory { limit: number(files[0])?, used: number(files[1])? })
    };
    let folders = own.ancestors().take_while(|folder| folder.starts_with(mount_point));
    folders.filter_map(read).min_by_key(|cgroup| cgroup.limit)
}

/// The mount point, the process's folder in it, and the names of the files of limit and use.
fn locate<'a>(groups: &str, mounts: &'a str) -> Option<(&'a str, PathBuf, [&'static str; 2])> {
    let lists_memory = |list: &str| list.split(',').any(|item| item == "memory");
    // A line is `ID:CONTROLLERS:PATH`. On a machine with both versions, the first has the controller.
    let groups = || groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let of_v1 = groups().find(|(controllers, _)| lists_memory(controllers));
    let (_, group) = of_v1.or_else(|| groups().find(|(controllers, _)| controllers.is_empty()))?;
    let (root, mount_point) = mounts.lines().find_map(|line| {
        let (mount, system) = line.split_once(" - ")?;
        let (mut mount, mut system) = (mount.split(' ').skip(3), system.split(' '));
        let is_wanted = match system.next()? {
            "cgroup" => of_v1.is_some() && lists_memory(system.nth(1)?),
            kind => of_v1.is_none() && kind == "cgroup2",
        };
        mount.next().zip(mount.next()).filter(|_| is_wanted)
    })?;
    // A container may have only its own part of the tree mounted, under a path of the host's.
    let below_root = Path::new(group).strip_prefix(root).unwrap_or(Path::new(""));
    let files = match of_v1 {
        Some(_) => ["memory.limit_in_bytes", "memory.usage_in_bytes"],
        None => ["memory.max", "memory.current"],
    };
    Some((mount_point, Path::new(mount_point).join(below_root), files))
}

#[test]
fn the_folder_is_found_on_a_host_in_a_container_and_with_both_versions_mounted() {
    let v2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";
    let both = "31 25 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
                32 25 0:28 /docker/1f /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n\
                33 25 0:29 /docker/1f /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
    for (groups, mounts, folder) in [
        ("0::/slurm/job_7\n", v2, Some("/sys/fs/cgroup/slurm/job_7")),
        ("0::/\n", v2, Some("/sys/fs/cgroup")),
        ("5:cpu:/docker/1f\n4:memory:/docker/1f\n0::/a\n", both, Some("/sys/fs/cgroup/memory")),
        ("4:memory:/a\n", v2, None),
    ] {
        assert_eq!(locate(groups, mounts).map(|found| found.1), folder.map(PathBuf::from));
    }
}
