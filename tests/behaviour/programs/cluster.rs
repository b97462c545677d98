//! Jobs under the real `mpirun`, and the shipped rules on the real Prometheus.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use opentelemetry_proto::tonic::metrics::v1::MetricsData;
use opentelemetry_proto::tonic::trace::v1::ScopeSpans;
use prost::Message;
use serde_json::Value;

use crate::support::*;

static RANKS: LazyLock<PathBuf> =
    LazyLock::new(|| build(&["--example", "ranks", "--features", "mpi"]).remove("ranks").unwrap());

fn mpirun(program: Program, flags: &[&str]) -> String {
    launch(program, flags).stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn launch(program: Program, flags: &[&str]) -> Outcome {
    let on_loopback = "--mca btl self,vader --mca oob_tcp_if_include lo";
    let launch = format!(
        "-n 4 --oversubscribe --allow-run-as-root --mca mpi_yield_when_idle 1 {on_loopback}"
    );
    let arguments = launch.split(' ').chain([RANKS.to_str().unwrap()]).chain(flags.iter().copied());
    program.sim("devices=4").run_binary(Path::new("mpirun"), &arguments.collect::<Vec<_>>())
}

fn sending_to(backends: &Backends, service: &str) -> Program {
    (Program::new().env("OTEL_EXPORTER_OTLP_ENDPOINT", backends.url("OTLP_HTTP_PORT")))
        .env("OTEL_SERVICE_NAME", service)
        .env("OTEL_METRIC_EXPORT_INTERVAL", "500")
}

#[test]
#[ignore = "needs Open MPI and the real backends; .ci/run runs it"]
fn the_report_a_rule_and_one_trace_all_show_the_rank_that_loads_late() {
    let (backends, folder) = (Backends::start(), scratch());
    let flags = ["--late=2", "--steps=200", "--save", folder.to_str().unwrap()];
    let gathered = mpirun(sending_to(&backends, "job"), &flags);
    let saved = Program::new().run_binary(example("stragglers"), &flags[3..]).stdout;
    for report in [gathered, saved] {
        assert!(report.contains("totals of 4 ranks") && report.matches("is slow in").count() == 1);
        assert!(report.contains("Rank 2 on ") && report.contains("is slow in `load`: 5"));
        assert!(report.contains("(device 2, "));
    }

    let [alert] = &backends.query(r#"ALERTS{alertname="Straggler"}"#)[..] else {
        panic!("several")
    };
    assert_eq!([&alert["metric"]["dl_rank"], &alert["metric"]["timer_name"]], ["2", "load"]);

    let query = [("service", "job"), ("operation", "step"), ("tags", r#"{"step.number":"7"}"#)];
    let found = backends.get("JAEGER_PORT", "/api/traces", &query).unwrap();
    let [trace] = &found["data"].as_array().unwrap()[..] else { panic!("not one trace") };
    let named = |name| {
        trace["spans"].as_array().unwrap().iter().filter(move |s| s["operationName"] == name)
    };
    let rank = |span: &Value| {
        tag(&trace["processes"][span["processID"].as_str().unwrap()], "dl.rank").as_u64()
    };
    let [root] = named("job step").collect::<Vec<_>>()[..] else { panic!("not one root") };
    assert!(
        rank(root) == Some(0)
            && named("step").all(|s| s["references"][0]["spanID"] == root["spanID"])
    );
    assert_eq!(named("step").filter_map(rank).collect::<BTreeSet<_>>(), [0, 1, 2, 3].into());

    let query = [
        ("service", "job"),
        ("operation", "load"),
        ("tags", r#"{"dl.rank":"2","step.number":"7"}"#),
        ("minDuration", "50ms"),
    ];
    assert_eq!(
        backends.get("JAEGER_PORT", "/api/traces", &query).unwrap()["data"][0]["traceID"],
        trace["traceID"]
    );
}

#[test]
#[ignore = "needs Open MPI and the real backends; .ci/run runs it"]
fn the_warnings_and_prometheus_tell_a_stuck_rank_from_those_that_wait_for_it() {
    let (backends, _) = (Backends::start(), &*RANKS);
    for (service, flags, its_own_span) in
        [("loader", &[][..], None), ("kernel", &["--on-gpu"], Some("compute"))]
    {
        let spans = ["all_reduce"; 4].map(Some);
        let spans = [spans[0], spans[1], its_own_span, spans[3]];
        let stalled =
            BTreeSet::from_iter((0..4).filter_map(|r| Some(format!("{r} {}", spans[r]?))));
        let alerts = |name: &str| {
            let found = backends.query(&format!("ALERTS{{alertname={name:?},job={service:?}}}"));
            let label = |alert: &Value, key| alert["metric"][key].as_str().unwrap_or("").to_owned();
            BTreeSet::from_iter(
                found.iter().map(|a| label(a, "dl_rank") + " " + &label(a, "timer_name")),
            )
        };
        let outcome = std::thread::scope(|threads| {
            let job = threads.spawn(|| {
                let program = sending_to(&backends, service).env("TRACING_GPU_STALL_AFTER", "2");
                launch(program, &[&["--stuck=2", "--steps=5"], flags].concat())
            });
            eventually("the stalled ranks", || (alerts("GpuStalled") == stalled).then_some(()));
            eventually("the stuck one", || {
                (alerts("RankStuck") == ["2 ".into()].into()).then_some(())
            });
            job.join().unwrap()
        });
        for (rank, span) in spans.into_iter().enumerate() {
            let mut own = outcome.warnings();
            own.retain(|warning| warning.contains(&format!(" of rank {rank}")));
            let Some(span) = span else {
                assert_eq!(own, [""; 0]);
                continue;
            };
            let [stall, resumed] = own[..] else { panic!("{own:?}") };
            assert!(stall.contains(&format!("has begun `{span}` (inside `step`, step 3)")));
            assert!(resumed.starts_with("progress again"));
        }
    }
}

#[test]
#[ignore = "needs Open MPI; .ci/run runs it"]
fn a_gather_goes_on_without_a_hung_rank_and_the_next_has_it_once() {
    let reports = mpirun(Program::new(), &["--hung=1", "--steps=40"]);
    let (first, second) =
        reports.split_once("timer clock").unwrap().1.split_once("timer clock").unwrap();
    assert!(first.contains("totals of 3 ranks") && first.contains("there is no state of rank 1"));
    assert!(second.contains("totals of 4 ranks") && !second.contains("left out"));
}

/// The figure that docs/ranks.md gives in this row and column must be within a tenth of `measured`.
fn assert_documented(row: &str, column: usize, measured: f64) {
    println!("{row}, column {column}: {measured:.0}");
    let page = fs::read_to_string(repository().join("docs/ranks.md")).unwrap();
    let line = page.lines().find(|line| line.starts_with(&format!("| {row}"))).expect(row);
    let stated: f64 =
        line.split('|').nth(column + 1).unwrap().trim().replace(',', "").parse().unwrap();
    assert_near(stated, measured, measured / 10.0);
}

fn assert_documented_size(row: &str, encoded: &[u8], count: usize) {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(encoded).unwrap();
    assert_documented(row, 1, (encoded.len() / count) as f64);
    assert_documented(row, 2, (gzip.finish().unwrap().len() / count) as f64);
}

fn rank_of_eight() {
    let (telemetry, gpu) = (tracing_gpu::builder().all_gpus(false).init().unwrap(), Gpu::new());
    for n in 1..=50 {
        let _step = telemetry.step(n);
        telemetry.add_items(1);
        (0..20).for_each(|timer| gpu.timed(&format!("timer_{timer}"), ms(1)));
    }
    eventually("CPU figures", || gauge(&telemetry, "process.cpu.cores"));
    drop(telemetry);
}

#[test]
#[ignore = "builds and starts the real Collector and Prometheus; .ci/run runs it"]
fn the_page_on_scale_has_the_measured_sizes() {
    let received = Program::new().env("RANK", "0").run(rank_of_eight);
    let mut spans = received.spans.clone();
    spans.retain(|span| span.name.starts_with("timer_"));
    spans.truncate(512);
    assert_documented_size(
        "GPU span",
        &ScopeSpans { spans, ..Default::default() }.encode_to_vec(),
        256,
    );
    let mut metrics = MetricsData { resource_metrics: vec![Default::default()] };
    let scopes = &mut metrics.resource_metrics[0].scope_metrics;
    scopes.push(Default::default());
    scopes[0].metrics = received.collections.last().unwrap().clone();
    assert_documented_size("Export of metrics", &metrics.encode_to_vec(), 1);

    let backends = Backends::start();
    sending_to(&backends, "rank").env("RANK", "0").run(rank_of_eight);
    backends
        .series(r#"timer_duration_seconds_count{timer_name="timer_0",timer_clock="gpu"} == 50"#);
    for (row, labels) in [
        ("A timer", r#"timer_name="timer_0""#),
        ("A card", r#"hw_id!="",timer_name="""#),
        ("The rest", r#"hw_id="",timer_name="""#),
    ] {
        assert_documented(row, 1, backends.series(&format!(r#"count({{job="rank",{labels}}})"#)));
    }
}
