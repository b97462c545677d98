//! A two-layer perceptron, and a regression task for it.

use fastrand::Rng;

use crate::{Backend, Matrix, Result};

const INPUTS: usize = 16;
const HIDDEN: usize = 64;
const OUTPUTS: usize = 4;
const LEARNING_RATE: f32 = 0.1;

fn uniform(random: &mut Rng, count: usize, bound: f32) -> Vec<f32> {
    (0..count).map(|_| (random.f32() * 2.0 - 1.0) * bound).collect()
}

/// Endless examples of a fixed function that no linear model fits. Every run gets the same ones.
pub struct Dataset {
    random: Rng,
    directions: Vec<f32>,
}

/// Inputs and their targets, on a backend.
pub struct Batch<B: Backend> {
    inputs: B::Buffer,
    targets: B::Buffer,
}

impl Default for Dataset {
    fn default() -> Self {
        let mut random = Rng::with_seed(1);
        Self { directions: uniform(&mut random, OUTPUTS * INPUTS, 0.8), random }
    }
}

impl Dataset {
    /// How many examples a batch has.
    pub const BATCH_SIZE: usize = 64;

    /// Makes the next batch and uploads it.
    pub fn next_batch<B: Backend>(&mut self, backend: &B) -> Result<Batch<B>> {
        let inputs = uniform(&mut self.random, Self::BATCH_SIZE * INPUTS, 1.0);
        let target = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| x * w).sum::<f32>().abs();
        let targets: Vec<f32> = (inputs.chunks(INPUTS))
            .flat_map(|x| self.directions.chunks(INPUTS).map(move |w| target(x, w)))
            .collect();
        Ok(Batch { inputs: backend.upload(&inputs)?, targets: backend.upload(&targets)? })
    }
}

/// A layer's weights and biases, or their gradients.
type Parameters<B> = [<B as Backend>::Buffer; 2];

/// The parameters, trained by gradient descent on the squared error.
pub struct Network<'a, B: Backend> {
    backend: &'a B,
    layers: [Parameters<B>; 2],
    ones: B::Buffer,
}

/// What a forward pass leaves for the backward pass.
pub struct Activations<B: Backend> {
    hidden: B::Buffer,
    errors: B::Buffer,
}

fn rows<Buffer>(buffer: &Buffer, width: usize) -> Matrix<'_, Buffer> {
    Matrix::new(buffer, Dataset::BATCH_SIZE, width)
}

impl<'a, B: Backend> Network<'a, B> {
    /// Always starts from the same weights.
    pub fn new(backend: &'a B) -> Result<Self> {
        let mut random = Rng::with_seed(2);
        let mut layer = |inputs: usize, outputs: usize| -> Result<Parameters<B>> {
            let weights = uniform(&mut random, inputs * outputs, (3.0 / inputs as f32).sqrt());
            Ok([backend.upload(&weights)?, backend.upload(&vec![0.0; outputs])?])
        };
        let layers = [layer(INPUTS, HIDDEN)?, layer(HIDDEN, OUTPUTS)?];
        Ok(Self { backend, layers, ones: backend.upload(&[1.0; Dataset::BATCH_SIZE])? })
    }

    /// Predicts the batch's targets.
    pub fn forward(&self, batch: &Batch<B>) -> Result<Activations<B>> {
        let (backend, [[w1, b1], [w2, b2]]) = (self.backend, &self.layers);
        let mut hidden =
            backend.matmul(rows(&batch.inputs, INPUTS), Matrix::new(w1, INPUTS, HIDDEN))?;
        backend.add_bias(&mut hidden, b1, 0.0)?;
        let mut errors = backend.matmul(rows(&hidden, HIDDEN), Matrix::new(w2, HIDDEN, OUTPUTS))?;
        backend.add_bias(&mut errors, b2, f32::NEG_INFINITY)?;
        backend.add_scaled(&mut errors, &batch.targets, -1.0)?;
        Ok(Activations { hidden, errors })
    }

    /// The gradients of half the summed squared error.
    pub fn backward(&self, batch: &Batch<B>, pass: &Activations<B>) -> Result<[Parameters<B>; 2]> {
        let (backend, [_, [w2, _]]) = (self.backend, &self.layers);
        let layer = |input: Matrix<B::Buffer>, delta, width| -> Result<Parameters<B>> {
            let weights = backend.matmul(input.transposed(), rows(delta, width))?;
            Ok([weights, backend.matmul(rows(&self.ones, 1).transposed(), rows(delta, width))?])
        };
        let w2 = Matrix::new(w2, HIDDEN, OUTPUTS).transposed();
        let mut hidden_delta = backend.matmul(rows(&pass.errors, OUTPUTS), w2)?;
        backend.relu_backward(&mut hidden_delta, &pass.hidden)?;
        Ok([
            layer(rows(&batch.inputs, INPUTS), &hidden_delta, HIDDEN)?,
            layer(rows(&pass.hidden, HIDDEN), &pass.errors, OUTPUTS)?,
        ])
    }

    /// Takes one step against the gradients.
    pub fn update(&mut self, gradients: &[Parameters<B>; 2]) -> Result {
        let scale = -LEARNING_RATE / Dataset::BATCH_SIZE as f32;
        let mut pairs = self.layers.iter_mut().flatten().zip(gradients.iter().flatten());
        pairs.try_for_each(|(values, gradient)| self.backend.add_scaled(values, gradient, scale))
    }

    /// The mean squared error of a pass. It waits for the backend.
    pub fn loss(&self, pass: &Activations<B>) -> Result<f32> {
        let errors = self.backend.download(&pass.errors)?;
        Ok(errors.iter().map(|error| error * error).sum::<f32>() / errors.len() as f32)
    }

    /// Every weight and bias. It waits for the backend.
    pub fn parameters(&self) -> Result<Vec<f32>> {
        let buffers = self.layers.iter().flatten().map(|buffer| self.backend.download(buffer));
        Ok(buffers.collect::<Result<Vec<_>>>()?.concat())
    }
}
