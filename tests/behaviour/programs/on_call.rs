//! What whoever is on call sees in the real Prometheus and Jaeger: quantiles, exemplars and dashboards.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use example_support::simulator;
use serde_json::Value;

use crate::support::*;

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

/// The line of a page that starts with `start`.
fn documented(page: &str, start: &str) -> String {
    read(page).lines().find(|line| line.starts_with(start)).expect(start).to_owned()
}

fn number(text: &Value) -> f64 {
    text.as_str().unwrap().parse().unwrap()
}

/// The values and labels of the exemplars of a query, the slowest first.
fn exemplars(backends: &Backends, query: &str) -> Vec<(f64, Value)> {
    let answer = backends.get("PROMETHEUS_PORT", "/api/v1/query_exemplars", &[("query", query)]);
    let series = answer.unwrap()["data"].as_array().unwrap().clone();
    let all = series.iter().flat_map(|series| series["exemplars"].as_array().unwrap());
    let mut all = Vec::from_iter(all.map(|one| (number(&one["value"]), one["labels"].clone())));
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    all
}

/// Nearly every decode takes 11.0 ms. The others make the histogram cover six decades.
fn decodes() {
    let (telemetry, gpu) = (init(), Gpu::new());
    gpu.hold();
    gpu.timed("decode", Duration::from_micros(2));
    (0..300).for_each(|_| gpu.timed("decode", ms(11)));
    gpu.timed("decode", ms(2100));
    sim::release();
    gpu.cuda.synchronize().unwrap();
    drop(telemetry);
}

