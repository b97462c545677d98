//! A process that ends without dropping the guard: by `exit` or by a signal.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};

use libc::{SIGHUP, SIGINT, SIGTERM, c_int};
use tracing_gpu::Telemetry;

use crate::support::*;

/// The manual says 3 s. A full shutdown's 5 s, or a request's 10 s, would be beyond this.
const DEADLINE_WITH_MARGIN: f64 = 4.8;

/// Nothing is due for export in the test's time, so whatever arrives was sent by the ending.
fn slow_to_export() -> Program {
    let delays =
        ["OTEL_BSP_SCHEDULE_DELAY", "OTEL_BLRP_SCHEDULE_DELAY", "OTEL_METRIC_EXPORT_INTERVAL"];
    delays.iter().fold(Program::new().may_fail(), |program, name| program.env(name, "600000"))
}

/// Leaves 30 kernels of 10 ms on the device, and logs an error.
fn work_and_fail(telemetry: &Telemetry) -> Gpu {
    telemetry.on_reclaim("hook", || {
        println!("the hook ran");
        None
    });
    let gpu = Gpu::new();
    gpu.hold();
    for n in 1..=30 {
        let _step = telemetry.step(n);
        gpu.timed("work", ms(10));
    }
    sim::release();
    tracing::error!("the last words");
    gpu
}

#[track_caller]
fn assert_all_arrived(outcome: &Outcome) {
    assert_eq!(["step", "work", "work [gpu]"].map(|name| outcome.named(name).len()), [30; 3]);
    assert_near(outcome.value("gpu.time", &[("timer.name", "work")]).unwrap(), 0.3, 1e-4);
    assert!(outcome.temperature(&sim::uuid(0)).is_some());
    assert!(format!("{:?}", outcome.logs).contains("the last words"));
    assert_eq!(outcome.warnings(), [""; 0]);
}

#[track_caller]
fn assert_no_reclaim(outcome: &Outcome) {
    assert!(!outcome.stdout.contains("the hook ran"));
    assert_eq!(outcome.named("garbage_collection").len(), 0);
}

/// Whether the kernel says that this process has a handler for `signal`.
fn is_caught(signal: c_int) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() >> (signal - 1) & 1 == 1
}

fn await_our_handlers() {
    eventually("our handlers", || {
        [SIGTERM, SIGINT, SIGHUP].into_iter().all(is_caught).then_some(())
    });
}

fn send(signal: c_int) {
    // SAFETY: these have no preconditions, and the process is this one.
    assert_eq!(unsafe { libc::kill(libc::getpid(), signal) }, 0);
}

fn end_by(ending: &str) -> ! {
    println!("ending at {}", wall_seconds());
    match ending {
        "exit" => std::process::exit(3),
        "SIGTERM" => send(SIGTERM),
        "SIGHUP" => send(SIGHUP),
        _ => send(SIGINT),
    }
    sleep(AMPLE);
    panic!("it has outlived {ending}");
}

#[track_caller]
fn assert_ended_by(outcome: &Outcome, ending: &str) {
    let expected = match ending {
        "exit" => (Some(3), None),
        "SIGTERM" => (None, Some(SIGTERM)),
        "SIGHUP" => (None, Some(SIGHUP)),
        _ => (None, Some(SIGINT)),
    };
    assert_eq!((outcome.status.code(), outcome.status.signal()), expected, "{ending}");
}

#[test]
fn exit_and_signals_deliver_everything_run_no_hook_and_keep_their_status() {
    for (ending, protocol) in [
        ("exit", "http/protobuf"),
        ("exit", "grpc"),
        ("SIGTERM", "http/protobuf"),
        ("SIGINT", "grpc"),
        ("SIGHUP", "http/json"),
    ] {
        let outcome = slow_to_export().protocol(protocol).run_case(ending, |ending| {
            let telemetry = init();
            (ending != "exit").then(await_our_handlers);
            let _gpu = work_and_fail(&telemetry);
            let _open = info_span!("open").entered();
            end_by(ending);
        });
        assert_ended_by(&outcome, ending);
        assert_all_arrived(&outcome);
        assert_no_reclaim(&outcome);
        assert!(outcome.span("open").flag("timer.unfinished"));
    }
}

