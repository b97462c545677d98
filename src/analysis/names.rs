//! The bound on timers' names, and their ids.

use std::collections::BTreeMap;

/// Names are also metric labels, and an instrument holds 2,000 series.
pub const MAX_NAMES: usize = 500;
/// The row for all names past [`MAX_NAMES`].
pub const OTHER_NAMES: &str = "(other)";

/// Whether `name` gets a row of its own among so many `rows`.
pub fn has_room(rows: usize, name: &str, has_row: impl Fn(&str) -> bool) -> bool {
    rows - usize::from(has_row(OTHER_NAMES)) < MAX_NAMES || has_row(name)
}

/// The row of `name`, which is added if need be, or that of [`OTHER_NAMES`] if there is no room.
pub fn row_in<'a, T: Default>(rows: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    let fits = has_room(rows.len(), name, |name| rows.contains_key(name));
    rows.entry(if fits { name } else { OTHER_NAMES }.to_owned()).or_default()
}

/// Stands for a timer's name where cloning an `Arc` for every span would cost too much.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct NameId(u16);

impl NameId {
    /// There are far fewer names than ids.
    pub fn new(index: usize) -> Self {
        Self(index as u16)
    }

    /// Its place among `Rows::names`.
    pub fn index(self) -> usize {
        self.0.into()
    }
}
