//! Keeps credentials out of messages. Some receivers repeat the token that they refuse.

use http::{HeaderMap, Uri, header};
use percent_encoding::percent_decode_str;

/// A shorter value, such as a tenant's `1`, is removed only where it is a whole word.
const SHORTEST_UNMISTAKABLE: usize = 6;

pub struct Secrets(Vec<String>);

impl Secrets {
    /// Every value in the headers and in the URL's query counts as a secret.
    pub fn of(headers: &HeaderMap, uri: &Uri) -> Self {
        let mut secrets = Vec::new();
        for (name, value) in headers {
            let value = String::from_utf8_lossy(value.as_bytes());
            // The token of `Bearer TOKEN` may come back alone, and `Bearer` is an ordinary word.
            let has_scheme = name == header::AUTHORIZATION && value.contains(' ');
            secrets.extend(value.split_whitespace().skip(has_scheme.into()).map(String::from));
        }
        for pair in uri.query().unwrap_or_default().split('&') {
            let value = pair.split_once('=').map_or(pair, |(_, value)| value);
            secrets.extend([value.into(), percent_decode_str(value).decode_utf8_lossy().into()]);
        }
        secrets.retain(|secret| !secret.is_empty());
        // One secret may hold another.
        secrets.sort_by_key(|secret| usize::MAX - secret.len());
        Self(secrets)
    }

    pub fn censor(&self, words: &str) -> String {
        self.0.iter().fold(words.to_owned(), |words, secret| {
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

/// The URL less its credentials and its query. It need not be a valid one.
pub fn without_secrets(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let (user, rest) = rest.rsplit_once('@').map_or(("", rest), |(_, host)| ("…@", host));
    let (rest, query) = rest.split_once('?').map_or((rest, ""), |(rest, _)| (rest, "?…"));
    format!("{scheme}{user}{rest}{query}")
}

#[test]
fn secrets_go_and_the_words_around_them_stay() {
    let headers = [("authorization", "Bearer hunter2"), ("tenant", "e")];
    let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    let secrets = Secrets::of(&HeaderMap::from_iter(headers), &Uri::from_static("/?key=a%2Fb"));
    assert_eq!(
        secrets.censor("Bearer token xhunter2 of tenant e has expired: a/b, a%2Fb"),
        "Bearer token x… of tenant … has expired: …, …"
    );
}
