//! A synchronous job under MPI, in which one rank can be made late. See `--help`.
//!
//! To see a stall: `TRACING_GPU_STALL_AFTER=2 mpirun -n 4 target/release/examples/ranks --stuck 2`.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use example_support::{Result, Spin, open_device};
use lexopt::prelude::*;
use tracing::info_span;
use tracing_gpu::mpi::collective::{CommunicatorCollectives, SystemOperation};
use tracing_gpu::mpi::topology::Communicator;
use tracing_gpu::{Merger, MpiGather, Stream, mpi};

const USAGE: &str = "\
usage: mpirun -n 4 ranks [--steps N] [--late RANK] [--stuck RANK [--on-gpu]] [--hung RANK]
                         [--save FOLDER]

Each step loads for 5 ms, computes for 20 ms, on the GPU if there is one, and all-reduces.

  --steps N      default 100
  --late RANK    that rank's loading takes 50 ms longer
  --stuck RANK   that rank's third load takes 15 s; set TRACING_GPU_STALL_AFTER lower to see it
  --on-gpu       its third kernel does, in place of the load
  --hung RANK    that rank comes too late for the first of two reports
  --save FOLDER  each rank also saves its state there, for `tracing-gpu ranks`";

const PATIENCE: Duration = Duration::from_secs(3);
const STUCK_FOR: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Options {
    steps: u64,
    late: Option<i32>,
    stuck: Option<i32>,
    is_stuck_on_gpu: bool,
    hung: Option<i32>,
    folder: Option<PathBuf>,
}

fn options() -> Result<Options> {
    let (mut options, mut parser) =
        (Options { steps: 100, ..Options::default() }, lexopt::Parser::from_env());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("steps") => options.steps = parser.value()?.parse()?,
            Long("late") => options.late = Some(parser.value()?.parse()?),
            Long("stuck") => options.stuck = Some(parser.value()?.parse()?),
            Long("on-gpu") => options.is_stuck_on_gpu = true,
            Long("hung") => options.hung = Some(parser.value()?.parse()?),
            Long("save") => options.folder = Some(parser.value()?.into()),
            Long("help") => {
                println!("{USAGE}");
                std::process::exit(0);
            }
            other => return Err(format!("{}; see --help", other.unexpected()).into()),
        }
    }
    Ok(options)
}

fn main() -> Result {
    let (options, universe) = (options()?, mpi::initialize().ok_or("MPI did not start")?);
    let (world, telemetry) = (universe.world(), tracing_gpu::builder().shared_steps(true).init()?);
    let (rank, mut gather) = (world.rank(), MpiGather::new(&world));
    let local_rank = telemetry.rank().and_then(|place| place.local_rank).unwrap_or(0);
    let cuda = open_device(local_rank as usize).ok().map(|context| context.default_stream());
    let spin = cuda.as_ref().map(|stream| Spin::new(stream.context())).transpose()?;
    let gpu = cuda.as_ref().map_or_else(Stream::host, Stream::new);

    let (gradients, mut sums) = (vec![1.0f32; 4096], vec![0.0f32; 4096]);
    let load = Duration::from_millis(if options.late == Some(rank) { 55 } else { 5 });
    let compute = Duration::from_millis(20);
    for n in 1..=options.steps {
        let (load, compute) = match (n == 3 && options.stuck == Some(rank), options.is_stuck_on_gpu)
        {
            (true, true) => (load, STUCK_FOR),
            (true, false) => (STUCK_FOR, compute),
            (false, _) => (load, compute),
        };
        let _step = telemetry.step(n);
        info_span!("load").in_scope(|| sleep(load));
        telemetry.add_items(32);
        if let Some((spin, stream)) = spin.as_ref().zip(cuda.as_ref()) {
            info_span!("compute", gpu.stream = gpu.id())
                .in_scope(|| spin.launch(stream, compute))?;
            info_span!("read_gradients").in_scope(|| stream.synchronize())?;
        } else {
            info_span!("compute").in_scope(|| sleep(compute));
        }
        // It is on the stream, as NCCL's would be, so that the stall report watches it.
        let sent = size_of_val(&gradients[..]);
        let _all_reduce = info_span!("all_reduce", gpu.stream = gpu.id(), io.sent = sent).entered();
        world.all_reduce_into(&gradients[..], &mut sums[..], SystemOperation::sum());
        assert_eq!(sums[0], world.size() as f32);
    }

    telemetry.flush(PATIENCE);
    if let Some(folder) = &options.folder {
        std::fs::create_dir_all(folder)?;
        telemetry.save_state(folder.join(format!("rank-{rank}.json")))?;
    }
    let mut report =
        || gather.merge(&telemetry, Merger::new(), PATIENCE).inspect(|job| println!("{job}\n"));
    if options.hung.is_some() {
        sleep(PATIENCE.mul_f64(if options.hung == Some(rank) { 1.5 } else { 0.0 }));
        report();
    }
    report();
    Ok(())
}
