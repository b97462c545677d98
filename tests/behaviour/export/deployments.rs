//! Export where collectors really live: behind balancers, ingresses and proxies, on sockets, and
//! with certificates that are renewed.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::mpsc;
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
#[ignore = "waits in real time; .ci/run runs it"]
fn a_grpc_flow_that_a_balancer_forgets_is_replaced_within_30_seconds() {
    assert_reconnects("");
}

#[test]
#[ignore = "waits in real time; .ci/run runs it"]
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
    for (place, arrivals) in [("/otlp/traces/", 1), ("../otlp/traces/", 1), (&*elsewhere, 0)] {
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
fn a_loop_of_redirects_ends_after_five() {
    let receiver = Receiver::judging(|_| Answer::Moved(307, "/v1/traces"));
    let outcome = only_traces("").receiver(receiver).run(|| one_by_one(1));
    assert_eq!(outcome.requests.len(), 6);
    outcome.assert_one_warning("307");
}

#[test]
fn a_fragment_does_not_take_the_signals_path_with_it() {
    let program = only_traces("").env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://{address}#team");
    assert_eq!(program.run(|| one_by_one(1)).spans.len(), 1);
}

#[test]
fn no_part_of_an_endpoints_secrets_is_shown_when_the_receiver_repeats_them() {
    for (protocol, rest, is_proxied) in [
        ("http/protobuf", "?user=me@corp.example&key=SECRET", false),
        ("http/protobuf", "?key=SECRET%2Fa+b'c&SECRET2#SECRET3", false),
        ("http/json", "/tenant/SECRET", false),
        ("http/protobuf", "/tenant/SE:CR%C3%A9T", false),
        ("http/protobuf", "", true),
        ("grpc", "/tenant/SECRET?key=SECRET2", false),
    ] {
        let receiver = Receiver::answering(|signal, _| match signal {
            "traces" => Answer::Echo,
            _ => Answer::Accept,
        });
        let url = receiver.url();
        let proxy = if is_proxied { "http://SECRET1:SECRET%402@{address}" } else { "" };
        let outcome = (Program::new().protocol(protocol).receiver(receiver))
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("{url}{rest}"))
            .env("HTTP_PROXY", proxy)
            .env("RUST_LOG", "trace")
            .env("TRACING_GPU_FILTER", "trace")
            .run(|| {
                let telemetry = init();
                drop(info_span!("work").entered());
                telemetry.flush(AMPLE);
                tracing::info!("{telemetry:?}");
            });
        outcome.assert_one_warning("denied");
        outcome.assert_one_warning(&url);
        assert_eq!(outcome.logs.len(), 1, "{rest}");
        let all = format!("{}{}{:?}", outcome.stdout, outcome.stderr, outcome.logs);
        // The last is the start of the proxy's credentials in base64.
        for secret in ["SECRET", "SE:CR", "CRé", "CR%", "corp", "U0VDUkVU"] {
            assert_eq!(all.lines().find(|line| line.contains(secret)), None, "{rest}");
        }
    }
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
fn a_proxy_is_told_the_whole_url_and_may_itself_be_behind_tls() {
    let (seen, targets) = mpsc::channel();
    let proxy = Receiver::judging(move |request| {
        seen.send(request.target.clone()).unwrap();
        Answer::Accept
    });
    let (receiver, authority) = (Receiver::accepting(), TestAuthority::new());
    let through = |proxy: &Receiver| {
        (only_traces("").env("HTTP_PROXY", proxy.url()))
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url())
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file)
            .run(|| one_by_one(1));
        proxy.take().spans.len()
    };
    assert_eq!([through(&proxy), through(&Receiver::secure(&authority))], [1, 1]);
    assert_eq!(Vec::from_iter(targets.try_iter()), [format!("{}/v1/traces", receiver.url())]);
}

