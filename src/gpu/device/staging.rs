//! Copying a call's buffers to pinned staging buffers and back, to run the collective on the host.

use cudarc::driver::CudaStream;

use super::Device;
use crate::error::Fallible;
use crate::gpu::call::GpuCall;
use crate::gpu::cuda::{MemoryKind, PoolBuffer, copy, gpu_error, upload};
use crate::gpu::timeline::TimelinePoint;

impl Device {
    /// Enqueues both copies, with a wait for the host between them. Returns the start of that wait.
    ///
    /// # Safety
    /// The call's buffers stay allocated until `stream` has run this.
    pub unsafe fn enqueue_staged(
        &mut self,
        stream: &CudaStream,
        call: &GpuCall,
    ) -> Fallible<(TimelinePoint, Vec<PoolBuffer>)> {
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            let staging = self.copy_to_staging(stream, call)?;
            let start = self.timeline.add_wait(stream).map_err(gpu_error)?;
            self.copy_from_staging(stream, call, &staging)?;
            Ok((start, staging))
        }
    }

    /// Returns one staging buffer for each of the call's buffers.
    ///
    /// # Safety
    /// The call's buffers stay allocated until `stream` has run this.
    pub unsafe fn copy_to_staging(
        &mut self,
        stream: &CudaStream,
        call: &GpuCall,
    ) -> Fallible<Vec<PoolBuffer>> {
        for (index, &(address, len)) in call.extents.0[..call.locations.len()].iter().enumerate() {
            if self.staging.get(index).is_none_or(|staging| staging.len < len) {
                let longer = self.allocate(MemoryKind::Pinned, len)?;
                // A shorter one moves up in the list, because an earlier call may still be using
                // it.
                self.staging.insert(index, longer);
            }
            // SAFETY: the caller vouches for the buffer, and the device keeps the staging buffer.
            unsafe { copy(stream, address, self.staging[index].address, len) }?;
        }
        Ok(self.staging[..call.locations.len()].to_vec())
    }

    /// Copies the call's output back to the device.
    ///
    /// # Safety
    /// As for `copy_to_staging`, which returned `staging` for this call.
    pub unsafe fn copy_from_staging(
        &self,
        stream: &CudaStream,
        call: &GpuCall,
        staging: &[PoolBuffer],
    ) -> Fallible {
        let output = call.call.output.whole;
        let from = staging[output.region.0].address + output.offset as u64;
        // SAFETY: `address` checks the span, and the staging buffer is as long as its region.
        unsafe { upload(stream, from, self.address(call.extents, output), output.len) }
    }
}
