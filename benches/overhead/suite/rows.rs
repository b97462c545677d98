//! What is compared with what, and the guards. A guard is a limit that a change must not break, and
//! nothing to tune for.

use example_support::Result;

use super::case::{BURST, Figures, Work};
use super::lab::{Drivers, Lab, Trial};
use super::subjects::{QUEUE, Subject};
use super::table::{print_figure, print_heading, print_row};

const STOCK: Subject = Subject::Stock { queue: QUEUE };
const ROUNDS: usize = 7;

type Group = fn(&Lab) -> Result;

const GROUPS: [(&str, Group); 13] = [
    ("exported", exported),
    ("trace_ids", beside_stock),
    ("timer", timer),
    ("adopted", adopted),
    ("steps", steps),
    ("tokens", tokens),
    ("reclaim", reclaim),
    ("threads", threads),
    ("burst", burst),
    ("receiver", slow_receiver),
    ("idle", idle),
    ("long", long_run),
    ("reference", reference),
];

/// Those of the groups whose names have `word`.
pub fn print_rows(lab: &Lab, word: &str) -> Result {
    print_heading();
    GROUPS.iter().filter(|(name, _)| name.contains(word)).try_for_each(|(_, group)| group(lab))
}

fn size(lab: &Lab, full: u64) -> u64 {
    if lab.is_brief { (full / 50).next_multiple_of(BURST) } else { full }
}

/// How a title says what drove the GPU spans, and the rows that need a device.
fn labels(lab: &Lab) -> [&'static str; 2] {
    match lab.drivers {
        Drivers::Made { .. } => ["null driver", "simulated"],
        Drivers::Found(_) => ["driver calls included", "this device"],
    }
}

fn pairs<const N: usize>(
    rounds: &[[Figures; N]],
    at: [usize; 2],
    figure: fn(&Figures) -> f64,
) -> Vec<[f64; 2]> {
    rounds.iter().map(|round| at.map(|at| figure(&round[at]))).collect()
}

fn exported(lab: &Lab) -> Result {
    let trial = |subject, work| Trial::new(subject, work, size(lab, 200_000));
    let subjects = [Subject::Ours, STOCK, Subject::OursInParts];
    let on_gpu = subjects.map(|subject| trial(subject, Work::GpuSpans));
    let (rounds, driver) = (lab.interleave(ROUNDS, on_gpu)?, labels(lab)[0]);
    let title = format!("GPU-timed, exported span, on its own thread ({driver})");
    print_row(&title, " ns", "stock", &pairs(&rounds, [0, 1], |f| f.thread), "≤ 2.2");
    print_row(
        "The same, CPU of all threads",
        " ns",
        "stock",
        &pairs(&rounds, [0, 1], |f| f.all_threads),
        "",
    );
    let in_parts = pairs(&rounds, [2, 1], |f| f.thread);
    print_row("The same span with `build_parts`, on its own thread", " ns", "stock", &in_parts, "");
    let subjects = [Subject::Ours, STOCK, Subject::Floor { exports: true }];
    let rounds = lab.interleave(ROUNDS, subjects.map(|subject| trial(subject, Work::HostSpans)))?;
    print_row("Host-only exported span", " ns", "stock", &pairs(&rounds, [0, 1], |f| f.thread), "");
    print_row(
        "Floor: a bare stopwatch layer before stock",
        " ns",
        "stock",
        &pairs(&rounds, [2, 1], |f| f.thread),
        "",
    );
    Ok(())
}

fn beside_stock(lab: &Lab) -> Result {
    let subjects = [Subject::OursBesideStock, STOCK, Subject::FloorBesideStock];
    let trials = subjects.map(|subject| Trial::new(subject, Work::GpuSpans, size(lab, 200_000)));
    let rounds = lab.interleave(ROUNDS, trials)?;
    let [ours, floor] = [0, 2].map(|at| pairs(&rounds, [at, 1], |f| f.thread));
    let title = format!("GPU-timed span with `trace_ids`, on its own thread ({})", labels(lab)[0]);
    print_row(&title, " ns", "stock alone", &ours, "");
    print_row("Floor: a layer that only asks for the ids", " ns", "stock alone", &floor, "");
    Ok(())
}