/// Answers a SOCKS 4 or 5 handshake. Returns the credentials, host and port that it was given.
fn socks_handshake(mut near: &TcpStream) -> (String, String, u16) {
    fn take<const N: usize>(from: &mut impl Read) -> [u8; N] {
        let mut bytes = [0; N];
        from.read_exact(&mut bytes).unwrap();
        bytes
    }
    fn counted(from: &mut impl Read) -> String {
        let [length] = take(from);
        std::io::read_to_string(from.take(length.into())).unwrap()
    }
    let from = &mut BufReader::new(near);
    if take(from) == [4] {
        let ([_], port, address) = (take(from), take(from), Ipv4Addr::from(take::<4>(from)));
        let mut texts = from.split(0).map(|text| String::from_utf8(text.unwrap()).unwrap());
        let user = texts.next().unwrap();
        let has_name = address.octets()[0] == 0;
        let host = if has_name { texts.next().unwrap() } else { address.to_string() };
        near.write_all(&[0, 90, 0, 0, 0, 0, 0, 0]).unwrap();
        return (user, host, u16::from_be_bytes(port));
    }
    assert_eq!(counted(from), "\x02", "it should offer a password");
    near.write_all(&[5, 2]).unwrap();
    let ([_], user, password) = (take(from), counted(from), counted(from));
    near.write_all(&[1, 0]).unwrap();
    let host = match take(from) {
        [5, 1, 0, 1] => Ipv4Addr::from(take::<4>(from)).to_string(),
        [5, 1, 0, 4] => Ipv6Addr::from(take::<16>(from)).to_string(),
        _ => counted(from),
    };
    let port = u16::from_be_bytes(take(from));
    near.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
    (format!("{user}:{password}"), host, port)
}

#[test]
fn http_and_https_go_through_each_kind_of_socks_proxy() {
    let authority = TestAuthority::new();
    for (scheme, is_secure, credentials, hosts) in [
        ("socks4", false, "", &["127.0.0.1"][..]),
        ("socks4a", false, "", &["localhost"]),
        ("socks5", false, "me:pw", &["127.0.0.1", "::1"]),
        ("socks5h", false, "me:pw", &["localhost"]),
        ("socks5h", true, "me:pw", &["127.0.0.1"]),
    ] {
        let receiver = if is_secure { Receiver::secure(&authority) } else { Receiver::accepting() };
        let (address, listener) = (receiver.address(), TcpListener::bind("127.0.0.1:0").unwrap());
        let proxy = format!("{scheme}://me:pw@{}", listener.local_addr().unwrap());
        let (far_address, (asked, handshakes)) = (address.clone(), mpsc::channel());
        std::thread::spawn(move || {
            let (near, _) = listener.accept().unwrap();
            asked.send(socks_handshake(&near)).unwrap();
            let far = TcpStream::connect(far_address).unwrap();
            std::thread::scope(|threads| {
                threads.spawn(|| std::io::copy(&mut &far, &mut &near));
                _ = std::io::copy(&mut &near, &mut &far);
                far.shutdown(std::net::Shutdown::Both)
            })
        });
        // The certificate is for the address.
        let url = receiver.url().replace("http://127.0.0.1", "http://localhost");
        let outcome = (only_traces("").receiver(receiver).env("ALL_PROXY", proxy))
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", url)
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", &authority.pem_file)
            .run(|| one_by_one(2));
        assert_eq!(outcome.spans.len(), 2, "{scheme}");
        let (given, host, port) = handshakes.try_recv().unwrap();
        assert_eq!((&*given, format!("127.0.0.1:{port}")), (credentials, address), "{scheme}");
        assert!(hosts.contains(&&*host), "{scheme}: {host}");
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
#[ignore = "waits in real time; .ci/run runs it"]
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
    let files = ["rules.yaml", "dashboard-serving.json", "dashboard-training.json"];
    let queries = files.map(|name| read(&format!("collector-config/{name}"))).concat();
    let manual = read("docs/backends.md");
    let promoted =
        manual.lines().find(|line| line.trim().starts_with("promote_resource_attributes:"));
    let keys = outcome.resources[0].attributes.iter().map(|pair| &pair.key);
    let used = Vec::from_iter(keys.filter(|key| queries.contains(&key.replace('.', "_"))));
    assert!(used.len() > 1 && used.iter().all(|key| promoted.unwrap().contains(*key)), "{used:?}");
}
