//! A function from kernels/, compiled for the GPU at hand and loaded.

use std::ffi::{CStr, c_void};
use std::path::Path;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};

use super::{cache, failure, nvrtc};
use crate::error::Result;

/// Drop it in its own context.
pub(super) struct Kernel {
    module: sys::CUmodule,
    function: sys::CUfunction,
}

// SAFETY: any thread may use the driver's handles.
unsafe impl Send for Kernel {}

impl Kernel {
    /// Loads it into `context`, which is current. Blocks for as long as the compiler takes.
    /// `macros` are words of the form `NAME=value`.
    pub fn load(
        context: &Arc<CudaContext>,
        (file, name): (&str, &CStr),
        macros: &str,
        nvrtc_library: Option<&Path>,
    ) -> Result<Kernel> {
        let failed = failure("loading a kernel");
        let (major, minor) = context.compute_capability().map_err(failed)?;
        let macros = Vec::from_iter(macros.split_whitespace().map(|it| format!("-D{it}")));
        let fixed = [
            &format!("--gpu-architecture=sm_{major}{minor}"),
            "--std=c++17",
            "--device-as-default-execution-space",
            "--device-int128",
            // The host rounds after each multiplication.
            "--fmad=false",
        ];
        let options = Vec::from_iter(macros.iter().map(String::as_str).chain(fixed));
        let nvrtc = nvrtc::load(nvrtc_library)?;
        let recipe = nvrtc.recipe(file, &options);
        let code = cache::get_or_make(&recipe, || nvrtc.compile(file, &options))?;
        // SAFETY: the code is all that NVRTC wrote, and the module is loaded when it is searched.
        unsafe {
            let module = result::module::load_data(code.as_ptr().cast()).map_err(failed)?;
            let function = result::module::get_function(module, name.into()).map_err(failed)?;
            Ok(Kernel { module, function })
        }
    }

    /// # Safety
    /// `parameters` point to the function's, and the memory that those name is fit for it.
    pub unsafe fn launch<const N: usize>(
        &self,
        stream: &CudaStream,
        (blocks, threads): (usize, usize),
        parameters: [*const c_void; N],
    ) -> Result<(), DriverError> {
        // CUDA refuses an empty grid.
        if blocks == 0 {
            return Ok(());
        }
        let (grid, block) = ((blocks as u32, 1, 1), (threads as u32, 1, 1));
        let parameters = &mut parameters.map(<*const _>::cast_mut);
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            result::launch_kernel(self.function, grid, block, 0, stream.cu_stream(), parameters)
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and is unloaded once.
        let _ = unsafe { result::module::unload(self.module) };
    }
}
