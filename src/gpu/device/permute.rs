//! Launching the kernels and the exchanges of a [permute](crate::gpu::permute).

use cudarc::driver::CudaStream;

use super::{Device, PERMUTE_SCRATCH};
use crate::buffer::Span;
use crate::error::Fallible;
use crate::gpu::call::Extents;
use crate::gpu::cuda::{ExportedAddress, SideStream, gpu_error};
use crate::gpu::nccl::NcclCall;
use crate::gpu::permute::{GpuPermute, GpuRound, GpuStep};

impl Device {
    /// Launches packing or unpacking steps. `areas` are the input, the output and the scratch.
    ///
    /// # Safety
    /// The buffers behind `extents` stay allocated until `stream` has run the steps.
    pub unsafe fn launch_steps(
        &mut self,
        stream: &CudaStream,
        (permute, extents, areas): (&GpuPermute, Extents, [Span; 3]),
        steps: &[GpuStep],
    ) -> Fallible {
        let bases = areas.map(|span| self.address(extents, span));
        for step in steps {
            // SAFETY: `kernel` checks the step against the areas, and slots in scratch are aligned.
            unsafe { self.kernels.run(stream, permute.kernel(step, bases)) }?;
        }
        Ok(())
    }

    /// Enqueues each round as a group of NCCL sends and receives between kernels. A permute that
    /// sends nothing needs no communicator.
    ///
    /// # Safety
    /// As for [`Device::launch`].
    pub(super) unsafe fn permute_through_nccl(
        &mut self,
        stream: &CudaStream,
        extents: Extents,
        permute: &GpuPermute,
    ) -> Fallible {
        let GpuPermute { rounds, own, arrays: [input, output], scratch: len, .. } = permute;
        // Allocating and loading can wait for the whole GPU, so they come before NCCL's kernels.
        let outgrown = self.reserve_scratch(PERMUTE_SCRATCH, *len)?;
        self.outgrown.extend(outgrown);
        let areas = [*input, *output, Span { region: PERMUTE_SCRATCH, offset: 0, len: *len }];
        let (job, bases) = ((permute, extents, areas), areas.map(|it| self.address(extents, it)));
        for step in rounds.iter().flat_map(|it| it.before.iter().chain(&it.after)).chain(own) {
            self.kernels.load_array_kernel(permute.kernel(step, bases))?;
        }
        // SAFETY: the caller vouches for the arrays. The exchange stream touches only scratch,
        // which the device keeps.
        unsafe {
            if let [round] = &rounds[..] {
                self.launch_steps(stream, job, &round.before)?;
                self.exchange(stream, round, extents, areas)?;
                self.launch_steps(stream, job, &round.after)?;
                return self.launch_steps(stream, job, own);
            }
            let side = self.exchange_stream.take();
            let side =
                side.map_or_else(|| SideStream::new(self.context()), Ok).map_err(gpu_error)?;
            let mut unpacking = &own[..];
            for round in rounds {
                self.launch_steps(stream, job, &round.before)?;
                side.join(stream).map_err(gpu_error)?;
                // The stream waits for the previous exchange, and unpacks that beside this one.
                stream.join(&side).map_err(gpu_error)?;
                self.exchange(&side, round, extents, areas)?;
                self.launch_steps(stream, job, std::mem::replace(&mut unpacking, &round.after))?;
            }
            stream.join(self.exchange_stream.insert(side)).map_err(gpu_error)?;
            self.launch_steps(stream, job, unpacking)
        }
    }

    /// # Safety
    /// As for `launch_steps`, and the ranks' schedules match.
    unsafe fn exchange(
        &self,
        stream: &CudaStream,
        round: &GpuRound,
        extents: Extents,
        areas: [Span; 3],
    ) -> Fallible {
        let [sends, receives] = round.transfers(areas);
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        let (group, address) =
            (NcclCall::Exchange { sends, receives }, |it| self.address(extents, it));
        // SAFETY: `address` checks each span, and the caller vouches for the rest.
        self.communicator.call(|it| unsafe { it.enqueue(&group, address, stream) })
    }

    /// Permutes in one pass on the team's stream, reading each rank's input where it lies.
    ///
    /// # Safety
    /// The buffers behind `extents` stay allocated until the stream has run this, and each rank's
    /// entry in `inputs` is of an array that is as long as its layout says.
    pub unsafe fn permute_from_peers(
        &mut self,
        extents: Extents,
        permute: &GpuPermute,
        inputs: &[ExportedAddress],
    ) -> Fallible {
        let (schedule, stream) = (&permute.schedule, self.stream());
        let [input, output] = permute.arrays.map(|span| self.address(extents, span));
        let theirs = schedule.receives.iter().map(|it| (it.peer, &it.copies));
        for (peer, copies) in [(schedule.rank, &schedule.own)].into_iter().chain(theirs) {
            let from = match peer == schedule.rank {
                true => input,
                false => self.import(&inputs[peer], peer)?.address,
            };
            for copy in copies {
                assert!(copy.reach()[1] <= permute.arrays[1].len, "a box reaches past its array");
                // SAFETY: the caller vouches for both arrays, and the import keeps a peer's alive.
                unsafe { self.kernels.run(&stream, permute.copy_kernel(copy, from, output)) }?;
            }
        }
        Ok(())
    }
}
