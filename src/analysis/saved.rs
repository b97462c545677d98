//! The state file. Every release must go on reading every version; `save_state` has the format.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator};
use serde::{Deserialize, Serialize};

use super::layers::LayerTotals;
use super::names::MAX_NAMES;
use super::samples::Samples;
use super::size_check::oversized_part;
use super::totals::{LeftOut, TimerTotals, Totals};
use crate::base::{Rank, printable};

const FORMAT: &str = "tracing-gpu-state";
const VERSION: u64 = 7;
/// 500 timers with every bucket in use take less than half of this.
const MAX_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct State {
    format: String,
    version: u64,
    /// Tells the process that saved it from any other.
    pub run: String,
    pub host_name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<Rank>,
    pub totals: Totals,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed: Option<Resumed>,
}

/// What a rank that has loaded a state adds to its own. Jobs often checkpoint on rank 0 alone, and
/// then every rank's totals begin with that rank's.
#[derive(Serialize, Deserialize)]
pub struct Resumed {
    /// Whether the totals include another rank's, from this resumption or an earlier one.
    pub has_foreign_totals: bool,
    /// The part of the totals that this process has measured itself.
    pub own_totals: Totals,
}

/// What every version starts with.
#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

pub fn random_id() -> String {
    RandomIdGenerator::default().new_span_id().to_string()
}

fn invalid(cause: impl Into<String>) -> io::Error {
    // A parser's message may quote the file.
    io::Error::new(ErrorKind::InvalidData, printable(&cause.into()))
}

fn too_large() -> io::Error {
    invalid(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20))
}