#[test]
fn a_guard_in_a_static_delivers_when_main_returns_under_init_and_beside_a_subscriber() {
    for set_up in [
        "tracing_gpu::init().unwrap()",
        "{ let (guard, layer) = tracing_gpu::builder().build_layer().unwrap();
           registry().with(layer).init();
           guard }",
    ] {
        let source = r#"
            #![allow(unused_imports)]
            use tracing_gpu::tracing_subscriber::{prelude::*, registry};
            static GUARD: std::sync::OnceLock<tracing_gpu::Telemetry> = std::sync::OnceLock::new();
            fn main() {
                GUARD.set(SET_UP).unwrap();
                drop(tracing_gpu::tracing::info_span!("work").entered());
                tracing_gpu::tracing::error!("the last words");
            }"#;
        let binary = compile(&source.replace("SET_UP", set_up), &["tracing_gpu"], &[]);
        let outcome = slow_to_export().run_binary(&binary, &[]);
        assert!(outcome.status.success());
        assert_eq!((outcome.named("work").len(), outcome.logs.len()), (1, 1));
        assert_eq!(outcome.histogram("work", "host").unwrap().count, 1);
    }
}

#[test]
fn no_driver_is_called_once_its_exit_handler_has_run() {
    /// It is registered first and so runs last, for longer than a sampler sleeps.
    extern "C" fn linger() {
        sleep(ms(1500));
        println!("late calls: {}", sim::get("calls_during_exit"));
    }
    side_by_side(&["exported", "not exported"], |case| {
        let program = Program::new().may_fail();
        let program = if case == "exported" { program } else { program.without_export() };
        let outcome = program.run(|| {
            // SAFETY: the handler does not unwind or exit.
            unsafe { libc::atexit(linger) };
            let (_telemetry, gpu) = (init(), Gpu::new());
            eventually("a sample", || (sim::get("cuMemPoolGetAttribute") > 0).then_some(()));
            gpu.hold();
            gpu.timed("pending", ms(1));
            end_by("exit");
        });
        assert_ended_by(&outcome, "exit");
        assert_eq!(outcome.printed::<i64>("late calls: "), 0);
    });
}

#[test]
fn an_ending_keeps_its_deadline_whatever_hangs() {
    let cases = [
        "exit receiver",
        "exit driver",
        "exit stream",
        "exit console",
        "SIGTERM receiver",
        "SIGTERM driver",
    ];
    side_by_side(&cases, |case| {
        let mut program = slow_to_export();
        if case.ends_with("receiver") {
            program = program.receiver(Receiver::answering(|_, _| Answer::Never));
        }
        let outcome = program.run_case(case, |case| {
            let (ending, what_hangs) = case.split_once(' ').unwrap();
            let (_telemetry, gpu) = (init(), Gpu::new());
            await_our_handlers();
            drop(info_span!("on the host"));
            (what_hangs != "receiver").then(|| gpu.hold());
            gpu.timed("work", ms(1));
            if what_hangs == "driver" {
                sim::set("hang", 1);
                sim::block("cuEventQuery", 0, true);
                sim::await_a_blocked_call();
            }
            let _console = (what_hangs == "console").then(|| std::io::stderr().lock());
            end_by(ending);
        });
        let took = wall_seconds() - outcome.printed::<f64>("ending at ");
        assert!(took < DEADLINE_WITH_MARGIN, "{case} took {took} s");
        assert_ended_by(&outcome, case.split_once(' ').unwrap().0);
        if !case.ends_with("receiver") {
            assert_eq!(outcome.named("on the host").len(), 1, "{case}");
            assert_eq!(outcome.span("work").untimed(), "timeout");
        }
    });
}

