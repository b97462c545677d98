//! The layout that CONTRIBUTING.md describes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// That of a file, or of all files in a folder, without the comments.
fn code_of(path: &Path) -> String {
    if path.is_dir() {
        return entries(path).iter().map(|inside| code_of(inside)).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    source.lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The first name of each path that starts with `root`, alone or in the braces of a `use`.
fn names_after(root: &str, code: &str) -> BTreeSet<String> {
    let first_name = |path: &str| {
        path.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let names = |path: &str| match path.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(first_name).collect(),
        None => vec![first_name(path)],
    };
    code.split(root).skip(1).flat_map(names).collect()
}

/// What each module of `folder` imports. The folder's own `mod.rs` or `lib.rs` stands above them all.
fn imports_in(folder: &str) -> BTreeMap<String, BTreeSet<String>> {
    let inside_crate = folder.rsplit_once("src").unwrap().1.replace('/', "::");
    let imports = |path: PathBuf| {
        let code = code_of(&path);
        let mut names = names_after(&format!("crate{inside_crate}::"), &code);
        names.extend(path.is_file().then(|| names_after("super::", &code)).into_iter().flatten());
        (path.file_stem().unwrap().to_str().unwrap().to_owned(), names)
    };
    let all = entries(&repository().join(folder)).into_iter().map(imports);
    all.filter(|(name, _)| name != "mod" && name != "lib").collect()
}

/// The modules that are in a circle, or import one that is.
fn in_circles(mut modules: BTreeMap<String, BTreeSet<String>>) -> Vec<String> {
    let is_leaf = |name: &String, all: &BTreeMap<String, BTreeSet<String>>| {
        all[name].iter().all(|other| other == name || !all.contains_key(other))
    };
    while let Some(leaf) = modules.keys().find(|name| is_leaf(name, &modules)).cloned() {
        modules.remove(&leaf);
    }
    modules.into_keys().collect()
}

#[test]
fn imports_run_one_way() {
    for (folder, lowest, highest) in [
        ("src", "base", "setup"),
        ("src/layer", "sampler", "processor"),
        ("src/aggregator", "entries", "round"),
        ("device/src", "fault", "stream"),
        ("device/src/poller", "anchors", "pollers"),
    ] {
        let mut modules = imports_in(folder);
        assert_eq!(in_circles(modules.clone()), [""; 0], "{folder}");
        modules.get_mut(lowest).unwrap().insert(highest.into());
        assert!(
            in_circles(modules).contains(&lowest.to_owned()),
            "a circle in {folder} goes unseen"
        );
    }
}

#[test]
fn no_folder_has_more_than_sixteen_files() {
    let mut folders = Vec::from(
        ["src", "device", "tests", "examples", "benches", "docs"]
            .map(|name| repository().join(name)),
    );
    while let Some(folder) = folders.pop() {
        let (inner, files): (Vec<_>, Vec<_>) =
            entries(&folder).into_iter().partition(|path| path.is_dir());
        assert!(files.len() <= 16, "{} has {} files", folder.display(), files.len());
        folders.extend(inner.into_iter().filter(|path| !path.ends_with("target")));
    }
}

#[test]
fn the_files_that_contributing_names_are_there() {
    let guide = fs::read_to_string(repository().join("CONTRIBUTING.md")).unwrap();
    let named = guide.split('`').filter(|word| word.contains('/') && word.ends_with(".rs"));
    let (found, missing): (Vec<_>, Vec<_>) =
        named.partition(|path| repository().join(path).is_file());
    assert_eq!(missing, [""; 0]);
    assert!(found.len() >= 15, "{found:?}");
}