/// Runs `decodes` as the job `llm`, and returns the manual's query once it has checked its answers.
fn assert_true_quantiles(backends: &Backends, program: Program, is_exponential: bool) -> String {
    let (kind, start, tolerance) = match is_exponential {
        false => ("explicit_bucket_histogram", "histogram_quantile(0.5, sum by (le) (", 0.15),
        true => ("base2_exponential_bucket_histogram", "histogram_quantile(0.5, sum(", 0.05),
    };
    (program.env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT")))
        .env("OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION", kind)
        .env("OTEL_METRIC_EXPORT_INTERVAL", "3600000")
        .env("OTEL_SERVICE_NAME", "llm")
        .run(decodes);
    let median = documented("docs/backends.md", start);
    for query in [median.clone(), median.replace("(0.5,", "(0.99,")] {
        let seconds = backends.series(&query);
        println!("{query}: {seconds}");
        assert_near(seconds, 0.011, 0.011 * tolerance);
    }
    median
}

#[test]
#[ignore = "builds and starts the real Collector, Jaeger and Prometheus; .ci/run runs it"]
fn both_kinds_of_histogram_give_true_quantiles_and_lead_to_the_slowest_trace() {
    if is_the_program() {
        Program::new().run(decodes);
    }
    for (is_exponential, is_scraped) in [(false, true), (true, true), (false, false), (true, false)]
    {
        let (backends, mut program) = (Backends::start(), Program::new());
        if !is_scraped {
            let own_receiver = backends.url("PROMETHEUS_PORT") + "/api/v1/otlp/v1/metrics";
            program = program.env("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", own_receiver);
        }
        let query = assert_true_quantiles(&backends, program, is_exponential);
        if is_exponential && is_scraped {
            // The alerts need these series. Such a scrape loses exemplars, as the manual says.
            backends.series(r#"timer_duration_seconds_count{timer_clock="host"} == 302"#);
            let total = backends.series(r#"timer_duration_seconds_sum{timer_clock="gpu"}"#);
            assert_near(total, 5.4, 1e-3);
            continue;
        }
        let (seconds, labels) = exemplars(&backends, &query).remove(0);
        assert_true_duration(seconds, ms(2100));
        let (_, span) = backends.trace_with(labels["trace_id"].as_str().unwrap(), "decode");
        assert_eq!(span["spanID"], labels["span_id"]);
        assert_eq!(tag(&span, "gpu.duration").as_f64(), Some(seconds));
        assert_ne!(exemplars(&backends, &query.replace("gpu", "host")).len(), 0);
    }
}

/// The `streaming` example on the simulator, until it is dropped.
struct Streaming {
    process: Child,
    url: String,
}

impl Streaming {
    fn start(backends: &Backends) -> Self {
        let mut command = Command::new(example("streaming"));
        command.args(["--port=0", "--otlp-endpoint", &backends.url("OTLP_HTTP_PORT")]).env_clear();
        command.env("LD_LIBRARY_PATH", simulator::build(None).unwrap());
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let greeting = BufReader::new(process.stdout.as_mut().unwrap()).lines().next();
        let url = greeting.unwrap().unwrap().strip_prefix("Listening on ").unwrap().to_owned();
        Self { process, url }
    }

    /// Sends a request, and returns its tokens as they come.
    fn generate(&self, tenant: &str, prompt: u32, tokens: u32) -> impl Iterator<Item = String> {
        let request = ureq::post(format!("{}/generate?prompt={prompt}&tokens={tokens}", self.url));
        let request = request.config().proxy(None).build().header("x-tenant", tenant);
        let answer = request.send_empty().unwrap().into_body().into_reader();
        BufReader::new(answer).lines().map(Result::unwrap)
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Serves four requests at once, and runs `meanwhile` once each has its first token.
fn serve_short_prompts(service: &Streaming, meanwhile: impl FnOnce()) {
    let mut answers = [(); 4].map(|()| service.generate("acme", 10, 40));
    answers.iter_mut().for_each(|tokens| drop(tokens.next()));
    meanwhile();
    assert_eq!(answers.map(Iterator::count), [39; 4]);
}

/// With `SCREENSHOT=$PWD/docs/images/slow-request.png`, this takes the manual's picture.
#[test]
#[ignore = "needs the real backends and Chromium; .ci/run runs it"]
fn the_manuals_p99_leads_by_its_exemplar_to_a_request_that_waited_behind_a_long_prompt() {
    let backends = Backends::start();
    let service = Streaming::start(&backends);
    (0..2).for_each(|_| serve_short_prompts(&service, || ()));
    serve_short_prompts(&service, || assert_eq!(service.generate("zeta", 1000, 1).count(), 1));
    backends.series(r#"timer_duration_seconds_count{timer_name="request"} == 13"#);

    // A short request has 40 decodes of 40 ms, and the long prompt's prefill takes 2 s.
    let query = documented("docs/services.md", "histogram_quantile(0.99");
    let p99 = backends.series(&query);
    let (seconds, labels) = exemplars(&backends, &query).remove(0);
    println!("the p99 is {p99} s, and its slowest exemplar {seconds} s");
    assert!(seconds > 3.6, "{seconds}");
    assert_near(p99, seconds, seconds * 0.28);

    let trace = labels["trace_id"].as_str().unwrap();
    let (_, request) = backends.trace_with(trace, "request");
    assert_eq!(request["spanID"], labels["span_id"]);
    assert_eq!(tag(&request, "tenant"), "acme");
    assert_eq!(tag(&request, "request.longest_wait.behind"), "prefill");
    assert_between(tag(&request, "request.longest_wait").as_f64().unwrap(), [2.0, seconds], 1e-3);

    let (spans, _) = backends.trace_with(trace, "wait behind prefill");
    let waits = spans.iter().filter(|span| span["operationName"] == "wait behind prefill");
    let wait = waits.max_by_key(|span| span["duration"].as_u64()).unwrap();
    let references = wait["references"].as_array().unwrap();
    let link = references.iter().find(|other| other["traceID"] != trace).unwrap();
    let culprits_trace = link["traceID"].as_str().unwrap();
    assert_eq!(tag(&backends.trace_with(culprits_trace, "request").1, "tenant"), "zeta");
    assert_eq!(backends.trace_with(culprits_trace, "prefill").1["spanID"], link["spanID"]);

    let address = format!("{}/trace/{trace}", backends.url("JAEGER_PORT"));
    let screenshot = std::env::var("SCREENSHOT").ok();
    let arguments = Vec::from_iter([&*address].into_iter().chain(screenshot.as_deref()));
    let shown = in_browser("jaeger_spans.py", &arguments);
    for name in ["request", "decode [batches]", "wait behind prefill"] {
        assert!(shown.as_array().unwrap().contains(&name.into()), "{name} is not in {shown}");
    }
}

/// A panel's title, and for each of its queries whether Prometheus has a number to draw.
fn panels(backends: &Backends, dashboard: &str, job: &str) -> Vec<(String, Vec<bool>)> {
    let dashboard = read(&format!("collector-config/dashboard-{dashboard}.json"));
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let variables = dashboard["templating"]["list"].as_array().unwrap();
    let jobs = variables[1]["query"].as_str().unwrap();
    let metric = jobs.strip_prefix("label_values(").unwrap().strip_suffix(", job)").unwrap();
    backends.query(&format!("{metric}{{job={job:?}}}"));

    let has_data = |target: &Value| {
        let mut query = target["expr"].as_str().unwrap().replace("$job", job);
        for variable in variables.iter().filter(|variable| variable["type"] == "textbox") {
            let [name, default] = ["name", "query"].map(|key| variable[key].as_str().unwrap());
            query = query.replace(&format!("${name}"), default);
        }
        let query = query.replace("$__rate_interval", "1m");
        let answer = backends.get("PROMETHEUS_PORT", "/api/v1/query", &[("query", &query)]);
        let legend = target["legendFormat"].as_str().unwrap().split("{{").skip(1);
        let legend = Vec::from_iter(legend.map(|label| label.split("}}").next().unwrap()));
        let is_drawn = |series: &Value| {
            number(&series["value"][1]).is_finite()
                && legend.iter().all(|&label| series["metric"][label].is_string())
        };
        answer.expect(&query)["data"]["result"].as_array().unwrap().iter().any(is_drawn)
    };
    let panel = |panel: &Value| {
        let targets = panel["targets"].as_array().unwrap();
        (panel["title"].as_str().unwrap().to_owned(), targets.iter().map(has_data).collect())
    };
    dashboard["panels"].as_array().unwrap().iter().map(panel).collect()
}

/// Waits until the only queries with nothing to draw are those of `empty`, by title and place.
fn assert_drawn(backends: &Backends, dashboard: &str, job: &str, empty: &[(&str, usize)]) {
    eventually(&format!("every panel for {job}"), || {
        let panels = panels(backends, dashboard, job);
        assert!(panels.len() > 10);
        let found = Vec::from_iter(panels.iter().flat_map(|(title, queries)| {
            (0..queries.len()).filter(|&at| !queries[at]).map(|at| (title.as_str(), at))
        }));
        println!("{job} has no data for {found:?}");
        (found == empty).then_some(())
    });
}

#[test]
#[ignore = "builds and starts the real Collector and Prometheus; .ci/run runs it"]
fn every_panel_for_serving_has_data_when_streaming_runs() {
    let backends = Backends::start();
    let service = Streaming::start(&backends);
    for tenant in ["acme", "beta", "zeta"] {
        assert_eq!(service.generate(tenant, 20, 30).count(), 30);
    }
    backends.series("step_items_total == 90");
    backends.series(r#"timer_duration_seconds_count{timer_name="next_token"} == 87"#);
    assert_drawn(&backends, "serving", "streaming", &[]);
}

#[test]
#[ignore = "builds and starts the real Collector and Prometheus; .ci/run runs it"]
fn every_panel_for_training_has_data_when_train_runs_alone_or_as_a_rank() {
    let backends = Backends::start();
    // The panel of stragglers has one query for a job, and one for a process that is in none.
    for (job, program, unused) in
        [("alone", Program::new(), 0), ("rank", Program::new().env("RANK", "0"), 1)]
    {
        (program.env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT")))
            .env("OTEL_SERVICE_NAME", job)
            .run_binary(example("train"), &["--device=sim", "--input-bound", "--steps=400"]);
        assert_drawn(&backends, "training", job, &[("Straggler score, worst 10", unused)]);
    }
    let manual = read("docs/gpu-time.md");
    let active =
        backends.query(manual.split("```promql").nth(1).unwrap().split("```").next().unwrap());
    let fraction = number(&active[0]["value"][1]);
    assert!(fraction > 0.0 && fraction < 1.5, "{active:?}");
}
