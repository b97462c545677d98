//! Where the timeline is written, so that no process fails for another's file or overwrites it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, io, process};

use crate::base::Setting;

/// The path that the variable gives, unless it turns the timeline off.
pub fn from_setting(setting: &Setting) -> Option<PathBuf> {
    let name = if setting.is_on() { "timeline.json" } else { &setting.value };
    (!setting.is_off()).then(|| name.into())
}

/// Fills in `~`, `{pid}` and `{rank}`. If that leaves a name that all ranks of a job would share,
/// each but the first adds its number.
pub fn for_this_process(given: &Path, rank: u32) -> io::Result<PathBuf> {
    let text = given.to_string_lossy();
    let has_placeholder = text.contains("{pid}") || text.contains("{rank}");
    let path = match has_placeholder {
        true => {
            let text = text.replace("{pid}", &process::id().to_string());
            in_home(Path::new(&text.replace("{rank}", &rank.to_string())))?
        }
        false => in_home(given)?,
    };
    let is_own = rank == 0 || has_placeholder || names_rank(&text, rank);
    Ok(if is_own { path } else { tagged(&path, &format!("rank{rank}")) })
}

/// As in `rank3` or `rank_03`. A bare number may be the model's, as in `gpt2.json`.
fn names_rank(path: &str, rank: u32) -> bool {
    path.split("rank").skip(1).any(|after| {
        let mut numbers = after.trim_start_matches(['-', '_']).split(|c: char| !c.is_ascii_digit());
        numbers.next().is_some_and(|number| number.parse() == Ok(rank))
    })
}

/// Only a shell expands `~`, and not in a `.env` file or between quotes.
fn in_home(path: &Path) -> io::Result<PathBuf> {
    if !path.as_os_str().as_encoded_bytes().starts_with(b"~") {
        return Ok(path.into());
    }
    let expanded = env::home_dir().zip(path.strip_prefix("~").ok()).map(|(home, p)| home.join(p));
    expanded.ok_or_else(|| io::Error::other("that home folder is unknown; write the whole path"))
}

/// `timeline.json` with the tag `rank1` is `timeline.rank1.json`.
pub fn tagged(path: &Path, tag: &str) -> PathBuf {
    let mut extension = OsString::from(tag);
    if let Some(own) = path.extension() {
        extension.extend([".".as_ref(), own]);
    }
    path.with_extension(extension)
}

#[test]
fn ranks_share_no_name_and_keep_one_that_is_their_own() {
    for (given, rank, expected) in [
        ("out/t.json", 0, "out/t.json"),
        ("out/t.json", 3, "out/t.rank3.json"),
        ("run.1/t", 1, "run.1/t.rank1"),
        ("{rank}/t.json", 3, "3/t.json"),
        ("rank_003/t.json", 3, "rank_003/t.json"),
        ("t-rank13.json", 3, "t-rank13.rank3.json"),
        ("gpt2.json", 2, "gpt2.rank2.json"),
    ] {
        assert_eq!(for_this_process(Path::new(given), rank).unwrap(), Path::new(expected));
    }
}
