//! The four operations that the network is made of.

use crate::Result;

/// A buffer read as a matrix, whose strides may transpose it.
pub struct Matrix<'a, Buffer> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) shape: [usize; 2],
    pub(crate) strides: [usize; 2],
}

impl<'a, Buffer> Matrix<'a, Buffer> {
    pub(crate) fn new(buffer: &'a Buffer, rows: usize, columns: usize) -> Self {
        Self { buffer, shape: [rows, columns], strides: [columns, 1] }
    }

    pub(crate) fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }
}

/// Somewhere to keep and compute on arrays of `f32`.
pub trait Backend {
    /// One array.
    type Buffer;

    /// Copies `values` in.
    fn upload(&self, values: &[f32]) -> Result<Self::Buffer>;

    /// Copies a buffer out, which waits for the work before it.
    fn download(&self, buffer: &Self::Buffer) -> Result<Vec<f32>>;

    /// The matrix product, in row-major order.
    fn matmul(&self, a: Matrix<Self::Buffer>, b: Matrix<Self::Buffer>) -> Result<Self::Buffer>;

    /// Adds `bias` to each row of `x`, and raises what is below `floor` to it.
    fn add_bias(&self, x: &mut Self::Buffer, bias: &Self::Buffer, floor: f32) -> Result;

    /// Zeroes `gradient` wherever `activation` is not positive.
    fn relu_backward(&self, gradient: &mut Self::Buffer, activation: &Self::Buffer) -> Result;

    /// `y += scale * x`.
    fn add_scaled(&self, y: &mut Self::Buffer, x: &Self::Buffer, scale: f32) -> Result;
}
