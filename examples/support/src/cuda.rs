//! The operations as CUDA kernels, one thread for each element of the result.

use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::{Backend, Matrix, Result};

type Buffer = CudaSlice<f32>;

/// Queues its work on a stream.
pub struct Cuda {
    stream: Arc<CudaStream>,
    matmul: CudaFunction,
    add_bias: CudaFunction,
    relu_backward: CudaFunction,
    add_scaled: CudaFunction,
}

impl Cuda {
    /// Loads the kernels, which the driver compiles.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let module = stream.context().load_module(Ptx::from_src(include_str!("network.ptx")))?;
        Ok(Self {
            stream: stream.clone(),
            matmul: module.load_function("matmul")?,
            add_bias: module.load_function("add_bias")?,
            relu_backward: module.load_function("relu_backward")?,
            add_scaled: module.load_function("add_scaled")?,
        })
    }
}

fn threads(count: u32) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (count.div_ceil(128), 1, 1),
        block_dim: (128, 1, 1),
        shared_mem_bytes: 0,
    }
}

impl Backend for Cuda {
    type Buffer = Buffer;

    fn upload(&self, values: &[f32]) -> Result<Buffer> {
        Ok(self.stream.clone_htod(values)?)
    }

    fn download(&self, buffer: &Buffer) -> Result<Vec<f32>> {
        let values = self.stream.clone_dtoh(buffer)?;
        self.stream.synchronize()?;
        Ok(values)
    }

    fn matmul(&self, a: Matrix<Buffer>, b: Matrix<Buffer>) -> Result<Buffer> {
        let ([rows, depth], [_, columns]) = (a.shape, b.shape);
        assert!(rows * depth == a.buffer.len() && depth * columns == b.buffer.len());
        let mut product = self.stream.alloc_zeros(rows * columns)?;
        let sizes = [
            rows * columns,
            columns,
            depth,
            a.strides[0],
            a.strides[1],
            b.strides[0],
            b.strides[1],
        ];
        let sizes = sizes.map(|size| size as u32);
        let mut launch = self.stream.launch_builder(&self.matmul);
        launch.arg(&mut product).arg(a.buffer).arg(b.buffer);
        for size in &sizes {
            launch.arg(size);
        }
        // SAFETY: the arguments match the kernel's, and the shapes were checked above.
        unsafe { launch.launch(threads(sizes[0])) }?;
        Ok(product)
    }

    fn add_bias(&self, x: &mut Buffer, bias: &Buffer, floor: f32) -> Result {
        let (count, columns) = (x.len() as u32, bias.len() as u32);
        let mut launch = self.stream.launch_builder(&self.add_bias);
        launch.arg(x).arg(bias).arg(&count).arg(&columns).arg(&floor);
        // SAFETY: the arguments match the kernel's, which stays within both lengths.
        unsafe { launch.launch(threads(count)) }?;
        Ok(())
    }

    fn relu_backward(&self, gradient: &mut Buffer, activation: &Buffer) -> Result {
        let count = gradient.len().min(activation.len()) as u32;
        let mut launch = self.stream.launch_builder(&self.relu_backward);
        launch.arg(gradient).arg(activation).arg(&count);
        // SAFETY: the arguments match the kernel's, which stays within the shorter length.
        unsafe { launch.launch(threads(count)) }?;
        Ok(())
    }

    fn add_scaled(&self, y: &mut Buffer, x: &Buffer, scale: f32) -> Result {
        let count = y.len().min(x.len()) as u32;
        let mut launch = self.stream.launch_builder(&self.add_scaled);
        launch.arg(y).arg(x).arg(&count).arg(&scale);
        // SAFETY: the arguments match the kernel's, which stays within the shorter length.
        unsafe { launch.launch(threads(count)) }?;
        Ok(())
    }
}
