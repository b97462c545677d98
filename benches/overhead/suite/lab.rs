//! Runs cases in turn, and checks that their spans or statistics arrived.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use example_support::{Result, simulator};

use super::case::{Case, Figures, SETTLING_TOKENS, SPANS_IN_A_STEP, VARIABLE, Work};
use super::receiver::Receiver;
use super::subjects::{ADOPTS_ONE_IN, QUEUE, Subject};

#[allow(dead_code, reason = "the benchmark makes one, and doctor the other")]
pub enum Drivers {
    /// Folders of libraries.
    Made { null: PathBuf, simulator: PathBuf },
    /// Whatever driver this process has, and CUDA's number for the GPU.
    Found(usize),
}

pub struct Lab {
    pub receiver: Receiver,
    pub is_brief: bool,
    pub drivers: Drivers,
}

#[derive(Clone, Copy)]
pub struct Trial {
    pub case: Case,
    /// The receiver's path; `None` exports nothing.
    pub export: Option<&'static str>,
}

impl Trial {
    pub fn new(subject: Subject, work: Work, count: u64) -> Self {
        let exports =
            !matches!(subject, Subject::Nothing | Subject::TracingTiming | Subject::Fastrace);
        Self {
            case: Case { subject, work, count, threads: 1, device: None },
            export: exports.then_some(""),
        }
    }

    pub fn to(self, export: Option<&'static str>) -> Self {
        Self { export, ..self }
    }

    pub fn on_threads(self, threads: usize) -> Self {
        Self { case: Case { threads, ..self.case }, ..self }
    }

    fn has_everything(&self, figures: &Figures) -> bool {
        let Case { subject, work, count, threads, .. } = self.case;
        let Figures { counted, lost, arrived, timed, .. } = *figures;
        let made = count * threads as u64;
        let expected = match (subject, work) {
            (Subject::Nothing, _) | (_, Work::DebugSpans | Work::Idle) => 0..=0,
            (Subject::OursBesideTrace { adopts: true }, _) => {
                made / 10 / ADOPTS_ONE_IN..=made / 10 / ADOPTS_ONE_IN + 1
            }
            (_, Work::Entries) => 0..=0,
            (_, Work::Overflow) => {
                return lost >= counted && counted == made + QUEUE as u64 * 3 / 2;
            }
            // What it loses is the figure.
            (Subject::Stock { queue }, _) if queue < QUEUE => 1..=made,
            (_, Work::Steps { .. }) => made * SPANS_IN_A_STEP..=made * SPANS_IN_A_STEP,
            (_, Work::Tokens { .. }) => made + SETTLING_TOKENS..=made + SETTLING_TOKENS,
            _ => made..=made,
        };
        let is_peer =
            matches!(subject, Subject::Stock { .. } | Subject::FloorBesideStock | Subject::Sdk);
        let is_timed = matches!(
            work,
            Work::GpuSpans | Work::DeliveredGpuSpans | Work::Steps { .. } | Work::Tokens { .. }
        ) && !is_peer;
        (is_peer || expected.contains(&counted))
            && (self.export.is_none()
                || expected.contains(&arrived) && (!is_timed || timed * 100 >= arrived * 99))
    }
}

impl Lab {
    pub fn new(drivers: Drivers, is_brief: bool) -> Result<Self> {
        Ok(Self { receiver: Receiver::start()?, is_brief, drivers })
    }

    /// How many to run, where a full run has `full`.
    pub fn rounds(&self, full: usize) -> usize {
        if self.is_brief { 1 } else { full }
    }

    /// Each round runs every trial once, so that the machine's moods touch all alike.
    pub fn interleave<const N: usize>(
        &self,
        rounds: usize,
        trials: [Trial; N],
    ) -> Result<Vec<[Figures; N]>> {
        let round = |number| {
            let mut figures = [Figures::default(); N];
            for at in (0..N).map(|turn| (turn + number) % N) {
                figures[at] = self.run(trials[at])?;
            }
            Ok(figures)
        };
        (0..self.rounds(rounds)).map(round).collect()
    }

    fn run(&self, mut trial: Trial) -> Result<Figures> {
        let mut command = Command::new(std::env::current_exe()?);
        for (name, _) in std::env::vars().filter(|(name, _)| {
            ["OTEL_", "TRACING_GPU_", "RUST_LOG"].iter().any(|p| name.starts_with(p))
        }) {
            command.env_remove(name);
        }
        let needs_a_device = matches!(
            trial.case.work,
            Work::Steps { .. } | Work::Tokens { .. } | Work::Flood { on_gpu: true } | Work::Idle
        );
        let (device, libraries) = match &self.drivers {
            Drivers::Found(ordinal) => (Some(*ordinal), None),
            Drivers::Made { simulator, .. } if needs_a_device => (Some(0), Some(simulator)),
            Drivers::Made { null, .. } => (None, Some(null)),
        };
        trial.case.device = device;
        if let Some(folder) = libraries {
            let event = if let Work::Tokens { event } = trial.case.work { event } else { 2 };
            command
                .env("LD_LIBRARY_PATH", simulator::library_path(folder)?)
                .env("CUDA_SIM", format!("record_ns={event}000"));
        }
        command.envs(
            trial.export.map(|path| ("OTEL_EXPORTER_OTLP_ENDPOINT", self.receiver.url(path))),
        );
        let output = command
            .env(VARIABLE, serde_json::to_string(&trial.case)?)
            .stdin(Stdio::null())
            .output()?;
        let failure = |what: String| {
            format!("{:?}: {what}\n{}", trial.case, String::from_utf8_lossy(&output.stderr))
        };
        let figures: Figures = serde_json::from_slice(&output.stdout)
            .map_err(|_| failure(output.status.to_string()))?;
        let arrived = self.receiver.take();
        let figures = Figures { arrived: arrived.work, timed: arrived.work_on_gpu, ..figures };
        if !trial.has_everything(&figures) {
            return Err(
                failure(format!("work was dropped: {}", serde_json::to_string(&figures)?)).into()
            );
        }
        Ok(figures)
    }
}
