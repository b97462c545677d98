//! Log lines on standard error, in the usual formats.
//!
//! tracing-subscriber's own layer aborts the process if an event comes from a thread-local's
//! destructor, so we write its lines ourselves.

use std::fmt::{self, Write as _};
use std::io::{IsTerminal, Write, stderr};

use opentelemetry::trace::TraceContextExt;
use serde_json::{Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Level, Metadata};
use tracing_log::NormalizeEvent;
use tracing_subscriber::filter::{FilterExt, LevelFilter, Targets};
use tracing_subscriber::fmt::format::{DefaultVisitor, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::{Scope, SpanRef};
use tracing_subscriber::{Layer, Registry};

use super::gpu_layer::BoxedLayer;
use crate::base::names::TARGET;
use crate::base::{
    Error, Notices, Setting, Values, filter_directives, printable, printable_json, printable_lines,
};
use crate::compat::{EventContexts, message_of, unless_thread_is_ending};
use crate::layer::{Selection, kept_fields};

/// The form of the log lines that [`init`](crate::init) writes to standard error.
///
/// With `Json`, each event is one object with `timestamp`, `level`, `target`, `fields`, `spans`,
/// `filename`, `line_number` and, if spans are exported, `trace_id` and `span_id`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Console {
    /// One line of text for each event, as `tracing_subscriber::fmt` writes it.
    #[default]
    Text,
    /// One JSON object for each, with `trace_id` and `span_id` if spans are exported.
    Json,
    /// None, for a program that adds a console [layer](crate::Builder::layer) of its own. Our
    /// warnings are events like any other, so they go there.
    Off,
}

struct Printer {
    form: Console,
    targets: Targets,
    has_colour: bool,
    contexts: EventContexts,
}

impl Layer<Registry> for Printer {
    fn on_register_dispatch(&self, subscriber: &Dispatch) {
        self.contexts.set_subscriber(subscriber);
    }

    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        if let Some(span) = context.span(id).filter(is_left_to_the_console) {
            let fields = Values::read(&Record::new(attributes.values()));
            span.extensions_mut().insert(fields);
        }
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        if let Some(span) = context.span(id).filter(is_left_to_the_console) {
            let later = Values::read(values);
            if let Some(fields) = span.extensions_mut().get_mut::<Values>() {
                fields.update(later);
            }
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, Registry>) {
        // A record of the `log` crate has its true target and place in its fields.
        let of_log = event.normalized_metadata();
        let metadata = of_log.as_ref().unwrap_or(event.metadata());
        // A field that traces while it is evaluated makes tracing-subscriber forget our filter's answer.
        if !self.targets.would_enable(metadata.target(), metadata.level()) {
            return;
        }
        let mut line = String::with_capacity(256);
        let written = match self.form {
            Console::Json => self.write_json(event, metadata, &context, &mut line),
            _ => self.write_text(event, metadata, &context, &mut line),
        };
        if written.is_ok() {
            // Standard error may be closed, and then there is nobody to tell.
            _ = stderr().write_all(line.as_bytes());
        }
    }
}

/// The timing layer, which comes first, keeps the fields of timed spans.
fn is_left_to_the_console(span: &SpanRef<'_, Registry>) -> bool {
    kept_fields(span, |_| ()).is_none()
}

