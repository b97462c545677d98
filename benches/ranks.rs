//! What merging a large job costs, and how often the straggler report is wrong.
//!
//! `cargo bench --bench ranks`; with `-- --brief` it only shows that it still runs.
//!
//! Merging takes files of 50 timers, each with 1,000 host and GPU times. The smallest delay that is
//! seen is found on made-up jobs, 200 for each cell: 100 steps with 100 ms of work, each ending in
//! an undeclared wait. Cards differ by 1.5% and their steps by 3%; hosts differ by 10% and their
//! loads by 30%; one load in 500 takes ten times as long, and one rank stalls once for 2 s.

use std::time::Instant;

use example_support::made_up::{Late, Timer, noise, noisy_job, state, totals};
use tracing_gpu::Merger;

/// Each has 50 timers with 1,000 host and GPU times, which vary by 10%.
fn kinds_of_rank() -> Vec<String> {
    let random = &mut fastrand::Rng::with_seed(1);
    let mut timer = |index| {
        let [host, gpu] =
            [1e-4, 1e-3].map(|usual| (0..1000).map(|_| usual * noise(random, 0.1)).collect());
        Timer { name: format!("timer_{index}"), host, gpu }
    };
    (0..64).map(|_| totals(1000, 60.0, &(0..50).map(&mut timer).collect::<Vec<_>>())).collect()
}

fn peak_mebibytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

/// From files, as a user would have them. They are in the page cache.
fn merge_cost(sizes: &[usize], runs: usize) -> std::io::Result<()> {
    let (kinds, folder) =
        (kinds_of_rank(), std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("ranks"));
    std::fs::create_dir_all(&folder)?;
    println!("States of {} kB.\n", kinds[0].len() / 1000);
    println!(
        "| Ranks | Seconds: median (range) | µs for each rank | Peak memory, MiB |\n|---|---|---|---|"
    );
    for &ranks in sizes {
        let files: Vec<_> = (0..ranks).map(|rank| folder.join(format!("{rank}.json"))).collect();
        for (rank, file) in files.iter().enumerate() {
            std::fs::write(file, state(rank, ranks, &kinds[rank % kinds.len()]))?;
        }
        let run = |_| {
            let (began, mut merger) = (Instant::now(), Merger::new());
            merger.add_files(&files);
            let job = merger.finish();
            let seconds = began.elapsed().as_secs_f64();
            assert!(job.gaps.is_empty() && job.timers.len() == 50, "{job}");
            assert!(
                job.timers
                    .iter()
                    .all(|t| t.gpu_spans.is_some_and(|all| all.count == 1000 * ranks as u64))
            );
            seconds
        };
        let mut times: Vec<f64> = (0..runs).map(run).collect();
        times.sort_by(f64::total_cmp);
        let (least, median, most) = (times[0], times[runs / 2], times[runs - 1]);
        let peak = peak_mebibytes().map_or("-".into(), |peak| peak.to_string());
        println!(
            "| {ranks} | {median:.2} ({least:.2}–{most:.2}) | {:.0} | {peak} |",
            median * 1e6 / ranks as f64
        );
    }
    std::fs::remove_dir_all(folder)
}

fn error_rates(sizes: &[usize], jobs: u64) {
    println!("\nOf {jobs} jobs in each cell:\n");
    println!(
        "| Ranks | Healthy: false alarms | Missed: 5 ms late | 10 ms | 20 ms | 50 ms | Wrongly named, in all four |"
    );
    println!("|---|---|---|---|---|---|---|");
    for &ranks in sizes {
        let mut wrong = [0; 5];
        let mut missed = [0; 5];
        for (column, seconds) in [0.0, 0.005, 0.01, 0.02, 0.05].into_iter().enumerate() {
            for job in 0..jobs {
                let phase = ["load", "forward", "backward"][job as usize % 3];
                let late = Late { rank: job as usize * 37 % ranks, phase, seconds };
                let mut merger = Merger::new();
                let states = noisy_job(job * 5 + column as u64, ranks, &[late]);
                states.iter().for_each(|state| merger.add_bytes(state.as_bytes()));
                let named = merger.finish().stragglers;
                let is_found = seconds > 0.0
                    && named.iter().any(|s| (s.rank as usize, &*s.phase) == (late.rank, phase));
                missed[column] += u32::from(!is_found);
                wrong[column] += u32::from(named.len() > usize::from(is_found));
            }
        }
        let [_, a, b, c, d] = missed;
        println!(
            "| {ranks} | {} | {a} | {b} | {c} | {d} | {} |",
            wrong[0],
            wrong[1..].iter().sum::<u32>()
        );
    }
}

fn main() -> std::io::Result<()> {
    if std::env::args().any(|argument| argument == "--brief") {
        error_rates(&[8], 3);
        return merge_cost(&[100], 1);
    }
    merge_cost(&[1000, 2500, 5000, 10_000], 5)?;
    error_rates(&[8, 32, 128, 1024], 200);
    Ok(())
}
