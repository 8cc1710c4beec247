//! The fold of kernels/reduce.cu.

use std::path::Path;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

use super::{cache, failure, nvrtc};
use crate::element::Kind;
use crate::error::Result;
use crate::reduce::Reduce;

const THREADS: usize = 256;
/// The kernel's `Pack`.
const BYTES_A_THREAD: usize = 16;

/// What a kernel is compiled for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fold {
    pub kind: Kind,
    pub reduce: Reduce,
    pub inputs: usize,
}

/// Drop it in its own context.
pub(crate) struct FoldKernel {
    module: sys::CUmodule,
    function: sys::CUfunction,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for FoldKernel {}

impl FoldKernel {
    /// Loads it into `context`, which is current. Blocks for as long as the compiler takes.
    pub fn load(
        context: &Arc<CudaContext>,
        Fold { kind, reduce, inputs }: Fold,
        nvrtc_library: Option<&Path>,
    ) -> Result<FoldKernel> {
        let failed = failure("loading the fold kernel");
        let (major, minor) = context.compute_capability().map_err(failed)?;
        let options = [
            &format!("-DINPUTS={inputs}"),
            &format!("-DELEMENT={kind:?}"),
            &format!("-DOPERATOR={reduce:?}"),
            &format!("--gpu-architecture=sm_{major}{minor}"),
            "--std=c++17",
            "--device-as-default-execution-space",
            "--device-int128",
            // The host rounds after each multiplication.
            "--fmad=false",
        ];
        let nvrtc = nvrtc::load(nvrtc_library)?;
        let recipe = nvrtc.recipe("reduce.cu", &options);
        let code = cache::get_or_make(&recipe, || nvrtc.compile("reduce.cu", &options))?;
        // SAFETY: the code is all that NVRTC wrote, and the module is loaded when it is searched.
        unsafe {
            let module = result::module::load_data(code.as_ptr().cast()).map_err(failed)?;
            let function = result::module::get_function(module, c"fold".into()).map_err(failed)?;
            Ok(FoldKernel { module, function })
        }
    }

    /// Folds vectors of `bytes` into `output`, which may be one of them.
    ///
    /// # Safety
    /// There are as many `inputs` as it was compiled for. All vectors hold whole, aligned elements,
    /// and stay allocated until the kernel has run.
    pub unsafe fn launch(
        &self,
        stream: &CudaStream,
        inputs: &[CUdeviceptr],
        output: CUdeviceptr,
        bytes: usize,
    ) -> Result<(), DriverError> {
        let grid = (bytes.div_ceil(THREADS * BYTES_A_THREAD) as u32, 1, 1);
        let mut parameters = [&raw const output, ptr::from_ref(&bytes).cast(), inputs.as_ptr()]
            .map(|it| it.cast_mut().cast());
        let (block, stream) = ((THREADS as u32, 1, 1), stream.cu_stream());
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { result::launch_kernel(self.function, grid, block, 0, stream, &mut parameters) }
    }
}

impl Drop for FoldKernel {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and is unloaded once.
        let _ = unsafe { result::module::unload(self.module) };
    }
}
