//! Gauges of the process, its cgroup and the machine, and the flat snapshot.

use std::fs;
use std::path::PathBuf;
use std::sync::{Barrier, LazyLock};
use std::time::Instant;

use crate::support::*;

/// Preloaded, it shows a program the files in `$FAKE_PROC` in place of those of that name in /proc.
static REDIRECT: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = r#"
        use std::ffi::{CStr, CString, c_char};
        unsafe extern "C" { fn openat(folder: i32, path: *const c_char, flags: i32, ...) -> i32; }
        #[unsafe(no_mangle)]
        unsafe extern "C" fn open64(path: *const c_char, flags: i32, mode: u32) -> i32 {
            let asked = unsafe { CStr::from_ptr(path) }.to_string_lossy();
            let name = asked.strip_prefix("/proc/").and_then(|rest| rest.rsplit('/').next());
            let fake = name.map(|name| format!("{}/{name}", std::env::var("FAKE_PROC").unwrap()));
            let fake = fake.filter(|fake| std::path::Path::new(fake).is_file()).map(|f| CString::new(f).unwrap());
            unsafe { openat(-100, fake.as_ref().map_or(path, |fake| fake.as_ptr()), flags, mode) }
        }"#;
    compile(source, &[], &["--crate-type=cdylib"])
});

/// On a machine with 64 GiB, in a cgroup with no limit of its own, under one with `limit`.
pub fn in_cgroup(version: u8, limit: &str) -> Program {
    if is_the_program() {
        return Program::new();
    }
    let folder = scratch();
    let root = folder.join("tree");
    let (limit_file, usage_file, unlimited, membership, mount) = match version {
        1 => (
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "9223372036854771712",
            "4:memory:",
            "cgroup cgroup rw,memory",
        ),
        _ => ("memory.max", "memory.current", "max", "0::", "cgroup2 cgroup2 rw"),
    };
    for (group, limit) in [("", unlimited), ("pod", limit), ("pod/job", unlimited)] {
        let group = root.join(group);
        fs::create_dir_all(&group).unwrap();
        fs::write(group.join(limit_file), format!("{limit}\n")).unwrap();
        fs::write(group.join(usage_file), format!("{}\n", 128 << 20)).unwrap();
        fs::write(group.join("memory.stat"), "anon 1000\ntotal_rss 1000\n").unwrap();
    }
    let meminfo = "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 58720256 kB\nSwapTotal: 1000 kB\nSwapFree: 900 kB\n";
    fs::write(folder.join("meminfo"), meminfo).unwrap();
    fs::write(folder.join("cgroup"), format!("{membership}/pod/job\n")).unwrap();
    fs::write(folder.join("mountinfo"), format!("36 27 0:32 / {} rw - {mount}\n", root.display()))
        .unwrap();
    Program::new().env("LD_PRELOAD", &*REDIRECT).env("FAKE_PROC", folder)
}

#[test]
#[cfg(target_env = "gnu")]
fn the_tightest_cgroup_limit_is_shown_and_no_limit_is_absent() {
    for (version, limit) in
        [(1, "536870912"), (2, "536870912"), (1, "9223372036854771712"), (2, "max")]
    {
        let outcome = in_cgroup(version, limit).run(|| {
            let telemetry = tracing_gpu::builder().system_gauges(true).init().unwrap();
            eventually("a host sample", || gauge(&telemetry, "process.memory.usage"));
            for n in 48..=50 {
                let _step = telemetry.step(n);
                telemetry.add_items(1);
                sleep(ms(2));
            }
        });
        let (value, limit) =
            (|name| outcome.value(name, &[]), (limit.len() == 9).then_some(512.0 * MIB));
        assert_eq!(value("container.memory.limit"), limit);
        assert_eq!(value("container.memory.usage"), limit.map(|_| 128.0 * MIB));
        assert_eq!(value("system.memory.limit"), Some(65_536.0 * MIB));
        assert_eq!(
            outcome.value("system.memory.usage", &[("system.memory.state", "used")]),
            Some(8192.0 * MIB)
        );
        let share = value("process.memory.usage").unwrap() / limit.unwrap_or(65_536.0 * MIB);
        assert_eq!(value("process.memory.utilization"), Some(share));
        assert!(outcome.stderr.contains(if limit.is_some() {
            "RAM 25%, swap 10%"
        } else {
            "RAM 12%, swap 10%"
        }));
    }
}