impl State {
    pub fn new(run: String, host_name: String, rank: Option<Rank>, totals: Totals) -> Self {
        Self {
            format: FORMAT.into(),
            version: VERSION,
            run,
            host_name,
            rank,
            totals,
            resumed: None,
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        // It fails only for a map whose keys are not text.
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// Whatever stops it, `path` holds the old state or the new one, whole.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let mut json = self.to_json();
        json.push(b'\n');
        if json.len() as u64 > MAX_BYTES {
            return Err(too_large());
        }
        // Renaming would replace a link, and not the file that it leads to.
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let existing = fs::metadata(&path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let draft = path.with_file_name(format!(".{FORMAT}-{}", random_id()));
        let mut file = File::create_new(&draft)?;
        if let Some(existing) = existing {
            // Some network file systems have no permissions to set.
            _ = file.set_permissions(existing.permissions());
        }
        let written = file.write_all(&json).and_then(|()| file.sync_all());
        drop(file);
        written
            .and_then(|()| fs::rename(&draft, &path))
            .inspect_err(|_| _ = fs::remove_file(&draft))
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Self::decode(&file, file.metadata()?.len())
    }

    pub fn from_bytes(bytes: &[u8]) -> io::Result<Self> {
        Self::decode(bytes, bytes.len() as u64)
    }

    /// Windows PowerShell rewrites as UTF-16 whatever is piped through it, and editors add a BOM.
    fn decode(source: impl Read, expected_bytes: u64) -> io::Result<Self> {
        let mut source = source.take(MAX_BYTES + 1);
        let mut json = Vec::with_capacity(expected_bytes.min(MAX_BYTES) as usize + 1);
        // UTF-8 passes through as it is. Replacing its bad bytes would hide the damage from the
        // parser, and take three times the memory for a large file that is not text.
        DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(&mut source)
            .read_to_end(&mut json)?;
        if source.limit() == 0 {
            return Err(too_large());
        }
        Self::parse(&json)
    }

    fn parse(json: &[u8]) -> io::Result<Self> {
        if let Some(error) = oversized_part(json) {
            let damaged = || format!("it is damaged: it has {error}");
            return Err(invalid(if names_us(json) { damaged() } else { FOREIGN.into() }));
        }
        // Checking all of it for UTF-8 at once is quicker than checking each key.
        let state = str::from_utf8(json)
            .map_or_else(|_| serde_json::from_slice(json), serde_json::from_str::<Self>);
        let mut state = state.map_err(|error| diagnose(json, &error))?;
        check_header(Some(&state.format), Some(state.version))?;
        check_totals(&state.totals)?;
        state.resumed.iter().try_for_each(|resumed| check_totals(&resumed.own_totals))?;
        let own = state.resumed.as_mut().map(|resumed| &mut resumed.own_totals);
        for totals in own.into_iter().chain([&mut state.totals]) {
            if state.version < 6 {
                totals.timers.values_mut().for_each(count_left_out);
            }
            if state.version < 7 {
                estimate_warm_up(totals);
            }
        }
        Ok(state)
    }
}

/// Before version 6, a sampled timer had only its rate.
fn count_left_out(timer: &mut TimerTotals) {
    if let Some((one_in, host)) = timer.sampled_one_in.zip(timer.host.distribution()) {
        let count = host.count.saturating_mul(one_in.saturating_sub(1));
        let held = timer.gpu.distribution().map_or(0.0, |gpu| (gpu.total - timer.surplus).max(0.0));
        let (weight, host) = (host.count as f64, host.total);
        timer.left_out = LeftOut { count, weight, host, gpu: held, delay: 0.0 };
    }
}

/// Before version 7, timers did not keep their warm-up apart. Their longest spans stand in for it, in
/// proportion to its steps.
fn estimate_warm_up(Totals { work, timers, .. }: &mut Totals) {
    work.warm_up_steps = work.steps.saturating_sub(work.after_warm_up.steps);
    let fraction = work.warm_up_steps as f64 / work.steps.max(1) as f64;
    let longest = |all: &Samples| all.largest((all.count() as f64 * fraction).round() as u64);
    for timer in timers.values_mut() {
        (timer.warm_up_host, timer.warm_up_gpu) = (longest(&timer.host), longest(&timer.gpu));
    }
}

fn check_totals(
    Totals { run_time, work, timers, devices, verdict, layers, stretches, .. }: &Totals,
) -> io::Result<()> {
    let sums = timers.values().flat_map(|timer| {
        let LeftOut { weight, host, gpu, .. } = timer.left_out;
        [timer.surplus, timer.host_self.total, timer.gpu_self.total, weight, host, gpu]
    });
    let mut times =
        [*run_time, work.after_warm_up.seconds].into_iter().chain(sums).chain(stretches.seconds());
    let of_timers = timers.values().flat_map(|timer| timer.devices.values());
    let mut on_cards = devices.values().map(|device| &device.time).chain(of_timers);
    if times.any(|time| !(0.0..1e100).contains(&time)) || on_cards.any(|time| !time.is_sound()) {
        return Err(invalid("it is damaged: a time is out of range"));
    }
    let has_too_long_a_warm_up = |timer: &TimerTotals| {
        timer.warm_up_host.count() > timer.host.count()
            || timer.warm_up_gpu.count() > timer.gpu.count()
    };
    if timers.values().any(has_too_long_a_warm_up) {
        return Err(invalid("it is damaged: a timer has more spans in its warm-up than in all"));
    }
    if !LayerTotals::are_sound(layers) {
        return Err(invalid("it is damaged: its layers are too many, or have a time out of range"));
    }
    if !verdict.is_sound() {
        return Err(invalid("it is damaged: the verdict's times do not add up"));
    }
    if timers.len().max(verdict.timers.len()) > MAX_NAMES + 1 {
        return Err(invalid(format!("it is damaged: it has more than {MAX_NAMES} timers")));
    }
    Ok(())
}

const FOREIGN: &str = "it is not a state file of tracing-gpu";

fn check_header(format: Option<&str>, version: Option<u64>) -> io::Result<()> {
    match (format, version) {
        (Some(FORMAT), Some(1..=VERSION)) => Ok(()),
        (Some(FORMAT), Some(newer)) if newer > VERSION => Err(invalid(format!(
            "it has format version {newer}, which is newer than this release's {VERSION}; \
             upgrade tracing-gpu"
        ))),
        (Some(FORMAT), _) => Err(invalid("it is damaged: it has no valid version")),
        _ => Err(invalid(FOREIGN)),
    }
}

fn names_us(json: &[u8]) -> bool {
    json.windows(FORMAT.len()).any(|window| window == FORMAT.as_bytes())
}

/// A newer or foreign file fails at whichever field differs first, which is not the cause.
fn diagnose(json: &[u8], error: &serde_json::Error) -> io::Error {
    match serde_json::from_slice::<Header>(json) {
        _ if json.trim_ascii().is_empty() => invalid("it is empty"),
        Ok(Header { format, version }) => {
            let header = check_header(format.as_deref(), version);
            header.err().unwrap_or_else(|| invalid(format!("it is damaged: {error}")))
        }
        Err(_) if ends_early(json) => {
            invalid(format!("it is truncated after {} bytes", json.len()))
        }
        Err(error) if names_us(json) => invalid(format!("it is damaged: {error}")),
        Err(_) => invalid(FOREIGN),
    }
}

/// The added digit completes a number that was cut after its sign, point or `e`.
fn ends_early(json: &[u8]) -> bool {
    // UTF-16 that was cut inside a character ends in this one.
    let json = json.strip_suffix("\u{fffd}".as_bytes()).unwrap_or(json);
    [json, &[json, b"0"].concat()]
        .iter()
        .any(|json| serde_json::from_slice::<Header>(json).is_err_and(|error| error.is_eof()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_text_is_refused_by_its_cause_in_any_encoding() {
        let json = State::new(String::new(), "hôte".into(), None, Totals::default()).to_json();
        let text = format!("\u{feff}{}", str::from_utf8(&json).unwrap());
        let cause = |bytes: &[u8]| State::from_bytes(bytes).err().unwrap().to_string();
        let utf16 = |unit: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(unit));
        for whole in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(State::from_bytes(&whole).unwrap().host_name, "hôte");
            for length in 4..whole.len() {
                assert!(cause(&whole[..length]).contains("truncated"), "{length}");
            }
        }
        for mut damaged in [json.clone(), text.into_bytes()] {
            *damaged.iter_mut().rfind(|byte| !byte.is_ascii()).unwrap() = 0xff;
            assert!(cause(&damaged).contains("damaged"));
        }
    }

    #[test]
    fn the_largest_state_that_can_be_saved_is_not_too_large() {
        let (mut timer, mut totals) = (TimerTotals::default(), Totals::default());
        for seconds in [1.001e-9, 1e9] {
            timer.host.add(seconds);
            timer.gpu.add(seconds);
        }
        (timer.warm_up_host, timer.warm_up_gpu) = (timer.host.clone(), timer.gpu.clone());
        totals.timers.extend((0..=MAX_NAMES).map(|name| (name.to_string(), timer.clone())));
        let json = State::new(String::new(), String::new(), None, totals).to_json();
        assert!(json.len() > 4_000_000);
        assert_eq!(State::parse(&json).unwrap().totals.timers.len(), MAX_NAMES + 1);
    }
}
