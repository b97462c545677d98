//! Export where collectors really live: behind balancers, ingresses and proxies, on sockets, and
//! with certificates that are renewed.

use std::time::Instant;

use crate::support::*;

const TOKEN: (&str, &str) = ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer hunter2,team=a");

fn only_traces(protocol: &str) -> Program {
    let program = Program::new().protocol(protocol).env("OTEL_METRICS_EXPORTER", "none");
    program.env("OTEL_LOGS_EXPORTER", "none").env(TOKEN.0, TOKEN.1)
}

/// Sends each of `count` spans in a request of its own, and prints how many were lost.
fn one_by_one(count: usize) {
    let telemetry = init();
    for _ in 0..count {
        drop(info_span!("work").entered());
        telemetry.flush(AMPLE);
    }
    println!("lost {}.", telemetry.shutdown(AMPLE).spans_lost);
}

fn assert_reconnects(attempt_timeout: &str) {
    let receiver = Receiver::accepting();
    let balancer = Relay::forgetting_a_flow(receiver.address(), 20_000);
    let program = only_traces("grpc").env("OTEL_EXPORTER_OTLP_TIMEOUT", attempt_timeout);
    program.env("OTEL_EXPORTER_OTLP_ENDPOINT", &balancer.url).run(|| {
        let telemetry = init();
        for count in [20, 1980] {
            (0..count).for_each(|_| drop(info_span!("work").entered()));
            assert!(telemetry.flush(AMPLE));
        }
    });
    assert_eq!(receiver.take().spans.len(), 2000);
    assert!(balancer.connections.lock().unwrap().len() > 1);
}

#[test]
fn a_grpc_flow_that_a_balancer_forgets_is_replaced_within_30_seconds() {
    assert_reconnects("");
}

#[test]
fn keep_alive_finds_a_forgotten_flow_even_if_attempts_have_no_time_limit() {
    assert_reconnects("0");
}

#[test]
fn an_ingresss_error_page_is_tried_again() {
    for protocol in PROTOCOLS {
        let receiver = Receiver::answering(|_, earlier| {
            [502, 503, 429].get(earlier).map_or(Answer::Accept, |&status| Answer::Page(status))
        });
        let outcome = only_traces(protocol).receiver(receiver).run(|| one_by_one(1));
        assert_eq!((outcome.spans.len(), outcome.warnings().len()), (1, 3));
        assert!(
            outcome.warnings()[0].contains("502 Bad Gateway") && !outcome.stderr.contains("<h")
        );
    }
}

#[test]
fn a_sign_in_page_is_no_success() {
    for protocol in WITH_JSON {
        for (answer, words) in [(Answer::Page(200), "web page"), (Answer::Moved(302, "/in"), "302")]
        {
            let program = only_traces(protocol).receiver(Receiver::judging(move |_| answer));
            let outcome = program.run(|| one_by_one(2));
            outcome.assert_one_warning(words);
            assert!(outcome.stdout.contains("lost 2.") && outcome.requests.len() == 2);
        }
    }
}

#[test]
fn a_redirect_is_followed_only_on_the_same_server() {
    let other = Receiver::accepting();
    let elsewhere = format!("{}/v1/traces", other.url()).leak();
    for (place, arrivals) in [("/otlp/traces/", 1), (&*elsewhere, 0)] {
        let policy = move |request: &Seen| match &*request.path {
            "/v1/traces" => Answer::Moved(308, place),
            _ => Answer::Accept,
        };
        let outcome = only_traces("").receiver(Receiver::judging(policy)).run(|| one_by_one(1));
        assert_eq!((outcome.spans.len(), outcome.warnings().len()), (arrivals, 1 - arrivals));
    }
    assert!(other.take().requests.is_empty());
}

#[test]
fn a_signals_own_url_is_used_as_it_is() {
    let own = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://{address}/otlp/traces/");
    let outcome = only_traces("").env(own.0, own.1).run(|| one_by_one(1));
    assert_eq!((outcome.spans.len(), outcome.requests.len()), (1, 1));
}

#[test]
fn each_distinct_cause_is_told_once_in_the_receivers_words_without_secrets() {
    for protocol in WITH_JSON {
        let receiver = Receiver::answering(|_, earlier| match earlier {
            0 | 1 => Answer::Because(400, "a daily quota is \u{1b}spent"),
            2 => Answer::Because(400, "traces are too old"),
            _ => Answer::Because(401, "Bearer token has expired"),
        });
        let outcome = only_traces(protocol).receiver(receiver).run(|| one_by_one(9));
        let [quota, old, token] = outcome.warnings()[..] else { panic!("{}", outcome.stderr) };
        assert!(
            quota.contains(r"daily quota is \u{1b}spent") && old.contains("traces are too old")
        );
        assert!(token.contains("Bearer token has expired") && token.contains(" of …)"));
        assert!(token.contains(if protocol == "grpc" { "Unauthenticated" } else { "401" }));
        assert!(!outcome.stderr.contains("hunter2") && outcome.stdout.contains("lost 9."));
    }
}

