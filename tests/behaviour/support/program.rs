//! Runs a test's program in a process of its own, with a receiver and a driver.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use example_support::simulator;

use super::received::Received;
use super::{Receiver, ms, scratch, sleep};

const CASE: &str = "TEST_PROGRAM_CASE";
const FINISHED: &str = "the test's program finished";
const HANG: Duration = Duration::from_secs(240);

/// Whether this process is one that `Program::run` started, and so should skip a costly set-up.
pub fn is_the_program() -> bool {
    std::env::var_os(CASE).is_some()
}

/// Ends the program as if it had been killed. An ordinary exit would deliver what is left, and so
/// hide that it had not arrived by itself.
pub fn end_abruptly() -> ! {
    println!("{FINISHED}");
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(0) }
}

pub struct Program {
    environment: Vec<(String, Option<String>)>,
    driver: Driver,
    receiver: Option<Receiver>,
    exports: bool,
    may_fail: bool,
    wrapper: &'static str,
    patience: Duration,
}

enum Driver {
    Simulated(Symbols),
    In(PathBuf),
}

#[derive(Clone, Copy)]
enum Symbols {
    All,
    NoPools,
    NoMemoryV2,
}

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    received: Received,
}

impl Deref for Outcome {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.received
    }
}

impl Outcome {
    /// What tracing-gpu said on the console.
    pub fn warnings(&self) -> Vec<&str> {
        self.stderr
            .lines()
            .filter_map(|line| Some(line.split_once("WARN tracing_gpu: ")?.1))
            .collect()
    }

    /// The JSON that the program printed after `label`.
    #[track_caller]
    pub fn printed<T: serde::de::DeserializeOwned>(&self, label: &str) -> T {
        let (_, json) = self.stdout.lines().find_map(|line| line.split_once(label)).unwrap();
        serde_json::from_str(json).unwrap()
    }

    #[track_caller]
    pub fn assert_one_warning(&self, part: &str) {
        assert!(matches!(self.warnings()[..], [only] if only.contains(part)), "{}", self.stderr);
    }
}

impl Program {
    /// On the simulator, exporting over HTTP to a receiver that accepts everything.
    pub fn new() -> Self {
        let driver = Driver::Simulated(Symbols::All);
        Self {
            environment: Vec::new(),
            driver,
            receiver: None,
            exports: true,
            may_fail: false,
            wrapper: "",
            patience: HANG,
        }
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.into(), Some(value.as_ref().to_str().unwrap().into())));
        self
    }

    pub fn unset(mut self, name: &str) -> Self {
        self.environment.push((name.into(), None));
        self
    }

    pub fn sim(self, settings: &str) -> Self {
        self.env("CUDA_SIM", settings)
    }

    pub fn protocol(self, protocol: &str) -> Self {
        self.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    }

    pub fn without_pools(self) -> Self {
        Self { driver: Driver::Simulated(Symbols::NoPools), ..self }
    }

    pub fn without_memory_v2(self) -> Self {
        Self { driver: Driver::Simulated(Symbols::NoMemoryV2), ..self }
    }

    pub fn driver_in(self, folder: &Path) -> Self {
        Self { driver: Driver::In(folder.into()), ..self }
    }

    /// Files that the loader refuses, which also hide any driver that this machine has.
    pub fn without_driver(self) -> Self {
        let folder = scratch();
        for name in simulator::LIBRARIES {
            fs::write(folder.join(name), "").unwrap();
        }
        self.driver_in(&folder)
    }

    pub fn receiver(self, receiver: Receiver) -> Self {
        Self { receiver: Some(receiver), ..self }
    }

    pub fn without_export(self) -> Self {
        Self { exports: false, ..self }
    }

    pub fn may_fail(self) -> Self {
        Self { may_fail: true, ..self }
    }

    /// Starts it through this command.
    pub fn under(self, wrapper: &'static str) -> Self {
        Self { wrapper, ..self }
    }

    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    pub fn run(self, body: impl FnOnce()) -> Outcome {
        self.run_case("", |_| body())
    }

    /// Starts this test again, in a process that runs `body` and exits. That process stops at the
    /// test's first call, so a test that makes several must give each the same `body`.
    pub fn run_case(self, case: &str, body: impl FnOnce(&str)) -> Outcome {
        if let Ok(case) = std::env::var(CASE) {
            // A shell's background job, and one under `nohup`, start with these ignored.
            for signal in [libc::SIGHUP, libc::SIGINT] {
                // SAFETY: the default action runs no code.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            body(&case);
            println!("{FINISHED}");
            std::process::exit(0);
        }
        let may_fail = self.may_fail;
        let test = std::thread::current().name().unwrap().to_owned();
        let arguments = [&test, "--exact", "--nocapture", "--include-ignored"];
        let outcome =
            self.env(CASE, case).run_binary(&std::env::current_exe().unwrap(), &arguments);
        assert!(may_fail || outcome.stdout.contains(FINISHED), "{test} did not run");
        outcome
    }

    pub fn run_binary(self, binary: &Path, arguments: &[&str]) -> Outcome {
        let mut words = self.wrapper.split_whitespace().map(OsStr::new).chain([binary.as_os_str()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        let ours = [
            "OTEL_",
            "TRACING_GPU_",
            "CUDA_SIM",
            "CUDA_VISIBLE",
            "CUDA_DEVICE_MAX",
            "LOCAL_RANK",
            "RUST_LOG",
            "RANK",
            "OMPI_COMM",
            "PMI_",
            "SLURM_",
        ];
        for proxy in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        for (name, _) in
            std::env::vars().filter(|(name, _)| ours.iter().any(|p| name.starts_with(p)))
        {
            command.env_remove(name);
        }
        command.env("LD_LIBRARY_PATH", simulator::library_path(self.driver.folder()).unwrap());
        let receiver = self.receiver.unwrap_or_else(Receiver::accepting);
        command.envs(self.exports.then(|| ("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url())));
        for (name, value) in &self.environment {
            match value {
                Some(value) => command.env(name, value.replace("{address}", &receiver.address())),
                None => command.env_remove(name),
            };
        }

        let (status, stdout, stderr) = finish(command.args(arguments), self.patience);
        print!("--- {:?}\n{stdout}{stderr}", self.environment);
        assert!(self.may_fail || status.success(), "the program ended with {status}");
        Outcome { status, stdout, stderr, received: receiver.take() }
    }
}

impl Driver {
    fn folder(&self) -> &Path {
        static BUILT: [OnceLock<PathBuf>; 3] = [const { OnceLock::new() }; 3];
        match *self {
            Self::Simulated(symbols) => {
                let only = [None, Some("memory-v2"), Some("pools")][symbols as usize];
                BUILT[symbols as usize].get_or_init(|| simulator::build(only).unwrap())
            }
            Self::In(ref folder) => folder,
        }
    }
}

fn finish(command: &mut Command, patience: Duration) -> (ExitStatus, String, String) {
    let folder = scratch();
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| folder.join(name));
    command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
    let (mut child, began) = (command.spawn().unwrap(), Instant::now());
    while child.try_wait().unwrap().is_none() {
        if began.elapsed() > patience {
            child.kill().unwrap();
        }
        sleep(ms(5));
    }
    let [stdout, stderr] = [stdout, stderr].map(|file| fs::read_to_string(file).unwrap());
    fs::remove_dir_all(folder).unwrap();
    (child.wait().unwrap(), stdout, stderr)
}