/// Installs a handler for SIGTERM through `library`, and returns a wait for that signal.
fn handle_with(library: &str) -> Box<dyn FnOnce()> {
    match library {
        "tokio" => {
            use tokio::signal::unix::{SignalKind, signal};
            let runtime = tokio::runtime::Runtime::new().unwrap();
            let mut signals = runtime.block_on(async { signal(SignalKind::terminate()) }).unwrap();
            Box::new(move || runtime.block_on(signals.recv()).unwrap())
        }
        "ctrlc" => {
            let (sender, signals) = mpsc::channel();
            ctrlc::set_handler(move || sender.send(()).unwrap()).unwrap();
            Box::new(move || signals.recv().unwrap())
        }
        _ => {
            let has_come = Arc::new(AtomicBool::new(false));
            signal_hook::flag::register(SIGTERM, has_come.clone()).unwrap();
            Box::new(move || {
                eventually("SIGTERM", || has_come.load(Ordering::SeqCst).then_some(()))
            })
        }
    }
}

#[test]
fn a_programs_own_handler_decides_whether_it_came_before_ours_or_after() {
    let cases = [
        "tokio early",
        "tokio late",
        "ctrlc early",
        "ctrlc late",
        "signal-hook early",
        "signal-hook late",
    ];
    side_by_side(&cases, |case| {
        let outcome = slow_to_export().run_case(case, |case| {
            let (library, when) = case.split_once(' ').unwrap();
            let early = (when == "early").then(|| handle_with(library));
            let telemetry = init();
            sleep(ms(1200));
            await_our_handlers();
            let wait = early.unwrap_or_else(|| handle_with(library));
            send(SIGTERM);
            wait();
            sleep(ms(500));
            let _gpu = work_and_fail(&telemetry);
            drop(telemetry);
            assert!(is_caught(SIGTERM), "the program's handler is gone");
        });
        assert!(outcome.status.success(), "{case}");
        assert_all_arrived(&outcome);
    });
}

#[test]
fn a_signal_is_free_at_start_up_and_again_after_shutdown() {
    for case in ["start-up", "shutdown"] {
        Program::new().run_case(case, |case| {
            let mut telemetry = Some(init());
            if case == "shutdown" {
                await_our_handlers();
                drop(telemetry.take());
            }
            ctrlc::try_set_handler(|| ()).unwrap();
        });
    }
}

#[test]
fn no_signal_is_taken_that_is_ignored_or_with_nothing_to_export_or_when_told_not_to() {
    side_by_side(&["ignored", "no export", "no processor", "told not to"], |case| {
        let program = Program::new();
        let program = if case == "no export" { program.without_export() } else { program };
        program.run_case(case, |case| {
            if case == "ignored" {
                for signal in [SIGTERM, SIGINT] {
                    // SAFETY: ignoring a signal runs no code.
                    unsafe { libc::signal(signal, libc::SIG_IGN) };
                }
            }
            let builder = tracing_gpu::builder().flush_on_signal(case != "told not to");
            let _telemetry = match case {
                "no processor" => builder.build_parts().unwrap().0,
                _ => builder.init().unwrap(),
            };
            sleep(ms(2500));
            assert!(!is_caught(SIGTERM) && !is_caught(SIGINT));
        });
    });
}

#[test]
fn a_forked_child_dies_of_its_signal_and_its_parent_goes_on() {
    let outcome = slow_to_export().run(|| {
        let telemetry = init();
        await_our_handlers();
        let mut status = 0;
        // SAFETY: the child only waits for its signal, and the pointer is to a live local.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::sleep(20);
                libc::_exit(0);
            }
            libc::kill(child, SIGTERM);
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(std::process::ExitStatus::from_raw(status).signal(), Some(SIGTERM));
        sleep(ms(200));
        let _gpu = work_and_fail(&telemetry);
        drop(telemetry);
    });
    assert!(outcome.status.success());
    assert_all_arrived(&outcome);
}

#[test]
#[ignore = "needs a PID namespace; .ci/run runs it"]
fn process_1_flushes_and_carries_on() {
    let container = "unshare --user --map-root-user --pid --fork --mount-proc";
    let outcome = slow_to_export().under(container).run(|| {
        assert_eq!(std::process::id(), 1);
        let telemetry = init();
        await_our_handlers();
        let gpu = work_and_fail(&telemetry);
        send(SIGTERM);
        sleep(ms(3500));
        gpu.timed("later", ms(1));
        send(SIGTERM);
        sleep(ms(3500));
        // SAFETY: it has no preconditions. Like the SIGKILL that would follow, it runs nothing.
        unsafe { libc::_exit(7) };
    });
    assert_eq!(outcome.status.code(), Some(7));
    assert_all_arrived(&outcome);
    assert_eq!(outcome.named("later [gpu]").len(), 1);
}