#[test]
fn json_and_compressed_requests_are_split_and_their_partial_successes_counted() {
    for (protocol, compression) in
        [("http/json", ""), ("http/json", "gzip"), ("", "gzip"), ("grpc", "gzip")]
    {
        let policy = |request: &Seen| match request.earlier {
            _ if request.bytes > 20_000 => Answer::TooLarge,
            _ => Answer::AllBut(1),
        };
        let program = only_traces(protocol).env("OTEL_EXPORTER_OTLP_COMPRESSION", compression);
        let outcome = program.receiver(Receiver::judging(policy)).run(|| {
            let (telemetry, mut random) = (init(), fastrand::Rng::with_seed(1));
            for _ in 0..100 {
                drop(info_span!(
                    "work",
                    text = String::from_iter((0..1000).map(|_| random.alphanumeric()))
                ));
            }
            println!("lost {}.", telemetry.shutdown(AMPLE).spans_lost);
        });
        assert!((80..97).contains(&outcome.spans.len()));
        assert!(outcome.stdout.contains(&format!("lost {}.", 100 - outcome.spans.len())));
        outcome.assert_one_warning("1 of a batch: \"too old, for …\"");
    }
}

#[test]
fn http_goes_through_the_proxy_unless_its_host_is_exempt() {
    for (variable, exempt) in
        [("HTTP_PROXY", ""), ("http_proxy", "other"), ("HTTP_PROXY", "127.0.0.1")]
    {
        // To a proxy for plain HTTP, a request looks just as it does to a receiver.
        let proxy = Receiver::accepting();
        let program = only_traces("").env(variable, proxy.url().replace("//", "//me:pw@"));
        let (outcome, proxied) =
            (program.env("NO_PROXY", exempt).run(|| one_by_one(1)), proxy.take());
        let is_direct = exempt == "127.0.0.1";
        assert_eq!(
            [outcome.spans.len(), proxied.spans.len()],
            [is_direct, !is_direct].map(usize::from)
        );
        assert!(proxied.requests.iter().all(|(_, h)| h["proxy-authorization"] == "Basic bWU6cHc="));
    }
}

#[test]
fn https_is_tunnelled_through_the_proxy_on_both_protocols() {
    let authority = TestAuthority::new();
    for protocol in PROTOCOLS {
        let receiver = Receiver::secure(&authority);
        let (proxy, asked) =
            (Relay::tunnelling(receiver.address()), format!("CONNECT {} ", receiver.address()));
        let outcome = (only_traces(protocol).receiver(receiver))
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file)
            .env("HTTPS_PROXY", proxy.url.replace("//", "//me:pw@"))
            .run(|| one_by_one(2));
        let [head] = &proxy.connections.lock().unwrap().clone()[..] else {
            panic!("not one tunnel")
        };
        assert!(outcome.spans.len() == 2 && head.starts_with(&asked) && head.contains("bWU6cHc="));
    }
}

#[test]
fn all_signals_reach_a_unix_socket_on_every_protocol() {
    for (protocol, prefix) in WITH_JSON.into_iter().zip(["unix://", "unix://", "UNIX:"]) {
        // The path of a socket has at most 107 bytes.
        let path = std::env::temp_dir().join(format!("otlp-{:x}.sock", fastrand::u64(..)));
        let program = || Program::new().protocol(protocol);
        let program = if is_the_program() {
            program()
        } else {
            program().receiver(Receiver::on_socket(&path))
        };
        let outcome = program
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("{prefix}{}", path.display()))
            .run(|| {
                let _telemetry = init();
                info_span!("work").in_scope(|| tracing::info!("hello"));
            });
        std::fs::remove_file(path).unwrap();
        assert_eq!((outcome.spans.len(), outcome.logs.len()), (1, 1));
        assert!(outcome.histogram("work", "host").is_some() && outcome.warnings().is_empty());
    }
}

