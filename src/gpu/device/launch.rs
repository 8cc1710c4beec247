//! Putting a collective on a stream: the team's own, or the caller's.

use cudarc::driver::CudaStream;
use smallvec::SmallVec;

use super::Device;
use crate::buffer::Span;
use crate::error::Fallible;
use crate::gpu::call::{Extents, GpuCall};
use crate::gpu::cuda::{Fold, copy, gpu_error, is_idle};
use crate::gpu::nccl::{Plan, SCRATCH, SCRATCH_LEN, Step};

impl Device {
    /// Puts `call` on `stream` as NCCL calls and kernels. Returns once all of it is enqueued.
    ///
    /// # Safety
    /// The call's buffers stay allocated until the stream has run it. Either the ranks have
    /// compared their calls, or they are all in different processes, where NCCL accesses a buffer
    /// only from the kernel of its own rank.
    pub unsafe fn launch(&mut self, stream: &CudaStream, call: &GpuCall) -> Fallible {
        // SAFETY: the caller vouches for the buffers and the ranks.
        unsafe {
            match &call.permute {
                Some(permute) => self.permute_through_nccl(stream, call.extents, permute),
                None => self.launch_plan(stream, call, call.extents, &call.nccl_plan()),
            }
        }
    }

    /// As `launch`, but registers the buffers and passes NCCL their registered addresses.
    ///
    /// # Safety
    /// As for `launch`. All ranks call this, each with a [registrable](GpuCall::is_registrable)
    /// call.
    pub unsafe fn launch_registered(&mut self, stream: &CudaStream, call: &GpuCall) -> Fallible {
        let mut extents = call.extents;
        for (extent, buffer) in extents.0.iter_mut().zip(call.locations.iter()) {
            let allocation = buffer.allocation.as_ref().expect("the call is registrable");
            self.communicator.call(|it| it.register(allocation))?;
            extent.0 = allocation.address;
        }
        // SAFETY: the caller vouches for the buffers, and the extents name the same memory.
        unsafe { self.launch_plan(stream, call, extents, &call.nccl_plan()) }
    }

    /// # Safety
    /// As for `launch`. `extents` are those of the call's buffers.
    pub unsafe fn launch_plan(
        &mut self,
        stream: &CudaStream,
        call: &GpuCall,
        extents: Extents,
        plan: &Plan,
    ) -> Fallible {
        // Allocating and loading can wait for the whole GPU, so they come before NCCL's kernels.
        if plan.needs_scratch {
            self.reserve_scratch(SCRATCH, SCRATCH_LEN)?;
        }
        for step in &plan.steps {
            if let Step::Fold { inputs, .. } = *step {
                self.load_fold(call.fold_of(inputs))?;
            }
        }
        for step in &plan.steps {
            let address = |span| self.address(extents, span);
            // SAFETY: `address` checks each span against memory that stays allocated, and a plan
            // cuts the vectors that it folds only between elements.
            unsafe {
                match *step {
                    Step::Nccl(ref nccl_call) => {
                        self.communicator.call(|it| it.enqueue(nccl_call, address, stream))?
                    }
                    Step::Copy { from, into } => {
                        copy(stream, address(from), address(into), into.len)?
                    }
                    Step::Fold { inputs, stride, into } => {
                        let part = |at| Span { region: SCRATCH, offset: at * stride, ..into };
                        self.fold(stream, call, (0..inputs).map(part), into)?
                    }
                }
            }
        }
        Ok(())
    }

    /// Folds `parts` into `into` with the call's operator. A part whose receive was deferred is
    /// read from the peer's memory.
    ///
    /// # Safety
    /// The call's buffers stay allocated until the stream has run this. Spans hold whole elements.
    pub unsafe fn fold(
        &mut self,
        stream: &CudaStream,
        call: &GpuCall,
        parts: impl Iterator<Item = Span>,
        into: Span,
    ) -> Fallible {
        let address = |span| self.address(call.extents, span);
        let (mut inputs, output): (SmallVec<[_; 16]>, _) =
            (parts.map(address).collect(), address(into));
        inputs.iter_mut().for_each(|it| *it = self.deferred_receives.remove(it).unwrap_or(*it));
        let fold = call.fold_of(inputs.len());
        self.load_fold(fold)?;
        // SAFETY: the fold is for that many inputs, and the caller vouches for the rest.
        Ok(unsafe { self.kernels.fold(stream, fold, &inputs, (output, into.len)) }?)
    }

    /// Loading would block inside CUDA until NCCL's kernels in the pod have ended. They never end
    /// if NCCL has failed, so this waits for them first, and watches for that error meanwhile.
    fn load_fold(&mut self, fold: Fold) -> Fallible {
        while !self.kernels.has_fold(fold) && !is_idle(&self.pod_stream).map_err(gpu_error)? {
            self.check()?;
            std::thread::yield_now();
        }
        Ok(self.kernels.load_fold(fold)?)
    }
}
