//! Marks the threads that export. Exporting what they log and trace would cause more of it.

use std::cell::Cell;

thread_local! {
    static EXPORTS: Cell<bool> = const { Cell::new(false) };
}

#[cfg(feature = "_otlp")]
pub fn mark_export_thread() {
    EXPORTS.set(true);
}

pub fn is_export_thread() -> bool {
    EXPORTS.get()
}
