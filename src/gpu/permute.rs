//! A transpose or a halo exchange of arrays on a GPU, as rounds of packing, exchanging and
//! unpacking.
//!
//! This file only plans. Through NCCL, each round becomes a group of sends and receives between
//! kernels. On the native path it becomes messages, unless the ranks can read each other's arrays,
//! in which case one pass of the permute kernel does everything.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;

use super::cuda::{ArrayKernel, Coding};
use crate::buffer::{Blocks, Span};
use crate::call::{Call, Collective, Signature};
use crate::codec::FixedRate;
use crate::element::Kind;
use crate::permute::{Alltoall, Area, Exchange, LocalStep, PeerTransfer, Permute, Schedule};

/// Chunks in scratch start at multiples of this, which every element's alignment divides.
const ALIGNMENT: usize = 256;

/// A kernel launch on this rank's own memory.
#[derive(Clone)]
pub(super) enum GpuStep {
    Permute(Permute, Area, Area),
    /// Encodes or decodes between two ranges of scratch.
    Code {
        decodes: bool,
        plain: Range<usize>,
        code: Range<usize>,
    },
}

/// A round may begin once the round before the previous one has ended.
pub(super) struct GpuRound {
    pub before: Vec<GpuStep>,
    /// The area that is sent from, and each rank's block in it.
    sends: (Area, Arc<[Range<usize>]>),
    receives: (Area, Arc<[Range<usize>]>),
    pub after: Vec<GpuStep>,
}

impl GpuRound {
    /// The sends and the receives that are not empty, each as a peer and a span.
    pub fn transfers(&self, areas: [Span; 3]) -> [Vec<(usize, Span)>; 2] {
        [&self.sends, &self.receives].map(|(area, ranges)| {
            let blocks = ranges.iter().map(|it| areas[*area as usize].slice(it.clone()));
            blocks.enumerate().filter(|(_, block)| !block.is_empty()).collect()
        })
    }
}

pub(super) struct GpuPermute {
    pub schedule: Arc<Schedule>,
    /// The input and the output.
    pub arrays: [Span; 2],
    pub rounds: Vec<GpuRound>,
    /// The copies that stay on this rank, which may run at any time.
    pub own: Vec<GpuStep>,
    pub scratch: usize,
    /// The bits for each scalar, if there is a codec.
    bits: Option<usize>,
    is_double: bool,
}

impl GpuPermute {
    /// Fails, with the message for the user, if the schedule's codec has no kernel.
    pub fn new(
        schedule: &Arc<Schedule>,
        signature: &Signature,
        arrays: [Span; 2],
    ) -> Result<GpuPermute, String> {
        let kind = signature.element.and_then(|element| element.kind);
        let is_double = matches!(kind, Some(Kind::F64 | Kind::ComplexF64));
        let bits = schedule.codec.as_ref().map(|codec| {
            let bits = codec.as_any().downcast_ref().map(|&FixedRate { bits }| bits);
            let name = codec.name();
            bits.ok_or_else(|| format!("{name} cannot run on a GPU. Use FixedRate, or no codec"))
        });
        let (bits, (rounds, own, scratch)) = (bits.transpose()?, plan(schedule));
        Ok(GpuPermute { schedule: schedule.clone(), arrays, rounds, own, scratch, bits, is_double })
    }

    /// A call on the two arrays that has no blocks, for the code that all GPU calls go through.
    pub fn placeholder_call(&self) -> Call {
        let [input, output] = self.arrays.map(|whole| Blocks::even(whole, 0));
        Call::moving(Collective::Alltoallv, 0, input, output)
    }

    /// The launch for `step`, given the addresses of the input, the output and the scratch.
    /// Panics if the step would leave those areas.
    pub fn kernel(&self, step: &GpuStep, bases: [CUdeviceptr; 3]) -> ArrayKernel {
        let lens = [self.arrays[0].len, self.arrays[1].len, self.scratch];
        let base = |area: Area, reach: usize| {
            assert!(reach <= lens[area as usize], "a step reaches past its area");
            bases[area as usize]
        };
        match step {
            GpuStep::Permute(copy, from, into) => {
                let [read, written] = copy.reach();
                self.copy_kernel(copy, base(*from, read), base(*into, written))
            }
            GpuStep::Code { decodes, plain, code } => {
                let bits = self.bits.expect("a schedule that codes has a codec");
                let coding = Coding { decodes: *decodes, is_double: self.is_double };
                let at = |range: &Range<usize>| base(Area::Scratch, range.end) + range.start as u64;
                let count = plain.len() / if self.is_double { 8 } else { 4 };
                ArrayKernel::Code { coding, bits, count, values: at(plain), code: at(code) }
            }
        }
    }

