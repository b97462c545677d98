//! A process's place in its job, and steps that all ranks share.

use std::collections::HashSet;

use tracing_gpu::Ranks;

use crate::support::*;

/// `variables` is as a shell takes them.
fn launched(variables: &str) -> Program {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.fold(Program::new(), |program, (name, value)| program.env(name, value))
}

fn place(outcome: &Outcome) -> [Option<i64>; 3] {
    let resource = &outcome.resources[0];
    ["dl.rank", "dl.local_rank", "dl.world_size"]
        .map(|key| resource.has(key).then(|| resource.int(key)))
}

const SLURM: &str = "SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_NTASKS=2";

#[test]
fn the_rank_comes_whole_from_the_first_source_that_has_one() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_SIZE=8";
    for (case, variables, expected) in [
        ("", String::new(), [None; 3]),
        ("", "LOCAL_RANK=-1 WORLD_SIZE=4 RANK=".into(), [None; 3]),
        ("", SLURM.into(), [Some(1), Some(0), Some(2)]),
        (
            "",
            format!("{SLURM} PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1"),
            [Some(3), Some(1), Some(4)],
        ),
        ("", format!("{SLURM} PMI_RANK=3 {open_mpi}"), [Some(5), Some(1), Some(8)]),
        ("", format!("{SLURM} RANK=11 LOCAL_RANK=3 WORLD_SIZE=16"), [Some(11), Some(3), Some(16)]),
        ("", "SLURM_PROCID=bad SLURM_NTASKS=2 RANK='7'".into(), [Some(7), None, None]),
        ("builder", "RANK=bad".into(), [Some(6), Some(2), Some(12)]),
    ] {
        let outcome = launched(&variables).run_case(case, |case| {
            let builder = tracing_gpu::builder();
            let builder = if case == "builder" { builder.rank(6, 2, 12) } else { builder };
            let _telemetry = builder.init().unwrap();
            drop(info_span!("work").entered());
        });
        assert_eq!(place(&outcome), expected, "{variables}");
        assert!(outcome.resources.iter().all(|resource| *resource == outcome.resources[0]));
    }
}

