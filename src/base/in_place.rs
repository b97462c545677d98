//! Builds a large item at the end of a list, where `Vec::push` would build it and then copy it.
//!
//! Such a copy reads in wide pieces what was just written in narrow ones, which stalls the processor.

/// If `make` panics, the list has what it had.
#[inline(always)]
pub fn push_in_place<T>(items: &mut Vec<T>, make: impl FnOnce() -> T) {
    items.reserve(1);
    let length = items.len();
    // SAFETY: there is room for one more item, and it is written before it is counted.
    unsafe {
        items.as_mut_ptr().add(length).write(make());
        items.set_len(length + 1);
    }
}