fn own_cpu_seconds() -> f64 {
    let nanoseconds = fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    nanoseconds.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

#[test]
fn cpu_use_starts_absent_follows_a_spinning_core_and_falls_when_idle() {
    Program::new().without_export().run(|| {
        let before_init = Instant::now();
        let telemetry = tracing_gpu::builder().system_gauges(true).init().unwrap();
        let (began, cpu_before) = (Instant::now(), own_cpu_seconds());
        let (cores, machine) = loop {
            let values = telemetry.resources("").values;
            if let Some((&cores, &machine)) =
                values.get("process.cpu.cores").zip(values.get("system.cpu.utilization"))
            {
                break (cores, machine);
            }
            assert!(began.elapsed() < AMPLE);
        };
        assert!(before_init.elapsed() >= ms(500), "there is no figure without a window");
        // One core, less what other tests took from this thread.
        assert_near(cores, (own_cpu_seconds() - cpu_before) / began.elapsed().as_secs_f64(), 0.25);
        assert!(cores > 0.0 && machine > 0.0 && machine <= 1.0);
        let figure = |key| gauge(&telemetry, key).unwrap();
        assert!(
            figure("system.cpu.busiest") >= figure("system.cpu.idlest")
                && figure("system.cpu.active.count") >= 1.0
        );
        eventually("an idle process", || {
            (sleep(ms(300)), (figure("process.cpu.cores") < 0.05).then_some(())).1
        });
    });
}

#[test]
fn many_threads_and_samples_take_no_more_descriptors() {
    Program::new().without_export().run(|| {
        let limits = || fs::read_to_string("/proc/self/limits").unwrap();
        let descriptors = || {
            Vec::from_iter(
                fs::read_dir("/proc/self/fd")
                    .unwrap()
                    .flatten()
                    .flat_map(|fd| fs::read_link(fd.path())),
            )
        };
        let (limits_before, count_before) = (limits(), descriptors().len());
        let telemetry = tracing_gpu::builder().system_gauges(true).init().unwrap();
        let (barrier, cuda) = (Barrier::new(501), Gpu::new().cuda);
        std::thread::scope(|threads| {
            (0..500).for_each(|_| drop(threads.spawn(|| barrier.wait())));
            // The first stream of a context makes every sampler read at once.
            while sim::get("nvmlDeviceGetPowerUsage") < 1000 {
                drop(Stream::new(&cuda));
                telemetry.flush(AMPLE);
            }
            eventually("the threads", || {
                gauge(&telemetry, "process.thread.count").filter(|&n| n > 500.0)
            });
            let open = descriptors();
            barrier.wait();
            assert!(open.len() <= count_before + 4, "{open:?}");
            let of_process = |path: &PathBuf| {
                path.strip_prefix("/proc").ok()?.iter().next()?.to_str()?.parse::<u32>().ok()
            };
            assert!(
                open.iter().filter_map(of_process).all(|pid| pid == std::process::id()),
                "{open:?}"
            );
        });
        assert_eq!(limits(), limits_before);
    });
}

/// sysinfo raises the limit once in a process. That it still does so for the program shows that we
/// did not make it raise the limit for a moment either.
#[test]
fn the_limit_on_open_files_stays_and_the_programs_own_sysinfo_is_as_without_us() {
    let soft_limit = || {
        let limits = fs::read_to_string("/proc/self/limits").unwrap();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
        line.split_whitespace().next().unwrap().to_owned()
    };
    Program::new().under("prlimit --nofile=256:512").run(|| {
        let telemetry = tracing_gpu::builder().system_gauges(true).init().unwrap();
        for name in ["process.cpu.cores", "system.cpu.utilization", "system.memory.limit"] {
            eventually(name, || gauge(&telemetry, name));
        }
        drop(telemetry);
        assert_eq!(soft_limit(), "256");

        let own = [sysinfo::get_current_pid().unwrap()];
        sysinfo::System::new().refresh_processes(sysinfo::ProcessesToUpdate::Some(&own), true);
        assert_eq!(soft_limit(), "512");
    });
}

#[test]
fn each_switch_governs_both_the_metrics_and_the_snapshot() {
    let names = [
        "process.cpu.time",
        "process.memory.usage",
        "system.cpu.load_average.5m",
        "system.memory.limit",
    ];
    // The switches are CPU, RAM, process and system.
    for (switches, shown) in [
        ("default", "1100"),
        ("1111", "1111"),
        ("0111", "0101"),
        ("1011", "1010"),
        ("1101", "0011"),
    ] {
        let outcome = Program::new().run_case(switches, |switches| {
            let (builder, on) =
                (tracing_gpu::builder(), |index| switches.as_bytes()[index] == b'1');
            let builder = match switches {
                "default" => builder,
                _ => builder
                    .cpu_gauges(on(0))
                    .ram_gauges(on(1))
                    .process_gauges(on(2))
                    .system_gauges(on(3)),
            };
            let handle = builder.init().unwrap().handle();
            println!(
                "snapshot {}",
                names.map(|name| u8::from(gauge(&handle, name).is_some()).to_string()).concat()
            );
        });
        assert_eq!(
            names.map(|name| u8::from(outcome.metric(name).is_some()).to_string()).concat(),
            shown
        );
        assert!(outcome.stdout.contains(&format!("snapshot {shown}")));
    }
}

#[test]
fn the_snapshot_has_its_step_its_prefix_and_cudas_numbering() {
    Program::new()
        .without_export()
        .sim("devices=2,reversed=1,temperature.0=40,temperature.1=60")
        .run(|| {
            let (telemetry, _gpu) = (init(), Gpu::on_device(0));
            await_gauge(&telemetry, "cuda0/hw.temperature/gpu", Some(60.0));
            await_gauge(&telemetry, "cuda0/gpu.memory.pool.reserved", Some(0.0));
            assert_eq!(telemetry.resources("").step, None);
            let _step = telemetry.step(7);
            let resources = telemetry.resources("resources/");
            assert_eq!(resources.step, Some(7));
            assert_eq!(
                resources.values[&format!("resources/{}/hw.temperature/gpu", sim::uuid(0))],
                40.0
            );
            assert!(
                resources
                    .values
                    .keys()
                    .all(|key| key.starts_with("resources/") && !key.contains("//"))
            );
        });
}

#[test]
fn process_gauges_follow_this_process() {
    let outcome = Program::new().without_driver().run(|| {
        let telemetry = init();
        let ballast = std::hint::black_box(vec![1u8; 200 << 20]);
        let began = Instant::now();
        while own_cpu_seconds() < 0.1 || gauge(&telemetry, "process.cpu.utilization").is_none() {
            assert!(began.elapsed() < AMPLE);
        }
        drop(telemetry);
        drop(ballast);
    });
    let value = |name| outcome.value(name, &[]).unwrap();
    assert!((200.0 * MIB..400.0 * MIB).contains(&value("process.memory.usage")));
    assert!(value("process.memory.virtual") > value("process.memory.usage"));
    assert!((0.05..10.0).contains(&value("process.cpu.time")));
    assert!(value("process.cpu.utilization") > 0.0 && value("process.cpu.utilization") <= 1.0);
    assert!((2.0..20.0).contains(&value("process.thread.count")));
    assert_eq!(outcome.warnings(), [""; 0]);
}
