//! The CPU's results at the pace of an imaginary GPU.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaSlice, CudaStream};

use crate::{Backend, Cpu, Matrix, Result, Spin};

/// The imaginary GPU is slow, so that like a real one it falls behind the host.
const PER_MULTIPLY_ADD: Duration = Duration::from_nanos(8);
const PER_KERNEL: Duration = Duration::from_micros(10);

/// Computes on the CPU, and occupies a stream and its pool as a GPU would have.
pub struct Paced {
    stream: Arc<CudaStream>,
    spin: Spin,
}

/// The values, and the device memory that they would take.
type Buffer = (Vec<f32>, CudaSlice<f32>);

impl Paced {
    /// Its work goes to `stream`.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(Self { stream: stream.clone(), spin: Spin::new(stream.context())? })
    }

    fn occupy(&self, multiply_adds: usize) -> Result {
        self.spin
            .launch(&self.stream, PER_KERNEL + PER_MULTIPLY_ADD * u32::try_from(multiply_adds)?)
    }
}

fn on_host(Matrix { buffer, shape, strides }: Matrix<'_, Buffer>) -> Matrix<'_, Vec<f32>> {
    Matrix { buffer: &buffer.0, shape, strides }
}

impl Backend for Paced {
    type Buffer = Buffer;

    fn upload(&self, values: &[f32]) -> Result<Buffer> {
        Ok((values.to_vec(), self.stream.alloc_zeros(values.len())?))
    }

    fn download(&self, buffer: &Buffer) -> Result<Vec<f32>> {
        self.stream.synchronize()?;
        Ok(buffer.0.clone())
    }

    fn matmul(&self, a: Matrix<Buffer>, b: Matrix<Buffer>) -> Result<Buffer> {
        self.occupy(a.shape[0] * a.shape[1] * b.shape[1])?;
        self.upload(&Cpu.matmul(on_host(a), on_host(b))?)
    }

    fn add_bias(&self, x: &mut Buffer, bias: &Buffer, floor: f32) -> Result {
        self.occupy(x.0.len())?;
        Cpu.add_bias(&mut x.0, &bias.0, floor)
    }

    fn relu_backward(&self, gradient: &mut Buffer, activation: &Buffer) -> Result {
        self.occupy(gradient.0.len())?;
        Cpu.relu_backward(&mut gradient.0, &activation.0)
    }

    fn add_scaled(&self, y: &mut Buffer, x: &Buffer, scale: f32) -> Result {
        self.occupy(y.0.len())?;
        Cpu.add_scaled(&mut y.0, &x.0, scale)
    }
}
