//! Tells the user of each distinct way in which a receiver fails, once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::destination::{Destination, Protocol};
use super::endpoint::Route;
use super::reply::{Failure, FailureKind, Receipt};
use super::secrets::Secrets;
use crate::base::{Notices, lock, printable};
use crate::export::signal::Signal;

/// A receiver that words every answer anew must not fill the log, or hide a different status.
const WORDINGS_OF_ONE_STATUS: usize = 4;
const LONGEST_QUOTE: usize = 300;

pub struct ReceiverWarnings {
    signal: Signal,
    receiver: String,
    /// The likeliest reason why the receiver cannot be reached, if there is one.
    hint: &'static str,
    secrets: Secrets,
    /// The wordings that have been reported, by status.
    reported: Mutex<HashMap<String, Vec<String>>>,
    notices: Arc<Notices>,
}

impl ReceiverWarnings {
    pub fn new(destination: &Destination, notices: Arc<Notices>) -> Self {
        let Destination { signal, protocol, endpoint, headers, .. } = destination;
        let hint = match (*protocol == Protocol::Grpc, endpoint.uri.port_u16(), &endpoint.route) {
            (false, Some(4317), _) => "; port 4317 is usually OTEL_EXPORTER_OTLP_PROTOCOL=grpc",
            (true, Some(4318), _) => "; gRPC is usually on port 4317",
            (.., Route::Proxy(_)) => "; it goes through a proxy unless NO_PROXY lists its host",
            _ => "",
        };
        let secrets = Secrets::of(headers, &endpoint.uri, endpoint.proxy());
        let (signal, receiver, reported) = (*signal, endpoint.shown(), Mutex::default());
        Self { signal, receiver, hint, secrets, reported, notices }
    }

    pub fn of_failure(&self, failure: &Failure) {
        let (name, receiver, hint) = (self.signal.name(), &self.receiver, self.hint);
        let Some(words) = self.if_new(&failure.to_string(), &failure.words) else { return };
        let why = match &failure.status {
            Some(status) if words.is_empty() => status.clone(),
            Some(status) => format!("{status}: \"{words}\""),
            None => words,
        };
        let message = match failure.kind {
            FailureKind::Transient { .. } => {
                format!("cannot send {name} to {receiver} ({why}), retrying{hint}")
            }
            FailureKind::Unsupported => format!(
                "{receiver} does not take {name} ({why}); check the endpoint, or set {}=none",
                self.signal.exporter_variable()
            ),
            FailureKind::TooLarge => format!(
                "{receiver} refused an item of the {name} for its size ({why}); shorten its \
                 fields, or set OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"
            ),
            FailureKind::Rejected => format!("{receiver} rejected {name} ({why})"),
        };
        self.notices.once(name, message.clone(), message);
    }

    pub fn of_receipt(&self, Receipt { rejected, words }: &Receipt) {
        let (name, receiver) = (self.signal.name(), &self.receiver);
        let message = if *rejected > 0 {
            let Some(words) = self.if_new("partly rejected", words) else { return };
            format!("{receiver} rejected {name} ({rejected} of a batch: \"{words}\")")
        } else if !words.is_empty() {
            let Some(words) = self.if_new("remark", words) else { return };
            format!("{receiver} took the {name}, but says \"{words}\"")
        } else {
            return;
        };
        self.notices.once(name, message.clone(), message);
    }

    #[cfg(feature = "tls")]
    pub fn of_renewal(&self, error: &crate::base::Error) {
        let message = format_args!("the earlier certificates stay in use: {error}");
        self.notices.once("traces", "renewal", message);
    }

    /// Returns the words as they may be shown, unless this cause has been reported.
    fn if_new(&self, status: &str, words: &str) -> Option<String> {
        let censored = self.secrets.censor(words.trim());
        let quote = String::from_iter(censored.chars().take(LONGEST_QUOTE));
        // Counts, times and request ids differ between answers that have one cause.
        let has_no_number = |word: &&str| !word.contains(char::is_numeric);
        let wording = String::from_iter(quote.split_whitespace().filter(has_no_number));
        let mut reported = lock(&self.reported);
        let known = reported.entry(status.to_owned()).or_default();
        let is_new = known.len() < WORDINGS_OF_ONE_STATUS && !known.contains(&wording);
        known.extend(is_new.then_some(wording));
        is_new.then(|| printable(&quote))
    }
}
