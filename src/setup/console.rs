//! Log lines on standard error.

use std::io::{IsTerminal, stderr};

use tracing::Event;
use tracing_subscriber::fmt::format::{DefaultFields, Format, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent};
use tracing_subscriber::{EnvFilter, Layer, Registry};

use crate::base::names::TARGET;
use crate::base::{Error, Setting};
use crate::export::BoxedLayer;

/// The usual format, with file and line for every event but ours, where they would be noise.
struct Lines;

impl FormatEvent<Registry, DefaultFields> for Lines {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, DefaultFields>,
        writer: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let format = Format::default().with_source_location(event.metadata().target() != TARGET);
        format.format_event(context, writer, event)
    }
}

pub fn layer() -> Result<BoxedLayer, Error> {
    let filter = match Setting::read("RUST_LOG")? {
        None => EnvFilter::new("info"),
        Some(setting) => {
            let directives: Vec<&str> = setting.value.split(',').map(str::trim).collect();
            EnvFilter::builder().parse(directives.join(",")).map_err(|error| {
                setting.reject(format!("{error}; write it as in warn,my_crate=debug"))
            })?
        }
    };
    let colour =
        stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
    // Reporting a failed write would use `eprintln!`, which panics when standard error is closed.
    let layer = tracing_subscriber::fmt::layer().log_internal_errors(false);
    Ok(layer.with_writer(stderr).with_ansi(colour).event_format(Lines).with_filter(filter).boxed())
}