#[test]
fn a_launchers_values_that_make_no_sense_make_a_lone_process() {
    for (variables, named) in [
        ("RANK=gold", &[r#"RANK="gold""#][..]),
        ("RANK=4 WORLD_SIZE=4", &[r#"RANK="4""#, "WORLD_SIZE=4"]),
        ("RANK=0 LOCAL_RANK=9 WORLD_SIZE=4", &[r#"LOCAL_RANK="9""#, "WORLD_SIZE=4"]),
        ("PMI_RANK=0 PMI_SIZE=0", &["PMI_RANK", "PMI_SIZE=0"]),
        ("SLURM_PROCID=0 SLURM_NTASKS=2.5", &[r#"SLURM_NTASKS="2.5""#]),
        // These are usual ways to say that there is no job, and a batch script that has no `srun`.
        ("RANK=-1", &[]),
        ("RANK=0 LOCAL_RANK=-1", &[]),
        ("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7", &[]),
    ] {
        let outcome = launched(variables).run(|| assert_eq!(init().rank(), None));
        assert_eq!(outcome.warnings().len(), usize::from(!named.is_empty()), "{variables}");
        assert!(named.iter().all(|part| outcome.stderr.contains(part)), "{variables}");
    }
}

#[test]
fn our_own_malformed_or_contradictory_values_fail_at_init_by_name() {
    for (variables, named) in [
        ("RANK=1 TRACING_GPU_SPAN_RANKS=node", &["SPAN_RANKS", "no local rank"][..]),
        ("TRACING_GPU_SPAN_RANKS=3-1", &["SPAN_RANKS", "0,4,8-11"]),
        ("TRACING_GPU_LOG_RANKS=0-4000000000", &["LOG_RANKS", "up to"]),
        ("RANK=1 WORLD_SIZE=2 TRACING_GPU_SPAN_RANKS=2,3", &["none of these ranks"]),
        ("RANK=1 TORCHELASTIC_RUN_ID=none TRACING_GPU_SHARED_STEPS=on", &["TRACING_GPU_RUN_ID"]),
    ] {
        let outcome = launched(variables).run(|| println!("{}", tracing_gpu::init().unwrap_err()));
        assert!(named.iter().all(|part| outcome.stdout.contains(part)), "{variables}");
    }
    let error = tracing_gpu::builder().rank(2, 0, 2).build_parts().unwrap_err();
    assert!(error.to_string().starts_with(r#"Builder::rank="2""#));
}

#[test]
fn two_ranks_on_one_host_have_series_of_their_own_for_their_own_card() {
    let [first, second] = [0, 1].map(|rank| {
        launched(&format!("RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2")).sim("devices=2").run(
            || {
                let telemetry = tracing_gpu::builder().all_gpus(false).init().unwrap();
                let _gpu = Gpu::on_device(telemetry.rank().unwrap().local_rank.unwrap() as usize);
                drop(telemetry);
            },
        )
    });
    let instance = |outcome: &Outcome| outcome.resources[0].text("service.instance.id").to_owned();
    assert_ne!(instance(&first), instance(&second));
    for (rank, outcome) in [first, second].iter().enumerate() {
        assert_eq!(place(outcome)[0], Some(rank as i64));
        assert!(outcome.points("hw.power").iter().map(|p| p.text("hw.id")).eq([sim::uuid(rank)]));
    }
}

#[test]
fn chosen_ranks_export_spans_and_log_while_all_send_metrics() {
    for (variables, exports, logs) in [
        ("RANK=0", true, true),
        ("RANK=8", true, false),
        ("RANK=8 TRACING_GPU_SPAN_RANKS=0 TRACING_GPU_LOG_RANKS=ALL", false, true),
        ("RANK=8 LOCAL_RANK=0 TRACING_GPU_SPAN_RANKS=node", true, false),
        ("RANK=9 LOCAL_RANK=1 TRACING_GPU_SPAN_RANKS=node", false, false),
        ("RANK=9 TRACING_GPU_SPAN_RANKS=0,8-11,", true, false),
        ("RANK=7 TRACING_GPU_SPAN_RANKS=0,8-11", false, false),
    ] {
        let outcome = launched(variables).run(|| {
            let telemetry = tracing_gpu::builder().warm_up(0).log_every(1).init().unwrap();
            let (gpu, step) = (Gpu::new(), telemetry.step(1));
            gpu.timed("work", ms(1));
            telemetry.add_items(1);
            sleep(ms(2));
            drop(step);
            telemetry.log_timers(&["step"], 1);
            assert!(telemetry.timer("step").is_none());
            assert_eq!(telemetry.shutdown(AMPLE).spans_lost, 0);
        });
        assert_eq!(outcome.spans.is_empty(), !exports, "{variables}");
        assert_eq!(["items/s", "time (ms)"].map(|line| outcome.stderr.contains(line)), [logs; 2]);
        assert_eq!(outcome.histogram("work", "gpu").unwrap().count, 1);
    }
}

#[test]
fn the_parts_give_the_rank_for_the_applications_own_resource() {
    launched(SLURM).run(|| {
        let builder = tracing_gpu::builder().span_ranks(Ranks::Zero);
        let attributes = builder.build_parts().unwrap().1.resource_attributes();
        let pairs = attributes.iter().map(|pair| format!("{}={}", pair.key, pair.value));
        assert!(pairs.eq(["dl.rank=1", "dl.local_rank=0", "dl.world_size=2"]));
    });
}

fn sharing(variables: &str) -> Outcome {
    launched(&format!("TRACING_GPU_SHARED_STEPS=true {variables}")).run(|| {
        let telemetry = tracing_gpu::builder().reclaim_every(0).init().unwrap();
        for epoch in 0..2 {
            telemetry.set_epoch(epoch);
            for n in 0..50 {
                let _step = telemetry.step(n);
                drop(info_span!("load").entered());
            }
        }
    })
}

fn traces(outcome: &Outcome) -> HashSet<Vec<u8>> {
    outcome.spans.iter().map(|span| span.trace_id.clone()).collect()
}

#[test]
fn all_ranks_put_a_step_into_one_trace_under_one_root_and_sample_alike() {
    let ratio = "OTEL_TRACES_SAMPLER_ARG=0.3 OTEL_TRACES_SAMPLER";
    for (settings, sampled) in [
        (String::new(), 100..=100),
        (format!("{ratio}=parentbased_traceidratio"), 15..=45),
        (format!("{ratio}=traceidratio"), 15..=45),
    ] {
        let [zero, one] =
            [0, 1].map(|rank| sharing(&format!("RANK={rank} TRACING_GPU_RUN_ID=a {settings}")));
        assert!(traces(&zero) == traces(&one) && sampled.contains(&traces(&one).len()));
        assert_eq!(
            (zero.named("job step").len(), one.named("job step").len()),
            (traces(&one).len(), 0)
        );
        for root in zero.named("job step") {
            assert!(root.parent_span_id.is_empty());
            for rank in [&zero, &one] {
                let load = rank.child(rank.child(root, "step"), "load");
                assert!(
                    ["step.number", "step.epoch"].iter().all(|key| load.int(key) == root.int(key))
                );
            }
        }
    }
}

#[test]
fn the_lowest_rank_that_exports_has_the_root_and_a_lone_process_has_none() {
    let outcome = sharing("RANK=2 TRACING_GPU_RUN_ID=a TRACING_GPU_SPAN_RANKS=5,2");
    assert_eq!(outcome.named("job step").len(), 100);
    assert_eq!(sharing("").spans.len(), 200);
}

#[test]
fn a_restarted_job_has_traces_of_its_own() {
    let torchrun = "RANK=0 TORCHELASTIC_RUN_ID=none SLURM_JOB_ID=7";
    let launches = [
        torchrun.into(),
        format!("{torchrun} SLURM_RESTART_COUNT=1"),
        format!("{torchrun} SLURM_STEP_ID=1"),
        format!("{torchrun} TRACING_GPU_RUN_ID=a"),
        "SLURM_PROCID=0 SLURM_JOB_ID=8".into(),
        "SLURM_PROCID=0 SLURM_JOB_ID=8 SLURM_STEP_ID=1".into(),
        "OMPI_COMM_WORLD_RANK=0 TRACING_GPU_RUN_ID=a PMIX_NAMESPACE=1".into(),
        "OMPI_COMM_WORLD_RANK=0 TRACING_GPU_RUN_ID=a PMIX_NAMESPACE=2".into(),
    ];
    let all: HashSet<_> = launches.iter().flat_map(|launch| traces(&sharing(launch))).collect();
    assert_eq!(all.len(), 100 * launches.len());

    let node = |step| {
        sharing(&format!(
            "{torchrun} SLURM_JOB_NUM_NODES=2 SLURM_STEP_NUM_NODES=1 SLURM_STEP_ID={step}"
        ))
    };
    assert_eq!(traces(&node(0)), traces(&node(1)), "one srun for each node is still one job");

    let agent = |restarts| sharing(&format!("{torchrun} TORCHELASTIC_RESTART_COUNT={restarts}"));
    assert_eq!(traces(&agent(0)), traces(&agent(1)), "each node's agent counts its own restarts");
}
