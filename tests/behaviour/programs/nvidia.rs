//! Against NVIDIA's own binaries, which need no GPU. `.ci/run` installs them.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::examples::assert_survivable;
use crate::support::*;

fn installed(file: &str) -> PathBuf {
    let prefix = std::env::var_os("NVIDIA_PREFIX").expect("NVIDIA_PREFIX, as .ci/run sets it");
    let path = Path::new(&prefix).join(file);
    assert!(path.exists(), "{} is missing", path.display());
    path
}

#[test]
#[ignore = "needs NVIDIA's stubs; .ci/run runs it"]
fn the_toolkits_stubs_are_survivable() {
    let (stubs, folder) = (installed("targets/x86_64-linux/lib/stubs"), scratch());
    for (stub, name) in [
        ("libcuda.so", "libcuda.so"),
        ("libcuda.so", "libcuda.so.1"),
        ("libnvidia-ml.so", "libnvidia-ml.so.1"),
    ] {
        symlink(stubs.join(stub), folder.join(name)).unwrap();
    }
    assert_survivable(|| Program::new().driver_in(&folder), "toolkit's stub", "toolkit's stub");
}

#[test]
#[ignore = "needs NVIDIA's user-space driver; .ci/run runs it"]
fn the_real_driver_with_no_device_is_survivable() {
    let program =
        || Program::new().driver_in(&installed("cuda-compat")).env("CUDA_VISIBLE_DEVICES", "");
    assert_survivable(program, "it has no device", "sees no device");
}

/// The words of `file` that follow `before` and are spelled like a function of `library`.
fn symbols(file: &Path, before: &str, library: &str) -> Vec<String> {
    let text = std::fs::read_to_string(file).unwrap();
    let words = text.split(before).skip(1).filter_map(|rest| rest.split(['"', '(', ' ']).next());
    let is_symbol = |word: &&str| {
        word.strip_prefix(library).is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    words.filter(is_symbol).map(String::from).collect()
}

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let entries =
        std::fs::read_dir(repository().join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let within = |path: PathBuf| match path.is_dir() {
        true => files(path.to_str().unwrap(), extension),
        false => Vec::from_iter(path.extension().is_some_and(|e| e == extension).then_some(path)),
    };
    entries.flat_map(within).collect()
}

#[test]
#[ignore = "needs NVIDIA's user-space driver; .ci/run runs it"]
fn every_symbol_that_we_name_or_simulate_is_nvidias() {
    let table = repository().join("device/src/cuda/driver.rs");
    let simulated = |library| {
        files("tests/sim/src", "rs")
            .into_iter()
            .flat_map(move |f| symbols(&f, "\"C\" fn ", library))
    };
    let groups = [
        (
            "cuda-compat/libcuda.so.1",
            [symbols(&table, "= \"", "cu"), symbols(&table, "| \"", "cu")].concat(),
            23,
        ),
        ("cuda-compat/libcuda.so.1", simulated("cu").collect(), 50),
        ("targets/x86_64-linux/lib/stubs/libnvidia-ml.so", simulated("nvml").collect(), 30),
    ];
    for (library, names, at_least) in groups {
        assert!(names.len() >= at_least, "only {names:?} were found");
        // SAFETY: these libraries' initialisers have no preconditions, and nothing is called.
        unsafe {
            let library =
                Box::leak(Box::new(libloading::Library::new(installed(library)).unwrap()));
            names.iter().for_each(|name| assert!(library.get::<fn()>(name).is_ok(), "{name}"));
        }
    }
}

#[test]
#[ignore = "needs ptxas; .ci/run runs it"]
fn ptxas_assembles_every_kernel() {
    let (sources, output) = (files("examples", "ptx"), scratch().join("cubin"));
    assert!(sources.len() >= 2);
    for source in sources {
        for architecture in ["sm_75", "sm_90", "sm_120"] {
            let mut ptxas = Command::new(installed("bin/ptxas"));
            ptxas
                .args(["--warning-as-error", "-arch", architecture, "-o"])
                .arg(&output)
                .arg(&source);
            assert!(ptxas.status().unwrap().success(), "{} for {architecture}", source.display());
        }
    }
}
