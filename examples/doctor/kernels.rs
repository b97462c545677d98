//! Do `train`'s kernels compute what the CPU does?

use example_support::{Backend, Cpu, Cuda, Dataset, Network, Result};

use crate::bench::{Bench, Finding};

const STEPS: usize = 5;

fn trained(backend: &impl Backend) -> Result<Vec<f32>> {
    let (mut data, mut network) = (Dataset::default(), Network::new(backend)?);
    for _ in 0..STEPS {
        let batch = data.next_batch(backend)?;
        let gradients = network.backward(&batch, &network.forward(&batch)?)?;
        network.update(&gradients)?;
    }
    network.parameters()
}

pub fn against_cpu(bench: &Bench) -> Result<Finding> {
    let (ours, expected) = (trained(&Cuda::new(&bench.stream)?)?, trained(&Cpu)?);
    let differences = ours.iter().zip(&expected).map(|(a, b)| (a - b).abs());
    // This order puts NaN last.
    let worst = differences.max_by(f32::total_cmp).ok_or("there are no parameters")?;
    let count = ours.len();
    Finding::of(
        worst <= 1e-4,
        format!(
            "after {STEPS} steps, {count} parameters are within {worst:.0e} of the CPU's (1e-4 allowed)"
        ),
    )
}
