//! Uses of CUDA and NCCL that belong to no running call.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::cuda::{self, Alias, RegisteredSlice};
use super::nccl;
use crate::config::{Config, GpuChoice};
use crate::error::Result;

/// For `unisono doctor`: each library's name, its version, and whether the settings require it.
pub(crate) fn describe_libraries(config: &Config) -> Vec<(&'static str, Result<String>, bool)> {
    let (nccl, nvrtc) = (config.nccl_library.as_deref(), config.nvrtc_library.as_deref());
    let needs_gpu = config.gpu != GpuChoice::Auto;
    vec![
        ("CUDA driver", cuda::describe_driver(), needs_gpu),
        ("GPUs", cuda::describe_gpus(), needs_gpu),
        ("NCCL", nccl::describe(nccl), config.gpu == GpuChoice::Nccl || nccl.is_some()),
        ("NVRTC", cuda::describe_nvrtc(nvrtc), nvrtc.is_some()),
    ]
}

/// Zeroed memory from NCCL's allocator, or `None` if NCCL is not in use or has no allocator.
pub(crate) fn allocate_registered<T>(
    (config, spans_machines): (Config, bool),
    stream: &Arc<CudaStream>,
    len: usize,
) -> Result<Option<RegisteredSlice<T>>> {
    let (context, failed) = (stream.context(), cuda::failure("allocating on the GPU"));
    let bytes = context.bind_to_thread().and(cuda::padded_len::<T>(len)).map_err(failed)?;
    if let Some(nccl) = nccl::load_as_chosen(&config, context, spans_machines)?
        && let Some(allocation) = nccl.allocate(context, bytes)?
        && let Some(alias) = Alias::new(context, allocation.address).map_err(failed)?
    {
        // SAFETY: the allocation has room for `len` elements.
        let slice = unsafe { RegisteredSlice::zeros(stream, (alias, allocation), len) };
        return slice.map(Some).map_err(failed);
    }
    Ok(None)
}
