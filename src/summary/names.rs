//! The bound on timers' names, and their ids.

/// Names are also metric labels, and an instrument holds 2,000 series.
pub const MAX_NAMES: usize = 500;
/// The row for all names past [`MAX_NAMES`].
pub const OTHER_NAMES: &str = "(other)";

/// Whether `name` gets a row of its own among so many `rows`.
pub fn has_room(rows: usize, name: &str, has_row: impl Fn(&str) -> bool) -> bool {
    rows - usize::from(has_row(OTHER_NAMES)) < MAX_NAMES || has_row(name)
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
