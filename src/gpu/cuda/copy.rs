//! Asynchronous copies on a stream.

use std::ptr;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUmemorytype};

use super::driver::gpu_error;
use crate::error::Fallible;

/// The driver performs shorter host-to-device copies on the GPU's compute engine.
const INLINED: usize = 32 << 10;

/// Copies `len` bytes. Source and target may each be device memory or pinned memory.
///
/// # Safety
/// Source and target have `len` bytes, and stay allocated until `stream` has run the copy.
pub(crate) unsafe fn copy(
    stream: &CudaStream,
    from: CUdeviceptr,
    into: CUdeviceptr,
    len: usize,
) -> Fallible {
    if len > 0 {
        // SAFETY: the caller vouches for both.
        unsafe { sys::cuMemcpyAsync(into, from, len, stream.cu_stream()) }
            .result()
            .map_err(gpu_error)?;
    }
    Ok(())
}

/// Copies from the device memory of another context of this process.
///
/// # Safety
/// As for [`copy`], and the source's context stays alive too.
pub(crate) unsafe fn copy_between_contexts(
    stream: &CudaStream,
    (from, source_context): (CUdeviceptr, CUcontext),
    into: CUdeviceptr,
    len: usize,
) -> Fallible {
    let context = stream.context().cu_ctx();
    // SAFETY: the caller vouches for both.
    let status = unsafe {
        sys::cuMemcpyPeerAsync(into, context, from, source_context, len, stream.cu_stream())
    };
    Ok(status.result().map_err(gpu_error)?)
}

/// Copies from pinned memory to the device.
///
/// Processes that share a GPU are time-sliced on its compute engine, and each switch costs 145 µs.
/// So a short copy is made as a 2D copy of two rows, which the driver gives to a copy engine.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn upload(
    stream: &CudaStream,
    from: CUdeviceptr,
    into: CUdeviceptr,
    len: usize,
) -> Fallible {
    let row = if len < INLINED { len / 2 } else { 0 };
    let rows = sys::CUDA_MEMCPY2D {
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcDevice: from,
        dstDevice: into,
        srcPitch: row,
        dstPitch: row,
        WidthInBytes: row,
        Height: 2,
        srcXInBytes: 0,
        srcY: 0,
        srcHost: ptr::null(),
        srcArray: ptr::null_mut(),
        dstXInBytes: 0,
        dstY: 0,
        dstHost: ptr::null_mut(),
        dstArray: ptr::null_mut(),
    };
    let done = 2 * row;
    // SAFETY: the rows and the rest make up what the caller vouches for.
    unsafe {
        if row > 0 {
            sys::cuMemcpy2DAsync_v2(&rows, stream.cu_stream()).result().map_err(gpu_error)?;
        }
        copy(stream, from + done as u64, into + done as u64, len - done)
    }
}
