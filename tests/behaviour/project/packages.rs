//! What would go to a registry. `.ci/run` also compiles each package from its archive.

use serde_json::Value;

use crate::support::*;

const PUBLISHED: [&str; 3] = ["tracing-gpu", "tracing-gpu-burn", "tracing-gpu-device"];

fn cargo_says(arguments: &[&str]) -> String {
    let output = cargo().args(arguments).current_dir(repository()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The manifests that do not say `publish = false`.
fn publishable() -> Vec<Value> {
    let metadata = cargo_says(&["metadata", "--no-deps", "--format-version=1"]);
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    packages.filter(|package| package["publish"].is_null()).cloned().collect()
}

#[test]
fn only_the_three_libraries_can_be_published() {
    let mut names = Vec::from_iter(publishable().iter().map(|package| package["name"].clone()));
    names.sort_by_key(Value::to_string);
    assert_eq!(names, PUBLISHED);
}

#[test]
fn each_has_the_metadata_that_a_registry_shows() {
    for package in publishable() {
        for key in ["description", "license", "readme", "rust_version"] {
            assert!(package[key].is_string(), "{} has no {key}", package["name"]);
        }
        for key in ["keywords", "categories"] {
            let count = package[key].as_array().unwrap().len();
            assert!((1..=5).contains(&count), "{} has {count} {key}", package["name"]);
        }
    }
}

#[test]
fn each_holds_its_readme_and_both_licences() {
    for name in PUBLISHED {
        let files = cargo_says(&["package", "--list", "--allow-dirty", "--package", name]);
        for needed in ["README.md", "LICENSE-APACHE", "LICENSE-MIT"] {
            assert!(files.lines().any(|file| file == needed), "{name} lacks {needed}: {files}");
        }
    }
}
