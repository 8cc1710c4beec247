//! The copies that a team puts on a stream.

use std::ptr;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUmemorytype};

use super::device::failed;
use crate::error::Fallible;

/// The driver gives shorter uploads to the GPU's compute engine.
const INLINED: usize = 32 << 10;

/// Copies between any two of device memory and pinned memory.
///
/// # Safety
/// Both are that long, and are kept until `stream` has run this.
pub(super) unsafe fn copy(
    stream: &CudaStream,
    from: CUdeviceptr,
    into: CUdeviceptr,
    len: usize,
) -> Fallible {
    if len > 0 {
        // SAFETY: the caller vouches for both.
        unsafe { sys::cuMemcpyAsync(into, from, len, stream.cu_stream()) }
            .result()
            .map_err(failed)?;
    }
    Ok(())
}

/// Copies from the device memory of another context of this process.
///
/// # Safety
/// As for [`copy`], and the context is kept too.
pub(super) unsafe fn copy_from_abroad(
    stream: &CudaStream,
    (from, abroad): (CUdeviceptr, CUcontext),
    into: CUdeviceptr,
    len: usize,
) -> Fallible {
    let home = stream.context().cu_ctx();
    // SAFETY: the caller vouches for both.
    let status =
        unsafe { sys::cuMemcpyPeerAsync(into, home, from, abroad, len, stream.cu_stream()) };
    Ok(status.result().map_err(failed)?)
}

/// Copies from pinned memory. Processes take turns on the compute engine, at 145 µs a turn, so a
/// short copy goes as two rows, which the driver leaves to a copy engine.
///
/// # Safety
/// As for [`copy`].
pub(super) unsafe fn upload(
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
            sys::cuMemcpy2DAsync_v2(&rows, stream.cu_stream()).result().map_err(failed)?;
        }
        copy(stream, from + done as u64, into + done as u64, len - done)
    }
}
