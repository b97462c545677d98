//! Tells whether a subscriber takes layers that have a filter of their own.
//!
//! In tracing-subscriber 0.3, what `fmt().finish()` returns panics if it is given one, and only the
//! name of its type says so. We take that name from the type itself, so it survives a renaming. A
//! wrong "no" is harmless, since the layer then filters by hand.

use std::any::type_name;

pub fn takes_layer_filters<S>() -> bool {
    let with_parameters = type_name::<tracing_subscriber::fmt::Subscriber>();
    let name = with_parameters.split('<').next().unwrap_or(with_parameters);
    !type_name::<S>().contains(name)
}
