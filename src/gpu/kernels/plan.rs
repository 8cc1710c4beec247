//! Turning a call into the blocks that each rank sends and receives, and choosing its kernel.
//!
//! All ranks must choose alike, so the kernel and its grid rest only on lengths that all know.

use super::layout::{Arguments, LANE_PACKETS, PACK, PACKET_LANES, Range, THREADS};
use crate::buffer::Span;
use crate::call::{Call, Collective::*};
use crate::gpu::call::GpuCall;

/// Up to these lengths a staged allreduce is one-shot, if the ranks spin and if they do not. A
/// two-shot allreduce moves less data, and takes a second meeting.
const MOST_IN_ONE_SHOT: [usize; 2] = [256 << 10, 4 << 20];

/// The kernels of kernels/collective.cu.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kernel {
    Packets,
    Staged,
    Direct,
}

/// What is the same for all calls of a team.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    pub rank: usize,
    pub size: usize,
    /// The most blocks in a grid.
    pub lanes: usize,
    /// What a lane can stage for one peer at one meeting.
    pub slot_len: usize,
    pub is_one_context: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Plan {
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: usize,
    is_two_shot: bool,
}

impl Plan {
    pub fn new(call: &Call, team: Geometry, waits_in_stream: bool) -> Plan {
        let (longest, in_packets) = (agreed_longest(call), LANE_PACKETS * PACK);
        let kernel = match longest {
            _ if waits_in_stream || matches!(call.collective, Scan | ExclusiveScan) => {
                Kernel::Staged
            }
            Some(len) if len <= team.lanes.min(PACKET_LANES) * in_packets => Kernel::Packets,
            // In place, a rank would overwrite blocks that its peers have yet to read.
            _ if team.is_one_context && call.collective != AlltoallInPlace => Kernel::Direct,
            _ => Kernel::Staged,
        };
        let is_long = longest > Some(MOST_IN_ONE_SHOT[usize::from(waits_in_stream)]);
        let is_two_shot = call.collective == Allreduce
            && (kernel == Kernel::Direct || kernel == Kernel::Staged && is_long && team.size > 2);
        let (threads, in_block) = match kernel {
            Kernel::Packets => (THREADS.min(team.size * LANE_PACKETS), in_packets),
            _ => (THREADS, THREADS * PACK),
        };
        let longest = longest.map(|len| if is_two_shot { slice_len(len, team.size) } else { len });
        let blocks = longest.map_or(team.lanes, |len| len.div_ceil(in_block).clamp(1, team.lanes));
        Plan { kernel, blocks, threads, is_two_shot }
    }

    /// Enters the call's blocks into `arguments`. `locate` gives the place of a span.
    pub fn describe(
        &self,
        (call, team): (&GpuCall, Geometry),
        locate: impl Fn(Span) -> Range,
        arguments: &mut Arguments,
    ) {
        let Call { collective, root, ref input, ref output, .. } = call.call;
        let only_if = |condition, span| if condition { span } else { Span::EMPTY };
        let slice = slice_len(input.whole.len, team.size);
        for (peer, into) in arguments.ranks[..team.size].iter_mut().enumerate() {
            let (is_root, is_to_root) = (team.rank == root, peer == root);
            let (send, recv) = match collective {
                _ if call.device_counts.is_some() => (input.whole, output.whole),
                _ if self.is_two_shot => {
                    (input.whole.piece(peer, slice), output.whole.piece(peer, slice))
                }
                Allreduce => (input.whole, Span::EMPTY),
                Reduce => (only_if(is_to_root, input.whole), Span::EMPTY),
                Scan => (only_if(peer >= team.rank, input.whole), Span::EMPTY),
                ExclusiveScan => (only_if(peer > team.rank, input.whole), Span::EMPTY),
                ReduceScatter | ReduceScatterv => (input.get(peer), Span::EMPTY),
                Broadcast => (
                    only_if(is_root && !is_to_root, input.whole),
                    only_if(is_to_root && !is_root, output.whole),
                ),
                Allgather | Allgatherv => (input.whole, output.get(peer)),
                Gather | Gatherv => (only_if(is_to_root, input.whole), output.get(peer)),
                Scatter | Scatterv => (input.get(peer), only_if(is_to_root, output.whole)),
                Alltoall | AlltoallInPlace | Alltoallv => (input.get(peer), output.get(peer)),
                _ => unreachable!("the selector has chosen kernels for {collective}"),
            };
            (into.send, into.recv) = (locate(send), locate(recv));
        }
        arguments.shares_fold = self.is_two_shot.into();
        arguments.inputs = match collective {
            Scan => team.rank + 1,
            ExclusiveScan => team.rank,
            _ => team.size,
        };
        arguments.folded = match self.is_two_shot {
            true => arguments.ranks[team.rank].recv,
            false => locate(only_if(arguments.inputs > 0, output.whole)),
        };
        if let Some(counts) = &call.device_counts {
            [arguments.send_counts, arguments.recv_counts] = counts.addresses;
            arguments.row_len = counts.row_len;
        }
    }

    /// The meetings of a staged call. Where the ranks do not know each other's lengths, this counts
    /// the ones that this rank's own blocks can take.
    pub fn meetings(&self, call: &Call, team: Geometry) -> u64 {
        let longest = match agreed_longest(call) {
            Some(len) if self.is_two_shot => slice_len(len, team.size),
            Some(len) => len,
            None => call.input.longest().max(call.output.longest()),
        };
        (longest.div_ceil(self.blocks * team.slot_len).max(1) as u64) << u8::from(self.is_two_shot)
    }
}

/// The length of the longest block that any rank sends, if all ranks know it.
fn agreed_longest(call: &Call) -> Option<usize> {
    match call.collective {
        Gatherv | Scatterv | Alltoallv => None,
        Scatter | Allgatherv => Some(call.output.longest()),
        _ => Some(call.input.longest()),
    }
}

/// The length of the slices of a two-shot allreduce. A pack holds whole elements.
fn slice_len(len: usize, size: usize) -> usize {
    len.div_ceil(size).next_multiple_of(PACK)
}