    /// The launch for `copy` between the arrays at these addresses.
    pub fn copy_kernel(&self, copy: &Permute, from: CUdeviceptr, into: CUdeviceptr) -> ArrayKernel {
        let (from, into) = (from as usize + copy.from, into as usize + copy.into);
        ArrayKernel::Permute(Permute { from, into, ..*copy }, self.schedule.device_tiling)
    }
}

/// The most device memory that a run of `schedule` takes from the team's pool.
pub(crate) fn permute_scratch_bytes(schedule: &Schedule) -> usize {
    plan(schedule).2
}

/// The rounds, the steps that belong to no round, and the length of the scratch.
fn plan(schedule: &Schedule) -> (Vec<GpuRound>, Vec<GpuStep>, usize) {
    if schedule.exchange == Exchange::Pipelined || schedule.has_margin {
        return plan_pipelined(schedule);
    }
    let Alltoall { before, sends, receives, after, scratch } = schedule.as_alltoall();
    let steps = |steps: Vec<LocalStep>| {
        steps.into_iter().map(|it| GpuStep::Permute(it.0, it.1, it.2)).collect()
    };
    let round = GpuRound { before: steps(before), sends, receives, after: steps(after) };
    (vec![round], Vec::new(), scratch)
}

/// Each round carries one chunk of every transfer, and the rounds use two sets of slots in turn.
/// With a codec, scratch begins with one more slot, for a chunk that is not yet or no longer coded.
fn plan_pipelined(schedule: &Schedule) -> (Vec<GpuRound>, Vec<GpuStep>, usize) {
    use Area::*;
    // Two slots in each direction and the plain slot make five.
    let limit = |transfer: &PeerTransfer| (transfer.bytes() / 5).max(64 << 10);
    let slot = |it: &PeerTransfer| it.bytes().min(limit(it)).next_multiple_of(ALIGNMENT);
    let coded = schedule.transfers().filter(|it| schedule.codec_for(it).is_some());
    let plain_slot = coded.map(slot).max().unwrap_or(0);
    let set: usize = schedule.transfers().map(slot).sum();
    let count = schedule.transfers().map(|it| it.chunk_count(limit(it))).max().unwrap_or(0);

    let round = |number: usize| {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        let (mut sends, mut receives) = (vec![0..0; schedule.size], vec![0..0; schedule.size]);
        let mut start = plain_slot + number % 2 * set;
        for (index, transfer) in schedule.transfers().enumerate() {
            let chunk = transfer.chunk(limit(transfer), number);
            let (bytes, decodes) = (chunk.bytes(), index >= schedule.sends.len());
            // A chunk travels as it is if its code would be no shorter.
            let coded_len = schedule.codec_for(transfer).map(|it| it.length(bytes).bound());
            let coded_len = coded_len.filter(|&len| len < bytes);
            let block = start..start + coded_len.unwrap_or(bytes);
            let packed = coded_len.map_or(start, |_| 0);
            let coding =
                coded_len.map(|_| GpuStep::Code { decodes, plain: 0..bytes, code: block.clone() });
            if decodes {
                receives[transfer.peer] = block;
                after.extend(coding);
                after.extend(
                    chunk.unpacking(packed).map(|it| GpuStep::Permute(it, Scratch, Output)),
                );
            } else {
                sends[transfer.peer] = block;
                before.extend(chunk.packing(packed).map(|it| GpuStep::Permute(it, Input, Scratch)));
                before.extend(coding);
            }
            start += slot(transfer);
        }
        let (sends, receives) = ((Scratch, sends.into()), (Scratch, receives.into()));
        GpuRound { before, sends, receives, after }
    };
    let own = schedule.own.iter().map(|it| GpuStep::Permute(*it, Input, Output));
    ((0..count).map(round).collect(), own.collect(), plain_slot + count.min(2) * set)
}
