//! Whole programs: the examples, the README's, and one built with `panic=abort`.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::support::*;

/// Wraps the legacy stream if it has no other, as a program with its own bindings might.
static ABORTING: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = r#"
        fn main() {
            let telemetry = tracing_gpu::init().unwrap();
            let context = example_support::open_device(0);
            let gpu = match &context {
                Ok(context) => tracing_gpu::Stream::new(&context.default_stream()),
                Err(_) => unsafe { tracing_gpu::Stream::from_raw(std::ptr::null_mut()) },
            };
            for n in 149..=151 {
                let _step = telemetry.step(n);
                let _work = tracing_gpu::tracing::info_span!("work", gpu.stream = gpu.id()).entered();
            }
            drop(telemetry);
        }"#;
    compile(source, &["tracing_gpu", "example_support"], &["-Cpanic=abort"])
});

/// With this driver, a program and both examples run to their end and give one reason each.
pub fn assert_survivable(program: impl Fn() -> Program, our_reason: &str, examples_reason: &str) {
    let outcome = program().run_binary(&ABORTING, &[]);
    assert!(outcome.named("work").iter().map(|span| span.untimed()).eq(["no_driver"; 3]));
    assert!(!outcome.reclaim("step").has("reclaim.gpu.freed"));
    assert!(outcome.value("process.memory.usage", &[]).is_some());
    assert_eq!(outcome.stderr.lines().count(), 1);
    outcome.assert_one_warning(our_reason);

    let train = program().run_binary(example("train"), &["--steps", "3"]);
    assert!(
        train.stdout.contains("Training on the CPU, because")
            && train.stdout.contains("--device sim")
    );
    assert_eq!((train.stdout.matches(examples_reason).count(), &*train.stderr), (1, ""));
    assert!(train.named("forward").iter().map(|span| span.gpu_keys().len()).eq([0; 3]));

    let forced = program().may_fail().run_binary(example("train"), &["--device", "cuda"]);
    assert!(forced.status.code() == Some(1) && forced.stderr.contains(examples_reason));
    let doctor = program().may_fail().run_binary(example("doctor"), &[]);
    assert!(doctor.status.code() == Some(2) && doctor.stdout.contains(examples_reason));
}

#[test]
fn no_driver_is_survivable_under_panic_abort() {
    assert_survivable(
        || Program::new().without_driver(),
        "could not be loaded",
        "no NVIDIA driver",
    );
}

#[test]
fn a_library_with_no_symbols_is_survivable_under_panic_abort() {
    let library = compile("", &[], &["--crate-type=cdylib"]);
    for name in example_support::simulator::LIBRARIES {
        std::fs::copy(&library, library.with_file_name(name)).unwrap();
    }
    let program = || Program::new().driver_in(library.parent().unwrap());
    assert_survivable(program, "lacks cuCtxGetCurrent", "not a CUDA driver");
}

#[test]
fn a_driver_without_pool_symbols_still_times() {
    let outcome = Program::new().without_pools().run_binary(&ABORTING, &[]);
    assert_eq!((outcome.named("work [gpu]").len(), &*outcome.stderr), (3, ""));
    assert!(!outcome.reclaim("step").has("reclaim.gpu.freed"));
    assert!(
        outcome.metric("gpu.memory.pool.reserved").is_none()
            && outcome.metric("gpu.memory.used").is_some()
    );
}

#[test]
fn the_readmes_program_needs_only_this_crate() {
    let readme = std::fs::read_to_string(repository().join("README.md")).unwrap();
    let outcome = Program::new()
        .without_driver()
        .run_binary(&compile(&readme_program(), &["tracing_gpu"], &[]), &[]);
    assert_eq!(outcome.named("forward").len(), 300);
    let heading = outcome.stdout.lines().next().unwrap();
    // The columns' widths follow the figures.
    let is_heading = |line: &str| line.split_whitespace().eq(heading.split_whitespace());
    assert!(heading.starts_with("timer") && readme.lines().any(is_heading), "{heading:?}");
}

fn losses(stdout: &str) -> Vec<f64> {
    stdout.lines().filter_map(|line| line.split_once("  loss ")?.1.parse().ok()).collect()
}

#[test]
fn train_learns_and_exports_on_a_simulator_that_it_loads_itself() {
    let outcome =
        Program::new().without_driver().run_binary(example("train"), &["--device", "sim"]);
    let losses = losses(&outcome.stdout);
    assert!(losses.len() > 3 && *losses.last().unwrap() < losses[0] / 10.0, "{losses:?}");
    assert!(outcome.stdout.contains("GPU figures are simulated"));
    for name in ["step", "forward", "backward", "forward [gpu]", "backward [gpu]"] {
        assert_eq!(outcome.named(name).len(), 300, "{name}");
    }
    assert_eq!(outcome.reclaims("step").len(), 2);
    assert!(outcome.stdout.contains(" items/s") && outcome.stderr.contains("step 300: "));
}

#[test]
fn trains_verdict_changes_when_it_is_input_bound() {
    let run =
        |flags: &[&str]| Program::new().without_export().run_binary(example("train"), flags).stdout;
    // A busy machine may not keep the simulated GPU fed, so only the loader's part is certain.
    let (usual, starved) = (
        run(&["--device=sim", "--steps=40"]),
        run(&["--device=sim", "--steps=40", "--input-bound"]),
    );
    let [usual, starved] = [usual, starved].map(|wrapped| wrapped.replace('\n', " "));
    assert!(usual.contains("Over 38") && !usual.contains("in `load`"), "{usual}");
    assert!(starved.contains("Steps are host-bound, in `load`"), "{starved}");
}

#[test]
fn trains_kernels_give_the_cpus_losses() {
    let run =
        |device| Program::new().run_binary(example("train"), &["--steps=12", "--device", device]);
    let (cpu, auto) = (run("cpu"), run("auto"));
    assert!(auto.stdout.contains("Training on Simulated GPU A"));
    assert_eq!((cpu.named("forward [gpu]").len(), auto.named("forward [gpu]").len()), (0, 12));
    assert_eq!((losses(&cpu.stdout).len(), losses(&auto.stdout).len()), (7, 7));
    losses(&cpu.stdout)
        .into_iter()
        .zip(losses(&auto.stdout))
        .for_each(|(a, b)| assert_near(a, b, 2e-4));
}

#[test]
fn the_examples_name_a_bad_argument() {
    let cases = [
        ("train", "--steps=0"),
        ("train", "--steps=many"),
        ("train", "--device=tpu"),
        ("train", "--fast"),
        ("doctor", "--device=-1"),
        ("doctor", "--only=speed"),
    ];
    for (name, argument) in cases {
        let outcome = Program::new().may_fail().run_binary(example(name), &[argument]);
        assert!(
            !outcome.status.success()
                && argument.split('=').all(|part| outcome.stderr.contains(part))
        );
    }
}
