//! Builds the simulated driver, and starts programs on it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;

/// The files that stand in for the driver and NVML.
pub const LIBRARIES: [&str; 3] = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"];
const RESTARTED: &str = "CUDA_SIM_LOADED";

/// Cargo's target folder, if this program is still in it.
fn target_folder() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let found = program.ancestors().find(|folder| folder.join("CACHEDIR.TAG").exists());
    Ok(found
        .map_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target"), Path::to_owned))
}

/// Builds it, with all its symbols or with only the features named, and returns the folder of its
/// libraries.
pub fn build(only: Option<&str>) -> Result<PathBuf> {
    if !cfg!(target_os = "linux") {
        return Err("the simulated driver runs only on Linux".into());
    }
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/sim/Cargo.toml");
    if !manifest.exists() {
        return Err(format!("the simulator's source is not at {}", manifest.display()).into());
    }
    let folder =
        target_folder()?.join(only.map_or("simulator".into(), |only| format!("simulator-{only}")));
    let status = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
        .args(["build", "--release", "--quiet"])
        .args(only.into_iter().flat_map(|only| ["--no-default-features", "--features", only]))
        .arg("--manifest-path")
        .arg(manifest)
        .arg("--target-dir")
        .arg(&folder)
        .status()
        .map_err(|error| format!("cargo, which builds the simulator, could not be run: {error}"))?;
    if !status.success() {
        return Err("the simulator did not build".into());
    }
    // Links and not copies, so that CUDA and NVML are one library with one state.
    #[cfg(unix)]
    for link in LIBRARIES.map(|name| folder.join(name)) {
        let made = std::os::unix::fs::symlink("release/libcuda_sim.so", &link);
        made.or_else(|error| if link.exists() { Ok(()) } else { Err(error) })?;
    }
    Ok(folder)
}

/// A value for `LD_LIBRARY_PATH` under which the libraries in `folder` are found first.
pub fn library_path(folder: &Path) -> Result<OsString> {
    let rest = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let rest = env::split_paths(&rest).filter(|path| !path.as_os_str().is_empty());
    Ok(env::join_paths([folder.to_owned()].into_iter().chain(rest))?)
}

/// Restarts this program on the simulator, unless that has been done: the loader reads its
/// search path only at start-up.
pub fn load() -> Result {
    if env::var_os(RESTARTED).is_some() {
        return Ok(());
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(RESTARTED, "1").env_remove("CUDA_VISIBLE_DEVICES");
    command.env("LD_LIBRARY_PATH", library_path(&build(None)?)?);
    #[cfg(unix)]
    return Err(std::os::unix::process::CommandExt::exec(&mut command).into());
    #[cfg(not(unix))]
    unreachable!("the simulator builds only on Linux");
}
