//! Imports run one way inside the two folders where that is hardest to keep.

use std::collections::BTreeMap;
use std::fs;

use crate::support::*;

/// Each module of `folder`, with the source of its file or files.
fn modules(folder: &str) -> BTreeMap<String, String> {
    let module = |entry: std::io::Result<fs::DirEntry>| {
        let path = entry.unwrap().path();
        let files = match fs::read_dir(&path) {
            Ok(inside) => inside.map(|entry| entry.unwrap().path()).collect(),
            Err(_) => vec![path.clone()],
        };
        let source = files.iter().map(|file| fs::read_to_string(file).unwrap()).collect();
        (path.file_stem().unwrap().to_str().unwrap().to_owned(), source)
    };
    let all = fs::read_dir(repository().join("src").join(folder)).unwrap().map(module);
    all.filter(|(name, _)| name != "mod").collect()
}

/// Whether `source` has a path to `module`, alone or in the braces of a `use`.
fn imports(source: &str, folder: &str, module: &str) -> bool {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = String::from_iter(code).replace(&format!("crate::{folder}::"), "super::");
    code.split("super::").skip(1).any(|path| {
        let names = path.strip_prefix('{').map_or(path, |list| list.split('}').next().unwrap());
        let mut words = names.split(|c: char| !c.is_alphanumeric() && c != '_');
        if path.starts_with('{') {
            words.any(|w| w == module)
        } else {
            words.next() == Some(module)
        }
    })
}

/// The modules that are in a circle, or import one that is.
fn in_circles(mut modules: BTreeMap<String, String>, folder: &str) -> Vec<String> {
    let is_leaf = |name: &String, all: &BTreeMap<String, String>| {
        all.keys().all(|other| other == name || !imports(&all[name], folder, other))
    };
    while let Some(leaf) = modules.keys().find(|name| is_leaf(name, &modules)).cloned() {
        modules.remove(&leaf);
    }
    modules.into_keys().collect()
}

#[test]
fn no_files_of_timing_or_sys_import_each_other_in_a_circle() {
    for (folder, lowest, highest) in [("timing", "weight", "processor"), ("sys", "fault", "stream")]
    {
        let mut modules = modules(folder);
        assert_eq!(in_circles(modules.clone(), folder), [""; 0]);
        modules.get_mut(lowest).unwrap().push_str(&format!("use super::{{{highest}}};"));
        assert!(in_circles(modules, folder).contains(&lowest.to_owned()), "a circle goes unseen");
    }
}
