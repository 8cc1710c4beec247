//! The fold of kernels/reduce.cu, for one element type and operator.

use std::path::Path;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

use super::{failure, nvrtc};
use crate::element::Kind;
use crate::error::Result;
use crate::reduce::Reduce;

const THREADS: usize = 256;
/// Each thread takes about this much, which keeps enough of them busy for any element.
const BYTES_A_THREAD: usize = 16;

pub(crate) struct FoldKernel(CudaFunction);

impl FoldKernel {
    /// Blocks for as long as the compiler takes.
    pub fn compile(
        context: &Arc<CudaContext>,
        (kind, reduce): (Kind, Reduce),
        nvrtc_library: Option<&Path>,
    ) -> Result<FoldKernel> {
        let failed = failure("loading the fold kernel");
        let (major, minor) = context.compute_capability().map_err(failed)?;
        let options = [
            &format!("-DELEMENT={kind:?}"),
            &format!("-DOPERATOR={reduce:?}"),
            &format!("--gpu-architecture=sm_{major}{minor}"),
            "--std=c++17",
            "--device-as-default-execution-space",
            "--device-int128",
            // The host rounds after each multiplication.
            "--fmad=false",
        ];
        let code = nvrtc::load(nvrtc_library)?.compile("reduce.cu", &options)?;
        let module = context.load_module(Ptx::from_binary(code)).map_err(failed)?;
        module.load_function("fold").map(FoldKernel).map_err(failed)
    }

    /// Folds `inputs` vectors of `bytes`, `stride` apart from `first` on, into `output`.
    ///
    /// # Safety
    /// All of them hold whole, aligned elements, and stay allocated until the kernel has run.
    pub unsafe fn launch(
        &self,
        stream: &CudaStream,
        (first, stride, inputs): (CUdeviceptr, usize, usize),
        output: CUdeviceptr,
        bytes: usize,
    ) -> Result<(), DriverError> {
        let shape = LaunchConfig {
            grid_dim: (bytes.div_ceil(THREADS * BYTES_A_THREAD) as u32, 1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let inputs = inputs as u32;
        let mut launch = stream.launch_builder(&self.0);
        launch.arg(&output).arg(&first).arg(&stride).arg(&bytes).arg(&inputs);
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { launch.launch(shape) }.map(drop)
    }
}