fn timer(lab: &Lab) -> Result {
    let trial = |subject| Trial::new(subject, Work::HostSpans, size(lab, 200_000)).to(None);
    let rounds = lab.interleave(
        ROUNDS,
        [Subject::Ours, Subject::TracingTiming, Subject::Floor { exports: false }].map(trial),
    )?;
    let other = "tracing-timing";
    print_row("Timer with no exporter", " ns", other, &pairs(&rounds, [0, 1], |f| f.thread), "");
    print_figure("Its allocations", "", rounds.iter().map(|[ours, ..]| ours.allocations), "");
    print_row(
        "Floor: a bare stopwatch layer",
        " ns",
        other,
        &pairs(&rounds, [2, 1], |f| f.thread),
        "",
    );
    Ok(())
}

fn adopted(lab: &Lab) -> Result {
    let [adopting, plain] = [true, false].map(|adopts| Subject::OursBesideTrace { adopts });
    let trial = |subject| Trial::new(subject, Work::Entries, size(lab, 200_000));
    let rounds = lab.interleave(ROUNDS, [adopting, plain, Subject::OursBesideTwo].map(trial))?;
    let [ours, floor] = [0, 2].map(|at| pairs(&rounds, [at, 1], |f| f.thread));
    print_row("Adopted entry that is not sampled", " ns", "not adopted", &ours, "");
    print_row("Floor: one more filtered layer, doing nothing", " ns", "not adopted", &floor, "");
    Ok(())
}

fn steps(lab: &Lab) -> Result {
    let count = if lab.is_brief { 10 } else { 200 };
    for (bound, host, gpu, target) in [("device", 250, 500, "≤ 1.01"), ("host", 500, 250, "≤ 1.04")]
    {
        let subjects = [Subject::Ours, Subject::OursSynchronising, Subject::Nothing, STOCK];
        let rounds = lab.interleave(
            ROUNDS,
            subjects.map(|s| Trial::new(s, Work::Steps { host, gpu }, count)),
        )?;
        let title = format!("Step of 20 timed spans, {bound}-bound ({})", labels(lab)[1]);
        let [ours, synchronising, stock] =
            [0, 1, 3].map(|at| pairs(&rounds, [at, 2], |f| f.wall / 1e6));
        print_row(&title, " ms", "untimed", &ours, target);
        print_row("The same with a synchronising timer", " ms", "untimed", &synchronising, "");
        print_row("Floor: stock, with no GPU time", " ms", "untimed", &stock, "");
    }
    Ok(())
}

fn tokens(lab: &Lab) -> Result {
    // A thousand tokens have about four that are timed.
    let (many, few) = if lab.is_brief { (10, 2) } else { (1000, 50) };
    let is_simulated = matches!(lab.drivers, Drivers::Made { .. });
    for event in [5, 20].into_iter().take(if is_simulated { 2 } else { 1 }) {
        let [ours, synchronising] =
            [false, true].map(|synchronises| Subject::OursAdopting { synchronises });
        let trials = [(ours, many), (synchronising, few), (Subject::Nothing, many)];
        let trial = |(subject, count)| Trial::new(subject, Work::Tokens { event }, count);
        let rounds = lab.interleave(5, trials.map(trial))?;
        let driver = if is_simulated {
            format!("simulated, {event} µs an event")
        } else {
            labels(lab)[1].into()
        };
        let title = format!("Host-bound token with 400 adopted spans ({driver})");
        let [ours, synchronising] = [0, 1].map(|at| pairs(&rounds, [at, 2], |f| f.wall / 1e6));
        print_row(&title, " ms", "no telemetry", &ours, "≤ 1.03");
        print_row("The same with a synchronising timer", " ms", "no telemetry", &synchronising, "");
    }
    Ok(())
}

fn reclaim(lab: &Lab) -> Result {
    let (steps, mebibytes) = if lab.is_brief { (450, 16) } else { (10_000, 1024) };
    let subjects =
        [Subject::Ours, Subject::OursReclaimingEvery(150), Subject::OursReclaimingEvery(0)];
    let trial =
        |subject| Trial::new(subject, Work::StepsBesideHeap(mebibytes << 20), steps).to(None);
    let rounds = lab.interleave(3, subjects.map(trial))?;
    let [default, chosen] = [0, 1].map(|at| pairs(&rounds, [at, 2], |f| f.all_threads / 1e6));
    let title = format!("CPU for each of {steps} steps, with {mebibytes} MiB of fragmented heap");
    print_row(&title, " ms", "no reclaim", &default, "< 1.02");
    print_row("The same with `reclaim_every(150)`", " ms", "no reclaim", &chosen, "");
    Ok(())
}

