//! The README, the manual and the other pages of Markdown.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

fn pages() -> Vec<PathBuf> {
    let folders = ["", "docs", "device", "burn"].map(|name| repository().join(name));
    let files = folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let paths = files.map(|file| file.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "md")).collect()
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a line, if it is a heading.
fn anchor(line: &str) -> Option<String> {
    let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
    let is_kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
    Some(title.chars().filter(is_kept).collect::<String>().replace(' ', "-"))
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, section) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    let has_section = || prose(&target).lines().filter_map(anchor).any(|own| own == section);
    target.exists() && (section.is_empty() || has_section())
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_that_are_there() {
    let mut links = Vec::new();
    for page in pages() {
        let text = prose(&page);
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        let own = targets.filter(|target| !target.contains("://"));
        links.extend(own.map(|target| (page.clone(), target.to_owned())));
    }
    assert!(links.len() > 100, "only {} links were found", links.len());
    links.retain(|(page, link)| !leads_somewhere(page, link));
    assert_eq!(links, []);
}

#[test]
fn the_readme_lists_every_page_of_the_manual() {
    let readme = prose(&repository().join("README.md"));
    let mut unlisted = pages();
    unlisted.retain(|page| {
        let name = page.strip_prefix(repository()).unwrap();
        name.starts_with("docs") && !readme.contains(&format!("]({}) |", name.display()))
    });
    assert_eq!(unlisted, Vec::<PathBuf>::new());
}
