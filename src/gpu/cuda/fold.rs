//! The fold of kernels/reduce.cu.

use std::path::Path;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaContext, CudaStream, DriverError};

use super::kernel::Kernel;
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
pub(crate) struct FoldKernel(Kernel);

impl FoldKernel {
    /// Loads it into `context`, which is current. Blocks for as long as the compiler takes.
    pub fn load(
        context: &Arc<CudaContext>,
        Fold { kind, reduce, inputs }: Fold,
        nvrtc_library: Option<&Path>,
    ) -> Result<FoldKernel> {
        let macros = format!("INPUTS={inputs} ELEMENT={kind:?} OPERATOR={reduce:?}");
        Kernel::load(context, ("reduce.cu", c"fold"), &macros, nvrtc_library).map(FoldKernel)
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
        let blocks = bytes.div_ceil(THREADS * BYTES_A_THREAD);
        let parameters = [&raw const output, ptr::from_ref(&bytes).cast(), inputs.as_ptr()];
        // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
        unsafe { self.0.launch(stream, (blocks, THREADS), parameters.map(|it| it.cast())) }
    }
}
