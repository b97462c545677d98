//! `embed-service`, with the real model.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::support::*;

static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
    build(&["--release", "--package", "embed-service"]).remove("embed-service").unwrap()
});

const TEXTS: [&str; 6] = [
    "A man is playing the guitar.",
    "Someone strums an instrument with six strings.",
    "The stock market fell sharply on Tuesday, after a week of gains.",
    "",
    "GPU \"kernels\" läuft 🦀",
    "Timers",
];

struct Service {
    process: Child,
    stdout: BufReader<ChildStdout>,
    address: String,
}

impl Service {
    fn start(endpoint: &str, flags: &[&str]) -> Self {
        let mut command = Command::new(&*BINARY);
        command.args(["--listen", "127.0.0.1:0"]).args(flags).stdout(Stdio::piped());
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
        let mut process = command.spawn().unwrap();
        let (mut stdout, mut line) =
            (BufReader::new(process.stdout.take().unwrap()), String::new());
        stdout.read_line(&mut line).unwrap();
        let address = line.strip_prefix("Listening on http://").and_then(|l| l.split_once(','));
        Self { address: address.expect(&line).0.into(), process, stdout }
    }

    fn post(&self, path: &str, headers: &[(&str, &str)], body: &str) -> (u16, Value) {
        let request = ureq::post(format!("http://{}{path}", self.address));
        let request = request.config().proxy(None).http_status_as_error(false).build();
        let request = headers.iter().fold(request, |request, (k, v)| request.header(*k, *v));
        let response = request.send(body).unwrap();
        let status = response.status().as_u16();
        (status, serde_json::from_reader(response.into_body().into_reader()).unwrap())
    }

    fn embed(&self, texts: &[&str], traceparent: &str) -> Vec<Vec<f64>> {
        let headers = [("content-type", "application/json"), ("traceparent", traceparent)];
        let (status, mut body) =
            self.post("/embed", &headers, &json!({"texts": texts}).to_string());
        assert_eq!(status, 200, "{body}");
        serde_json::from_value(body["embeddings"].take()).unwrap()
    }

    fn terminate(&self) {
        // SAFETY: it has no preconditions, and the process is our child.
        unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) };
    }

    /// What it printed as it ended.
    fn finish(mut self) -> String {
        let mut rest = String::new();
        self.stdout.read_to_string(&mut rest).unwrap();
        assert!(self.process.wait().unwrap().success());
        rest
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        _ = (self.process.kill(), self.process.wait());
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn references<'a>(span: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    span["references"].as_array().unwrap().iter().filter(move |link| link["refType"] == kind)
}

fn children<'a>(trace: &'a [Value], parent: &Value, name: &str) -> Vec<&'a Value> {
    let is_child = |span| references(span, "CHILD_OF").any(|r| r["spanID"] == parent["spanID"]);
    trace.iter().filter(|&span| span["operationName"] == name && is_child(span)).collect()
}