#[test]
fn a_renewed_client_certificate_is_used_and_a_half_written_one_is_not() {
    let (theirs, former) = (TestAuthority::new(), TestAuthority::new());
    for protocol in PROTOCOLS {
        let file = scratch().join("client.pem");
        std::fs::copy(&former.client_file, &file).unwrap();
        let outcome = (only_traces(protocol).receiver(Receiver::mutual(&theirs)))
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", &theirs.pem_file)
            .env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", &file)
            .env("OTEL_EXPORTER_OTLP_CLIENT_KEY", &file)
            .env("RENEWED", &theirs.client_file)
            .run(|| {
                let [file, renewed] = ["OTEL_EXPORTER_OTLP_CLIENT_KEY", "RENEWED"]
                    .map(|name| std::env::var(name).unwrap());
                let telemetry = init();
                drop(info_span!("refused at first").entered());
                assert!(!telemetry.flush(ms(1000)));
                std::fs::copy(renewed, &file).unwrap();
                assert!(telemetry.flush(AMPLE));
                std::fs::write(&file, "-----BEGIN").unwrap();
                drop(info_span!("with the last good one").entered());
                assert!(telemetry.flush(AMPLE));
            });
        assert!(outcome.spans.len() == 2 && outcome.stderr.contains("earlier certificates stay"));
    }
}

/// Keeps this process from starting threads, or lets it again.
fn forbid_threads(is_forbidden: bool) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are to a live local, and the other calls have no preconditions.
    unsafe {
        // The limit does not bind root. The saved id lets us become root again.
        if libc::getuid() == 0 || !is_forbidden {
            let user = if is_forbidden { 65_534 } else { 0 };
            libc::setresuid(user, user, 0);
        }
        assert_eq!(libc::getrlimit(libc::RLIMIT_NPROC, &mut limit), 0);
        limit.rlim_cur = if is_forbidden { 0 } else { limit.rlim_max };
        assert_eq!(libc::setrlimit(libc::RLIMIT_NPROC, &limit), 0);
    }
    let is_refused = std::thread::Builder::new().spawn(|| ()).is_err();
    assert_eq!(is_refused, is_forbidden, "this test needs a system that enforces RLIMIT_NPROC");
}

#[test]
fn seven_seconds_in_which_no_thread_can_look_up_the_host_lose_nothing() {
    for protocol in PROTOCOLS {
        let receiver = Receiver::accepting();
        let by_name = receiver.url().replace("127.0.0.1", "localhost");
        let program = only_traces(protocol).receiver(receiver).without_driver();
        let outcome = program.env("OTEL_EXPORTER_OTLP_ENDPOINT", by_name).run(|| {
            // This is what `panic = "abort"` would do.
            std::panic::set_hook(Box::new(|panic| {
                eprintln!("{panic}");
                std::process::abort()
            }));
            let (telemetry, began) = (init(), Instant::now());
            forbid_threads(true);
            (0..100).for_each(|_| drop(info_span!("work").entered()));
            sleep(ms(7000).saturating_sub(began.elapsed()));
            forbid_threads(false);
            assert!(telemetry.flush(AMPLE));
        });
        assert_eq!(outcome.spans.len(), 100);
        outcome.assert_one_warning("cannot send traces");
    }
}

#[test]
fn lost_logs_and_data_points_are_counted_in_metrics() {
    for protocol in PROTOCOLS {
        let receiver = Receiver::answering(|signal, earlier| match (signal, earlier) {
            ("logs", _) => Answer::Reject,
            ("metrics", 0) => Answer::KeepAndReject,
            _ => Answer::Accept,
        });
        let outcome = Program::new().protocol(protocol).receiver(receiver).run(|| {
            let telemetry = init();
            (0..3).for_each(|_| tracing::info!("hello"));
            telemetry.flush(AMPLE);
        });
        let lost = |name| outcome.value(name, &[("error.type", "rejected")]).unwrap() as usize;
        // A point is the one message in a collection that has a start time.
        let points =
            format!("{:?}", outcome.collections[0]).matches("start_time_unix_nano").count();
        assert_eq!([lost("tracing_gpu.logs_lost"), lost("tracing_gpu.metrics_lost")], [3, points]);
    }
}

/// Prometheus's own receiver makes labels only of the resource attributes that it is told to.
#[test]
fn the_manual_promotes_every_resource_attribute_that_the_rules_and_dashboard_use() {
    let outcome =
        Program::new().env("RANK", "0").env("LOCAL_RANK", "0").env("WORLD_SIZE", "1").run(one_span);
    let read = |path: &str| std::fs::read_to_string(repository().join(path)).unwrap();
    let queries = read("collector-config/rules.yaml") + &read("collector-config/dashboard.json");
    let manual = read("docs/backends.md");
    let promoted =
        manual.lines().find(|line| line.trim().starts_with("promote_resource_attributes:"));
    let keys = outcome.resources[0].attributes.iter().map(|pair| &pair.key);
    let used = Vec::from_iter(keys.filter(|key| queries.contains(&key.replace('.', "_"))));
    assert!(used.len() > 1 && used.iter().all(|key| promoted.unwrap().contains(*key)), "{used:?}");
}
