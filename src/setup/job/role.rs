//! What this process does for its job, given its rank.

use super::launcher::Launcher;
use crate::base::{Error, Notices, Rank, Ranks, Setting};
use crate::export::sampler::Sampling;
use crate::export::{ExportOptions, ExportedSpans};
use crate::step::SharedSteps;

#[derive(Debug, Default)]
pub struct Options {
    pub rank: Option<Rank>,
    pub span_ranks: Option<Ranks>,
    pub log_ranks: Option<Ranks>,
    pub shares_steps: Option<bool>,
    pub run_id: Option<String>,
}

pub struct Role {
    pub rank: Option<Rank>,
    pub spans: ExportedSpans,
    pub logs: bool,
    pub shared_steps: Option<SharedSteps>,
}

/// The chosen ranks, and whether `rank` is among them.
fn choose(
    rank: Rank,
    (option, given): (&str, &Option<Ranks>),
    variable: &str,
    default: Ranks,
) -> Result<(Ranks, bool), Error> {
    let (name, value, ranks) = match (given, Setting::read(variable)?) {
        (Some(ranks), _) => (option, format!("{ranks:?}"), ranks.clone()),
        (None, Some(setting)) => (variable, setting.value.clone(), Ranks::parse(&setting)?),
        (None, None) => (variable, String::new(), default),
    };
    let is_included = ranks.include(rank).map_err(|remedy| Error::setting(name, value, remedy))?;
    Ok((ranks, is_included))
}

impl Role {
    pub fn new(
        options: &Options,
        export: &ExportOptions,
        notices: &Notices,
    ) -> Result<Self, Error> {
        // What the builder is told makes the launcher's numbers unimportant, and its mistakes too.
        let unheard = Notices::default();
        let launched = Launcher::find(if options.rank.is_some() { &unheard } else { notices });
        let names = ["Builder::rank", "Builder::rank's local_rank", "world_size"];
        let rank = options.rank.map(|rank| rank.checked(names)).transpose()?;
        let (launcher, rank) =
            (launched.map(|found| found.0), rank.or(launched.map(|found| found.1)));
        let place = rank.unwrap_or(Rank::ALONE);
        let option = ("Builder::span_ranks", &options.span_ranks);
        let (exporters, exports) = choose(place, option, "TRACING_GPU_SPAN_RANKS", Ranks::All)?;
        let option = ("Builder::log_ranks", &options.log_ranks);
        let (_, logs) = choose(place, option, "TRACING_GPU_LOG_RANKS", Ranks::Zero)?;
        let shared_steps = shared_steps(options, launcher, rank.is_some(), export, notices)?;
        let spans = match exports {
            false => ExportedSpans::None,
            true if shared_steps.is_some() && exporters.lowest() == Some(place.rank) => {
                ExportedSpans::WithStepRoots
            }
            true => ExportedSpans::Own,
        };
        Ok(Self { rank, spans, logs, shared_steps })
    }
}

fn shared_steps(
    options: &Options,
    launcher: Option<&Launcher>,
    is_in_a_job: bool,
    export: &ExportOptions,
    notices: &Notices,
) -> Result<Option<SharedSteps>, Error> {
    let is_wanted =
        Setting::unless_chosen(options.shares_steps, "TRACING_GPU_SHARED_STEPS", |s| s.switch())?;
    // A program that asks for this must still run on its own, with ordinary steps.
    if is_wanted != Some(true) || !is_in_a_job {
        return Ok(None);
    }
    let own = options.run_id.clone().filter(|id| !id.is_empty());
    let mut run = Vec::from_iter(own.or(Setting::read("TRACING_GPU_RUN_ID")?.map(|id| id.value)));
    run.extend(launcher.map(Launcher::job).unwrap_or_default());
    if run.is_empty() {
        let remedy = "shared steps need it, since no launcher names this job; give all ranks the \
                      same value, and a new one for each launch";
        return Err(Error::setting("TRACING_GPU_RUN_ID", "", remedy));
    }
    run.extend(launcher.map(Launcher::attempt).unwrap_or_default());
    Ok(Some(SharedSteps::new(&run, Box::new(Sampling::new(export, notices)))))
}
