//! Log lines on standard error, in the usual format.
//!
//! The usual layer formats each span's fields onto the heap as the span is made, which costs more
//! than timing it, so a timer keeps its own fields. That layer also aborts the process if an event
//! comes from a thread-local's destructor.

use std::fmt::{self, Write as _};
use std::io::{IsTerminal, Write, stderr};
use std::sync::Arc;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::Context;
use tracing_subscriber::{EnvFilter, Layer, Registry};

use crate::base::names::TARGET;
use crate::base::{Notices, Setting, Values, printable};
use crate::sys::Origin;
use crate::timing::{BoxedLayer, OpenSpans, Selection};

pub enum Console {
    /// It shows nothing that the selection leaves out, so it can go under that filter.
    WithinSelection(BoxedLayer),
    Filtered(BoxedLayer),
}

struct Printer {
    timers: Arc<OpenSpans>,
    has_colour: bool,
    shown: Shown,
    origin: Origin,
}

enum Shown {
    /// Every span is a timer.
    Events(Targets),
    /// It has a filter, which may pass other spans than these timers.
    All(Selection),
}

impl Printer {
    fn keep(&self, id: &Id, context: Context<'_, Registry>, record: impl FnOnce(&mut Values)) {
        // A forked child makes no timers.
        let timers = match &self.shown {
            _ if self.origin.is_inherited() => None,
            Shown::Events(_) => return,
            Shown::All(timers) => Some(timers),
        };
        let Some(span) = context.span(id) else { return };
        if timers.is_some_and(|timers| timers.selects(span.metadata())) {
            return;
        }
        // Before the lock, since formatting a field may log.
        let mut fields = Values::default();
        record(&mut fields);
        let mut extensions = span.extensions_mut();
        match extensions.get_mut::<Values>() {
            Some(earlier) => _ = earlier.update(&mut fields),
            None => extensions.insert(fields),
        }
    }
}

impl Layer<Registry> for Printer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        self.keep(id, context, |fields| attributes.record(fields));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        self.keep(id, context, |fields| values.record(fields));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, Registry>) {
        let (target, level) = (event.metadata().target(), event.metadata().level());
        if !matches!(&self.shown, Shown::Events(targets) if !targets.would_enable(target, level)) {
            let mut line = String::with_capacity(256);
            if self.format(event, &context, &mut line).is_ok() {
                // Standard error may be closed, and then there is nobody to tell.
                _ = stderr().write_all(line.as_bytes());
            }
        }
    }
}

impl Printer {
    /// The line has the file and line number of every event but ours, where they would be noise.
    fn format(
        &self,
        event: &Event<'_>,
        context: &Context<'_, Registry>,
        line: &mut String,
    ) -> fmt::Result {
        let (metadata, level) = (event.metadata(), *event.metadata().level());
        SystemTime.format_time(&mut Writer::new(line))?;
        if self.has_colour {
            write!(line, " \x1b[{}m{level:>5}\x1b[0m ", colour(level))?;
        } else {
            write!(line, " {level:>5} ")?;
        }
        if let Some(scope) = context.event_scope(event) {
            for span in scope.from_root() {
                let mut fields = self.timers.values(&span.id()).unwrap_or_default();
                fields.update(&mut span.extensions().get::<Values>().cloned().unwrap_or_default());
                if fields.is_empty() {
                    write!(line, "{}:", span.name())?;
                } else {
                    write!(line, "{}{{{}}}:", span.name(), printable(&fields.to_string()))?;
                }
            }
            line.write_char(' ')?;
        }
        write!(line, "{}: ", metadata.target())?;
        if let Some((file, number)) =
            metadata.file().zip(metadata.line()).filter(|_| metadata.target() != TARGET)
        {
            write!(line, "{file}:{number}: ")?;
        }
        DefaultFields::new().format_fields(Writer::new(line), event)?;
        writeln!(line)
    }
}

fn colour(level: Level) -> u8 {
    match level {
        Level::ERROR => 31,
        Level::WARN => 33,
        Level::INFO => 32,
        Level::DEBUG => 34,
        Level::TRACE => 35,
    }
}

pub fn layer(selection: &Selection, timers: Arc<OpenSpans>, notices: &Notices) -> Console {
    let filter = Setting::shared("RUST_LOG", notices, |setting| {
        let directives: Vec<&str> = setting.value.split(',').map(str::trim).collect();
        EnvFilter::builder()
            .parse(directives.join(","))
            .map_err(|error| setting.reject(format!("{error}; write it as in warn,my_crate=debug")))
    });
    let filter = filter.unwrap_or_else(|| EnvFilter::new("info"));
    let has_colour =
        stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
    // `EnvFilter` takes a shared lock at each enter and exit, which only span directives need.
    let directives = Some(filter.to_string()).filter(|directives| !directives.contains('['));
    let printer = |shown| Printer { timers, has_colour, shown, origin: Origin::here() };
    let all = Shown::All(selection.clone());
    match directives.and_then(|directives| directives.parse::<Targets>().ok()) {
        Some(targets) if selection.covers(&targets) => {
            Console::WithinSelection(printer(Shown::Events(targets)).boxed())
        }
        Some(targets) => Console::Filtered(printer(all).with_filter(targets).boxed()),
        None => Console::Filtered(printer(all).with_filter(filter).boxed()),
    }
}
