//! A variable that looks like one of ours and is not would be ignored without a word.

use crate::base::Notices;

const PREFIX: &str = "TRACING_GPU_";
const KNOWN: [&str; 10] = [
    "FILTER",
    "LOG_RANKS",
    "NVML",
    "RUN_ID",
    "SHARED_STEPS",
    "SPAN_RANKS",
    "STALL_AFTER",
    "TIMELINE",
    "TIMELINE_LIMIT",
    "TIME_ONE_IN",
];

pub fn warn_of_unknown_variables(notices: &Notices) {
    let known = KNOWN.map(|suffix| format!("{PREFIX}{suffix}"));
    let mistake = |name: String| {
        let upper = name.trim().to_uppercase();
        let nearest = known.iter().min_by_key(|known| strsim::levenshtein(known, &upper))?;
        let is_ours = upper.starts_with(PREFIX) || strsim::levenshtein(nearest, &upper) <= 2;
        (is_ours && !known.contains(&name)).then(|| format!("{name:?} (did you mean {nearest}?)"))
    };
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let mistakes: Vec<_> = names.filter_map(mistake).collect();
    if !mistakes.is_empty() {
        notices.once(
            "settings",
            "spelling",
            format_args!("no such setting: {}", mistakes.join(", ")),
        );
    }
}