fn threads(lab: &Lab) -> Result {
    let trials = [(Subject::Ours, 2), (Subject::Ours, 1), (STOCK, 2), (STOCK, 1)].map(
        |(subject, threads)| {
            Trial::new(subject, Work::GpuSpans, size(lab, 100_000)).on_threads(threads)
        },
    );
    let rounds = lab.interleave(ROUNDS, trials)?;
    let title = format!("Span on each of two threads and streams ({})", labels(lab)[0]);
    print_row(&title, " ns", "one thread", &pairs(&rounds, [0, 1], |f| f.thread), "");
    print_row("The same for stock", " ns", "one thread", &pairs(&rounds, [2, 3], |f| f.thread), "");
    Ok(())
}

fn burst(lab: &Lab) -> Result {
    let count = size(lab, 50_000);
    let trial = |subject| Trial::new(subject, Work::Flood { on_gpu: true }, count);
    let rounds =
        lab.interleave(ROUNDS, [Subject::Ours, Subject::Stock { queue: 2048 }].map(trial))?;
    let percent = |spans: u64| spans as f64 * 100.0 / count as f64;
    let title = format!("Burst of {count} timed spans: arrived ({})", labels(lab)[1]);
    print_figure(&title, "%", rounds.iter().map(|[ours, _]| percent(ours.arrived)), "All");
    print_figure(
        "Of those, timed",
        "%",
        rounds.iter().map(|[ours, _]| percent(ours.timed)),
        "≥ 99%",
    );
    print_figure(
        "Arrived from stock, with its default queue",
        "%",
        rounds.iter().map(|[_, s]| percent(s.arrived)),
        "",
    );
    Ok(())
}

fn slow_receiver(lab: &Lab) -> Result {
    let trial = |subject| {
        Trial::new(subject, Work::Flood { on_gpu: false }, size(lab, 100_000)).to(Some("/slow"))
    };
    let rounds =
        pairs(&lab.interleave(3, [Subject::Ours, STOCK].map(trial))?, [0, 1], |f| 1e9 / f.wall);
    print_row("Spans a second to a receiver that takes 25 ms", "", "stock", &rounds, "≥ 50,000");
    Ok(())
}

fn idle(lab: &Lab) -> Result {
    let rounds = lab.interleave(
        3,
        [Trial::new(Subject::Ours, Work::Idle, if lab.is_brief { 1 } else { 30 })],
    )?;
    let title = format!("Idle, share of a core ({})", labels(lab)[1]);
    print_figure(&title, "%", rounds.iter().map(|[ours]| ours.all_threads / 1e7), "< 0.1%");
    print_figure(
        "Idle, memory added",
        " MiB",
        rounds.iter().map(|[ours]| ours.peak - ours.peak_before),
        "≤ 24 MiB",
    );
    Ok(())
}

fn long_run(lab: &Lab) -> Result {
    let counts = if lab.is_brief { [10_000, 1000] } else { [10_000_000, 1_000_000] };
    let run = |work| lab.interleave(3, counts.map(|count| Trial::new(Subject::Ours, work, count)));
    let rounds = run(Work::GpuSpans)?;
    let (title, other) =
        (format!("{} timed spans: peak memory ({})", counts[0], labels(lab)[0]), "a tenth as many");
    print_row(&title, " MiB", other, &pairs(&rounds, [0, 1], |f| f.peak), "≤ 1.1");
    print_row(
        "The same, CPU of all threads for each",
        " ns",
        other,
        &pairs(&rounds, [0, 1], |f| f.all_threads),
        "≤ 1.1",
    );
    let peaks = pairs(&run(Work::DeliveredGpuSpans)?, [0, 1], |f| f.peak);
    print_row("Peak memory if each burst is delivered first", " MiB", other, &peaks, "");
    Ok(())
}

fn reference(lab: &Lab) -> Result {
    let trial = |subject, work| Trial::new(subject, work, size(lab, 100_000));
    let rows = [
        ("A span with no subscriber", trial(Subject::Nothing, Work::HostSpans)),
        ("A span that our filter leaves out", trial(Subject::Ours, Work::DebugSpans)),
        ("A stored span that nothing wants", trial(Subject::Ours, Work::Entries)),
        (
            "Host-only span, with our queue full",
            trial(Subject::Ours, Work::Overflow).to(Some("/silent")),
        ),
        ("The bare SDK, exported", trial(Subject::Sdk, Work::HostSpans)),
        ("fastrace's local span, not exported", trial(Subject::Fastrace, Work::HostSpans)),
    ];
    let rounds = lab.interleave(ROUNDS, rows.map(|(_, trial)| trial))?;
    for (at, (title, _)) in rows.iter().enumerate() {
        print_figure(title, " ns", rounds.iter().map(|round| round[at].thread), "");
    }
    Ok(())
}
