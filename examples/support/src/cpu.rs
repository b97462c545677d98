//! The operations in plain Rust.

use crate::{Backend, Matrix, Result};

/// Computes on this thread.
pub struct Cpu;

impl Backend for Cpu {
    type Buffer = Vec<f32>;

    fn upload(&self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn download(&self, buffer: &Vec<f32>) -> Result<Vec<f32>> {
        Ok(buffer.clone())
    }

    fn matmul(&self, a: Matrix<Vec<f32>>, b: Matrix<Vec<f32>>) -> Result<Vec<f32>> {
        let at = |m: &Matrix<Vec<f32>>, i, j| m.buffer[i * m.strides[0] + j * m.strides[1]];
        let ([rows, depth], [_, columns]) = (a.shape, b.shape);
        let element = |i, j| (0..depth).map(|k| at(&a, i, k) * at(&b, k, j)).sum();
        Ok((0..rows * columns).map(|index| element(index / columns, index % columns)).collect())
    }

    fn add_bias(&self, x: &mut Vec<f32>, bias: &Vec<f32>, floor: f32) -> Result {
        x.iter_mut().zip(bias.iter().cycle()).for_each(|(x, bias)| *x = (*x + bias).max(floor));
        Ok(())
    }

    fn relu_backward(&self, gradient: &mut Vec<f32>, activation: &Vec<f32>) -> Result {
        gradient.iter_mut().zip(activation).filter(|(_, a)| **a <= 0.0).for_each(|(g, _)| *g = 0.0);
        Ok(())
    }

    fn add_scaled(&self, y: &mut Vec<f32>, x: &Vec<f32>, scale: f32) -> Result {
        y.iter_mut().zip(x).for_each(|(y, x)| *y += scale * x);
        Ok(())
    }
}