#[test]
#[ignore = "builds candle, downloads the model and starts the real Jaeger; .ci/run runs it"]
fn each_request_leads_in_jaeger_to_its_batch_and_six_encoder_layers() {
    let backends = Backends::start();
    let service =
        Service::start(&backends.url("OTLP_HTTP_PORT"), &["--batch-wait=300", "--layers-one-in=1"]);
    let traces: Vec<String> = (1..=48).map(|n| format!("{:032x}", (7u128 << 120) + n)).collect();
    let concurrent: Vec<_> = std::thread::scope(|threads| {
        let send = |(trace, text): (&String, &'static &str)| {
            let (service, parent) = (&service, format!("00-{trace}-00000000000000ab-01"));
            threads.spawn(move || service.embed(&[text], &parent).remove(0))
        };
        let sent: Vec<_> = traces.iter().zip(TEXTS.iter().cycle()).map(send).collect();
        sent.into_iter().map(|request| request.join().unwrap()).collect()
    });
    let together = service.embed(&TEXTS, "not a traceparent");
    service.terminate();
    assert!(!service.finish().contains("not delivered"));

    let untraced = Service::start("", &["--no-telemetry"]).embed(&TEXTS, "");
    assert!(together == untraced && untraced[0].len() == 384);
    assert!(dot(&untraced[0], &untraced[1]) > dot(&untraced[0], &untraced[2]) + 0.3);
    // Another batch has other padding, and so other rounding.
    for (traced, untraced) in concurrent.iter().zip(untraced.iter().cycle()) {
        traced.iter().zip(untraced).for_each(|(a, b)| assert_near(*a, *b, 1e-5));
    }

    let mut batches = HashSet::new();
    for trace in &traces {
        let (_, request) = backends.trace_with(trace, "POST /embed");
        assert!(references(&request, "CHILD_OF").all(|r| r["spanID"] == "00000000000000ab"));
        let [link] = references(&request, "FOLLOWS_FROM").collect::<Vec<_>>()[..] else {
            panic!("not one link in {request}")
        };
        let (spans, batch) = backends.trace_with(link["traceID"].as_str().unwrap(), "batch");
        assert!(
            batch["references"]
                .as_array()
                .unwrap()
                .iter()
                .any(|r| r["spanID"] == request["spanID"])
        );
        let encoder = children(&spans, children(&spans, &batch, "model")[0], "encoder")[0];
        let layers = children(&spans, encoder, "layer");
        assert!(layers.len() == 6 && layers.iter().all(|l| children(&spans, l, "attn").len() == 1));
        batches.insert(link["spanID"].to_string());
    }
    assert!((2..24).contains(&batches.len()), "{} batches", batches.len());
}

#[test]
#[ignore = "builds candle and downloads the model; .ci/run runs it"]
fn bad_input_gets_a_4xx_that_names_its_cause() {
    let service = Service::start("", &[]);
    let texts = |texts: &[&str]| json!({"texts": texts}).to_string();
    for (body, status, cause) in [
        ("{".into(), 400, "EOF"),
        (r#"{"text": "x"}"#.into(), 422, "missing field `texts`"),
        (r#"{"texts": [1]}"#.into(), 422, "expected a string"),
        (texts(&[]), 422, "not 0"),
        (texts(&["x"; 33]), 422, "not 33"),
        (texts(&["x", &"word ".repeat(511)]), 422, "text 1 has 513 tokens"),
        (texts(&[&"x".repeat(1 << 20)]), 413, "1048576 bytes"),
    ] {
        let (got, answer) = service.post("/embed", &[("content-type", "application/json")], &body);
        assert!(
            got == status && answer["error"].as_str().unwrap().contains(cause),
            "{got} {answer}"
        );
    }
    assert_eq!(service.post("/embed", &[], "{}").0, 415);
    assert_eq!(service.post("/embeddings", &[], "").0, 404);
    assert_eq!(service.embed(&[&"word ".repeat(510)], "").len(), 1);

    let empty = scratch();
    for (flags, cause) in
        [(["--model", empty.to_str().unwrap()], "config.json"), (["--listen", "80"], "--listen")]
    {
        let outcome = Program::new().may_fail().run_binary(&BINARY, &flags);
        assert!(outcome.status.code() == Some(1) && outcome.stderr.contains(cause));
    }
}

#[test]
#[ignore = "builds candle and downloads the model; .ci/run runs it"]
fn it_reclaims_on_a_timer_and_on_sigterm_finishes_its_requests_and_flushes() {
    let receiver = Receiver::accepting();
    let service = Service::start(&receiver.url(), &["--batch-wait=3000", "--reclaim-every=1"]);
    let (mut client, body) = (TcpStream::connect(&service.address).unwrap(), r#"{"texts":["x"]}"#);
    let head = "POST /embed HTTP/1.1\r\nhost: test\r\ncontent-type: application/json";
    write!(client, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
    sleep(ms(1000));
    service.terminate();
    let mut answer = String::new();
    client.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200") && answer.contains("embeddings"), "{answer}");
    let summary = service.finish();
    println!("{summary}");
    let layers =
        summary.lines().filter_map(|row| row.trim().strip_prefix("layer.")?.chars().next());
    assert!(summary.contains("\nlayer ") && layers.eq('0'..='5'), "{summary}");

    let received = receiver.take();
    assert_eq!(received.span("POST /embed").int("http.response.status_code"), 200);
    assert!(received.named("layer").len() == 6 && !received.reclaims("interval").is_empty());
}
