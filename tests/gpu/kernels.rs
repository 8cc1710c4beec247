//! Launching the kernels of busy.ptx.

use std::time::Duration;

use unisono::cuda::cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use unisono::cuda::cudarc::nvrtc::Ptx;

pub struct Kernel(CudaFunction);

impl Kernel {
    pub fn load(stream: &CudaStream, name: &str) -> Kernel {
        let module = stream.context().load_module(Ptx::from_src(include_str!("busy.ptx")));
        Kernel(module.unwrap().load_function(name).unwrap())
    }

    pub fn launch(&self, stream: &CudaStream, duration: Duration) {
        let nanoseconds = duration.as_nanos() as u64;
        let alone = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: both kernels take one integer, and touch no memory.
        unsafe { stream.launch_builder(&self.0).arg(&nanoseconds).launch(alone) }.unwrap();
    }
}