impl Printer {
    /// The name and fields of each span around the event, the outermost first.
    fn spans(&self, event: &Event<'_>, context: &Context<'_, Registry>) -> Vec<(&str, Values)> {
        let describe = |span: SpanRef<'_, Registry>| {
            let fields =
                kept_fields(&span, Values::clone).or_else(|| span.extensions().get().cloned());
            (span.name(), fields.unwrap_or_default())
        };
        context.event_scope(event).into_iter().flat_map(Scope::from_root).map(describe).collect()
    }

    /// Writes the line of `tracing_subscriber::fmt`, with its timestamp and its field formatter. It has
    /// the file and line number of every event but ours, where they would be noise.
    ///
    /// The rest of the line cannot be left to that crate's `Format`, in text or in JSON. `Format`
    /// needs an `FmtContext`, which only `fmt::Layer::on_event` can make, and that method aborts the
    /// process once the thread's locals are gone. It also finds a span's fields only as text that was
    /// formatted when the span was made.
    fn write_text(
        &self,
        event: &Event<'_>,
        metadata: &Metadata<'_>,
        context: &Context<'_, Registry>,
        line: &mut String,
    ) -> fmt::Result {
        let (level, spans) = (*metadata.level(), self.spans(event, context));
        SystemTime.format_time(&mut Writer::new(line))?;
        if self.has_colour {
            write!(line, " \x1b[{}m{level:>5}\x1b[0m ", colour(level))?;
        } else {
            write!(line, " {level:>5} ")?;
        }
        for (name, fields) in &spans {
            if fields.is_empty() {
                write!(line, "{name}:")?;
            } else {
                write!(line, "{name}{{{}}}:", printable(&fields.to_string()))?;
            }
        }
        let target = printable(metadata.target());
        write!(line, "{}{target}: ", if spans.is_empty() { "" } else { " " })?;
        if let Some((file, number)) =
            metadata.file().zip(metadata.line()).filter(|_| metadata.target() != TARGET)
        {
            write!(line, "{file}:{number}: ")?;
        }
        if event.is_log() {
            // The formatter would also show the `log.*` fields, which only repeat the target and place.
            line.write_str(&printable(&message_of(event)))?;
        } else {
            let mut fields = EscapedFields::default();
            event.record(&mut fields);
            line.write_str(&fields.0.join(" "))?;
        }
        writeln!(line)
    }

    /// The keys are those of `tracing_subscriber`'s JSON, but each span's fields are apart from its name.
    /// That crate's JSON also has no trace ids, and writes a NaN as `null`.
    fn write_json(
        &self,
        event: &Event<'_>,
        metadata: &Metadata<'_>,
        context: &Context<'_, Registry>,
        line: &mut String,
    ) -> fmt::Result {
        let (mut timestamp, mut fields) = (String::new(), Values::default());
        SystemTime.format_time(&mut Writer::new(&mut timestamp))?;
        event.record(&mut fields);
        let spans = self.spans(event, context).into_iter();
        let mut object = json!({
            "timestamp": timestamp,
            "level": metadata.level().as_str(),
            "target": metadata.target(),
            "fields": if event.is_log() { json!({"message": message_of(event)}) } else { fields.json() },
            "spans": Value::from_iter(spans.map(|(name, own)| json!({"name": name, "fields": own.json()}))),
        });
        if let Some((file, number)) = metadata.file().zip(metadata.line()) {
            (object["filename"], object["line_number"]) = (file.into(), number.into());
        }
        let ids = || {
            let own =
                self.contexts.of(event, context).unwrap_or_else(opentelemetry::Context::current);
            own.span().span_context().clone()
        };
        if let Some(ids) = unless_thread_is_ending(ids).filter(|ids| ids.is_valid()) {
            object["trace_id"] = ids.trace_id().to_string().into();
            object["span_id"] = ids.span_id().to_string().into();
        }
        writeln!(line, "{}", printable_json(&object))
    }
}

/// An event's fields as `tracing_subscriber` writes them, except that none can drive the terminal or
/// pass for another log line.
#[derive(Default)]
struct EscapedFields(Vec<String>);

impl EscapedFields {
    fn add(&mut self, field: &Field, record: impl FnOnce(&mut DefaultVisitor<'_>)) {
        let mut text = String::new();
        record(&mut DefaultVisitor::new(Writer::new(&mut text), true));
        let escape = if field.name() == "message" { printable_lines } else { printable };
        self.0.extend((!text.is_empty()).then(|| escape(&text)));
    }
}

impl Visit for EscapedFields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, |visitor| visitor.record_str(field, value));
    }

    fn record_error(&mut self, field: &Field, value: &(dyn std::error::Error + 'static)) {
        self.add(field, |visitor| visitor.record_error(field, value));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, |visitor| visitor.record_debug(field, value));
    }
}

/// These are the colours of `tracing_subscriber`, which keeps them private.
fn colour(level: Level) -> u8 {
    match level {
        Level::ERROR => 31,
        Level::WARN => 33,
        Level::INFO => 32,
        Level::DEBUG => 34,
        Level::TRACE => 35,
    }
}

/// Returns the console, if there is to be one, and the most verbose level that it shows.
pub fn layer(
    form: Console,
    selection: &Selection,
    notices: &Notices,
) -> (Option<BoxedLayer>, LevelFilter) {
    if form == Console::Off {
        return (None, LevelFilter::OFF);
    }
    let targets = Setting::shared("RUST_LOG", notices, |setting| shown_targets(setting, notices));
    let targets = targets.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
    let has_colour =
        stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
    let levels = targets.iter().map(|(_, level)| level).chain(targets.default_level());
    let most_verbose = levels.max().unwrap_or(LevelFilter::OFF);
    // A line names the timers around its event, however quiet the console is.
    let filter = targets.clone().or(selection.for_timing(false));
    let printer = Printer { form, targets, has_colour, contexts: EventContexts::default() };
    (Some(printer.with_filter(filter).boxed()), most_verbose)
}

/// Directives for spans would need `EnvFilter`. Its Cargo feature makes the application's own
/// `fmt::init()` show only errors, so we must not turn it on.
fn shown_targets(setting: &Setting, notices: &Notices) -> Result<Targets, Error> {
    let directives = filter_directives(setting);
    let (for_spans, mut plain): (Vec<_>, Vec<_>) =
        directives.split(',').partition(|directive| directive.contains(['[', ']']));
    if !for_spans.is_empty() {
        let message = format!(
            "RUST_LOG: {:?} is left out; to filter by span, say console(Console::Off) and add a \
             layer of your own with an EnvFilter",
            for_spans.join(",")
        );
        notices.once("settings", "RUST_LOG", message);
    }
    if plain.is_empty() {
        plain.push("info");
    }
    let reject = |error| setting.reject(format!("{error}; write it as in warn,my_crate=debug"));
    plain.join(",").parse().map_err(reject)
}