#[test]
fn a_timeline_and_a_span_processor_of_the_applications_get_the_last_spans() {
    static KEPT: OnceLock<Kept> = OnceLock::new();
    extern "C" fn count() {
        println!(
            "kept: {:?}",
            ["gpu.duration", "timer.unfinished"].map(|key| KEPT.get().unwrap().having(key))
        );
    }
    let path = scratch().join("timeline.json");
    let outcome = slow_to_export().without_export().env("TRACING_GPU_TIMELINE", &path).run(|| {
        // SAFETY: the handler does not exit.
        unsafe { libc::atexit(count) };
        let (telemetry, parts) = tracing_gpu::builder().build_parts().unwrap();
        let provider = provider_of(parts.span_processor(KEPT.get_or_init(Kept::default).batched()));
        install(&parts, &provider);
        let _gpu = work_and_fail(&telemetry);
        let _open = info_span!("open").entered();
        end_by("exit");
    });
    assert_ended_by(&outcome, "exit");
    assert_eq!(outcome.printed::<[usize; 2]>("kept: "), [30, 1]);
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    // Each is on its thread's track and on its stream's.
    assert_eq!(events.iter().filter(|event| event["name"] == "work").count(), 60);
}

#[test]
fn a_signal_in_a_busy_loop_loses_nothing_from_before_it_and_raises_no_warning() {
    let outcome = slow_to_export().run(|| {
        let (telemetry, gpu) = (init(), Gpu::new());
        await_our_handlers();
        for n in 1..100_000 {
            (n == 101).then(|| send(SIGTERM));
            let _step = telemetry.step(n);
            gpu.timed("work", ms(2));
            sleep(ms(1));
        }
    });
    assert_ended_by(&outcome, "SIGTERM");
    assert!(outcome.named("work")[..100].iter().all(|span| span.has("gpu.duration")));
    assert_eq!(outcome.warnings(), [""; 0]);
}

#[test]
fn an_exit_from_a_signal_handler_that_interrupts_malloc_ends_in_time() {
    extern "C" fn exit_at_once(_: c_int) {
        // SAFETY: POSIX does not allow it here, but many programs do it and get away with it.
        unsafe { libc::exit(3) };
    }
    side_by_side(&["1", "2", "3", "4"], |_| {
        let outcome = slow_to_export().patience(AMPLE).run(|| {
            let (_telemetry, _blocks) = (init(), example_support::fragment_heap(64 << 20));
            // SAFETY: these have no preconditions, and the thread outlives the signal.
            unsafe {
                libc::signal(SIGTERM, exit_at_once as extern "C" fn(c_int) as usize);
                let busy = libc::pthread_self();
                std::thread::spawn(move || (sleep(ms(200)), libc::pthread_kill(busy, SIGTERM)));
                loop {
                    // It holds the lock of this thread's heap for nearly all of its time.
                    libc::malloc_trim(0);
                }
            }
        });
        assert_ended_by(&outcome, "exit");
    });
}

#[test]
fn a_broken_pipe_or_an_abort_after_the_signal_changes_nothing() {
    for case in ["pipe", "abort"] {
        let outcome = slow_to_export().run_case(case, |case| {
            let telemetry = init();
            await_our_handlers();
            let _gpu = work_and_fail(&telemetry);
            let (reader, mut writer) = std::io::pipe().unwrap();
            drop(reader);
            // SAFETY: it has no preconditions. Unlike `kill`, it returns only after the handler.
            unsafe { libc::raise(SIGINT) };
            if case == "pipe" {
                std::io::Write::write_all(&mut writer, b"step 31").unwrap();
            }
            std::process::abort();
        });
        assert_ended_by(&outcome, "SIGINT");
        assert_all_arrived(&outcome);
        assert!(!outcome.stderr.contains("panicked"));
    }
}
