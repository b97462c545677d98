//! An instrument that records into each meter provider that we report to.

use std::sync::OnceLock;

/// There are at most two providers: that of OTLP or of the application, and that of
/// `prometheus_text`. Reading takes no lock, since the application's threads do it.
pub struct PerProvider<T>([OnceLock<T>; 2]);

impl<T> Default for PerProvider<T> {
    fn default() -> Self {
        Self([OnceLock::new(), OnceLock::new()])
    }
}

impl<T> PerProvider<T> {
    pub fn add(&self, instrument: T) {
        let [first, second] = &self.0;
        _ = first.set(instrument).or_else(|instrument| second.set(instrument));
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceLock::get)
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }
}
