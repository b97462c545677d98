//! Keeps credentials out of messages. Some receivers repeat the token or the URL that they refuse.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderValue, Uri, header};
use hyper_util::client::proxy::matcher::Intercept;
use percent_encoding::{percent_decode, percent_decode_str};

/// A shorter value, such as a tenant's `1`, is removed only where it is a whole word.
const SHORTEST_UNMISTAKABLE: usize = 6;

/// Any other segment of a URL's path may be a token.
const USUAL_SEGMENTS: [&str; 8] = ["", "api", "logs", "metrics", "otel", "otlp", "traces", "v1"];

pub struct Secrets(Vec<String>);

impl Secrets {
    /// These count as secrets: every value in the headers and in the URL's query, every unusual
    /// segment of its path, and the proxy's credentials.
    pub fn of(headers: &HeaderMap, uri: &Uri, proxy: Option<&Intercept>) -> Self {
        let mut values = Vec::new();
        for (name, value) in headers {
            let is_authorization =
                name == header::AUTHORIZATION || name == header::PROXY_AUTHORIZATION;
            values.extend(in_header(value, is_authorization));
        }
        if let Some(credentials) = proxy.and_then(Intercept::basic_auth) {
            values.extend(in_header(credentials, true));
        }
        for pair in uri.query().unwrap_or_default().split('&') {
            // A token alone may end in base64's padding.
            let value = pair
                .trim_end_matches('=')
                .split_once('=')
                .map_or(pair, |(name, _)| &pair[name.len() + 1..]);
            values.push(value.into());
        }
        let segments = uri.path().split('/');
        values.extend(segments.filter(|part| !USUAL_SEGMENTS.contains(part)).map(String::from));

        let mut secrets = Vec::new();
        for value in values {
            let plain = decoded(&value);
            // These are left as they are, however the receiver escapes what lies between them.
            let runs = plain.split(|c: char| !c.is_alphanumeric());
            secrets.extend(runs.filter(|run| run.len() >= SHORTEST_UNMISTAKABLE).map(String::from));
            secrets.extend([decoded(&value.replace('+', " ")), plain]);
        }
        secrets.retain(|secret| !secret.trim().is_empty());
        // One secret may hold another.
        secrets.sort_by_key(|secret| usize::MAX - secret.len());
        Self(secrets)
    }

    pub fn censor(&self, words: &str) -> String {
        self.0.iter().fold(decoded(words), |words, secret| {
            let (mut censored, mut copied) = (String::new(), 0);
            for (start, _) in words.match_indices(secret) {
                let end = start + secret.len();
                let is_inside_a_word = words[..start].ends_with(char::is_alphanumeric)
                    || words[end..].starts_with(char::is_alphanumeric);
                if secret.len() >= SHORTEST_UNMISTAKABLE || !is_inside_a_word {
                    censored.extend([&words[copied..start], "…"]);
                    copied = end;
                }
            }
            censored + &words[copied..]
        })
    }
}

/// Secrets and words are compared in this form. It decodes twice, since a receiver may encode again
/// what was encoded already.
fn decoded(text: &str) -> String {
    let once = Vec::from_iter(percent_decode_str(text));
    percent_decode(&once).decode_utf8_lossy().into()
}

fn in_header(value: &HeaderValue, is_authorization: bool) -> Vec<String> {
    let value = String::from_utf8_lossy(value.as_bytes());
    // The token of `Bearer TOKEN` may come back alone, and `Bearer` is an ordinary word.
    let has_scheme = is_authorization && value.contains(' ');
    let mut secrets =
        Vec::from_iter(value.split_whitespace().skip(has_scheme.into()).map(String::from));
    if let Some(Ok(pair)) = value.strip_prefix("Basic ").map(|token| BASE64_STANDARD.decode(token))
    {
        secrets.extend(String::from_utf8_lossy(&pair).splitn(2, ':').map(String::from));
    }
    secrets
}

/// Only the URL's scheme, host, port and usual path. It need not be a valid one.
pub fn without_secrets(url: &str) -> String {
    let scheme = url.find("://").filter(|&at| url[..at].chars().all(char::is_alphanumeric));
    let (scheme, rest) = url.split_at(scheme.map_or(0, |at| at + 3));
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (path, tail) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
    let tail = tail.get(..1).map_or(String::new(), |mark| format!("{mark}…"));
    // A socket's path names a file on this machine.
    if scheme.eq_ignore_ascii_case("unix://") && authority.is_empty() {
        return format!("{scheme}{path}{tail}");
    }
    // A password with a `/`, `?` or `#` in it makes the credentials look like the host. An `@` in the
    // value of a query, after a valid host, is just an address.
    if let Some((before, _)) = rest.split_once('@') {
        let is_in_query = before.split_once('?').is_some_and(|(_, query)| query.contains('='));
        if !is_in_query || authority.contains('@') || !is_host_and_port(authority) {
            return format!("{scheme}…");
        }
    }
    let (user, host) = authority.rsplit_once('@').map_or(("", authority), |(_, host)| ("…@", host));
    if let Some(odd) = host.find(|c: char| !c.is_alphanumeric() && !".-_:[]".contains(c)) {
        return format!("{scheme}{user}{}…", &host[..odd]);
    }
    let segments =
        path.split('/').map(|part| if USUAL_SEGMENTS.contains(&part) { part } else { "…" });
    format!("{scheme}{user}{host}{}{tail}", Vec::from_iter(segments).join("/"))
}

fn is_host_and_port(text: &str) -> bool {
    let authority = text.parse::<http::uri::Authority>();
    authority.is_ok_and(|authority| authority.host() == text || authority.port().is_some())
}

#[test]
fn secrets_go_and_the_words_around_them_stay() {
    let headers = [("authorization", "Bearer hunter2"), ("tenant", "e")];
    let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let uri = Uri::from_static("/t0ken/v1/logs?key=a%2Fb&user=me@x&long=abcdefg/hijklmn&dG9r==");
    let secrets = Secrets::of(&HeaderMap::from_iter(headers), &uri, None);
    for (words, shown) in [
        (
            "Bearer token xhunter2 of tenant e has expired",
            "Bearer token x… of tenant … has expired",
        ),
        ("a/b, a%2Fb, a%2fb, a%252Fb", "…, …, …, …"),
        ("no user me%40x at /t0ken/v1/logs", "no user … at /…/v1/logs"),
        (r#"{"long": "abcdefg\/hijklmn"} dG9r=="#, r#"{"long": "…\/…"} …"#),
    ] {
        assert_eq!(secrets.censor(words), shown);
    }
}
