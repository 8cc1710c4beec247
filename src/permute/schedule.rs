//! All that one rank copies in one run of a plan, with the element type erased.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::alltoall::{Alltoall, Area, LocalStep, Ranges};
use super::{Chunk, DeviceTiling, HostTiling, PeerTransfer, Permute};
use crate::codec::ErasedCodec;

const LINE: usize = 64;

/// How the blocks of an array get to their ranks. The results are the same.
///
/// | On the host | Copies of a byte | Scratch |
/// |---|---|---|
/// | `Direct`, from a `SharedBuf` | 1 | None |
/// | `Direct`, from another buffer | 2 | None |
/// | `Pipelined` | 2, and the transport's | Up to 8 MiB |
/// | `Alltoall` | 2 or 3, and the transport's | Up to one array; for a halo, all that it sends and receives |
///
/// Scratch comes from the rank's pool, which keeps 256 MiB and rounds lengths up to a power of two. So only
/// an `Alltoall` with more than 128 MiB of scratch allocates in every run.
///
/// On GPUs, `Direct` is one pass if all ranks share a context and do not use NCCL, and is otherwise
/// `Alltoall`. Without NCCL, a plan that is ordered on a stream goes by way of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Exchange {
    /// On one host, a single pass that permutes straight out of the peers' buffers, if those are
    /// [`SharedBuf`](crate::SharedBuf)s or on a GPU that can map them. Other host buffers go
    /// through the team's shared memory. Between hosts it is `Pipelined`.
    #[default]
    Direct,
    /// Blocks are cut into chunks, and each is packed or unpacked while others travel.
    Pipelined,
    /// Pack everything, one `alltoallv`, unpack everything. Into a layout with a halo a plan is
    /// `Pipelined` instead, as this packs into the output.
    Alltoall,
}

/// The copies of one rank, and how to run them. The bytes that are read and those that are written
/// never overlap, even if the input and the output are one array.
#[derive(Clone)]
pub(crate) struct Schedule {
    pub rank: usize,
    pub size: usize,
    pub width: usize,
    /// The bytes in this rank's input and output.
    pub lens: [usize; 2],
    pub is_in_place: bool,
    /// Whether the output is a separate array with a halo, whose cells must keep their values. The
    /// output cannot serve as a staging buffer then.
    pub has_margin: bool,
    /// The copies from this rank's input into its own output.
    pub own: Vec<Permute>,
    /// The transfers to other ranks, in ring order from the next rank on.
    pub sends: Vec<PeerTransfer>,
    /// The transfers from other ranks, in reverse ring order from the previous rank on.
    pub receives: Vec<PeerTransfer>,
    /// The bytes in the largest array of any rank.
    pub largest: usize,
    /// Whether no rank sends anything.
    pub is_local: bool,
    pub exchange: Exchange,
    /// The steps of `Exchange::Alltoall`, computed once so that a run allocates nothing.
    pub alltoall: Option<Alltoall>,
    /// The codec for transfers that leave the host. Only a pipelined exchange uses it.
    pub codec: Option<Arc<dyn ErasedCodec>>,
    pub host_tiling: HostTiling,
    pub device_tiling: DeviceTiling,
}

/// The layout of the scratch memory for a pipelined exchange on the host: a ring of slots for
/// sending, one for receiving, and with a codec a spare slot for an uncompressed chunk.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    /// The limit on a chunk's length, which is the same on all ranks.
    pub limit: usize,
    /// The bytes in a slot.
    pub len: usize,
    /// The number of slots in each ring.
    pub in_ring: usize,
    /// The bytes in the spare slot.
    pub spare: usize,
}

impl Slots {
    /// The most chunks that are in flight in each direction.
    pub const MOST: usize = 8;

    pub fn bytes(&self) -> usize {
        2 * self.in_ring * self.len + self.spare
    }
}

impl Schedule {
    pub fn transfers(&self) -> impl Iterator<Item = &PeerTransfer> {
        self.sends.iter().chain(&self.receives)
    }

    /// Checks that a buffer of `bytes` can hold the input, if `index` is 0, or the output, if it is
    /// 1.
    pub fn check_len(&self, index: usize, bytes: usize) -> Result<(), String> {
        let name = if self.is_in_place { "array" } else { ["input", "output"][index] };
        match [bytes, self.lens[index]].map(|it| it / self.width) {
            [len, needed] if len < needed => Err(format!(
                "the {name} has {len} elements. It needs at least {needed}, the `len` of its layout"
            )),
            _ => Ok(()),
        }
    }

    pub fn codec_for(&self, transfer: &PeerTransfer) -> Option<&Arc<dyn ErasedCodec>> {
        self.codec.as_ref().filter(|_| transfer.leaves_host)
    }

    /// The limit on a chunk's length, and an upper bound on the length of this rank's chunks.
    fn chunk_limits(&self) -> (usize, usize) {
        let limit = (self.largest / 8).clamp(16 << 10, 512 << 10) / LINE * LINE;
        (limit, self.transfers().map(|it| it.bytes().min(limit)).max().unwrap_or(0))
    }

    /// Every length that a pipelined exchange asks its codec about.
    pub fn chunk_lengths(&self) -> impl Iterator<Item = usize> + use<> {
        let (limit, longest) = self.chunk_limits();
        let chunks = self.transfers().flat_map(|transfer| transfer.chunks(limit));
        BTreeSet::from_iter(chunks.map(Chunk::bytes).chain([longest])).into_iter()
    }

    /// The slots for a pipelined exchange. Together they take no more than the largest array, or
    /// than 128 KiB if that is more.
    pub fn slots(&self) -> Slots {
        let (limit, longest) = self.chunk_limits();
        let code = self.codec.as_ref().map(|codec| codec.length(longest).bound());
        // A slot also has room for the length of a code.
        let len = code.map_or(longest, |code| code.max(longest) + LINE).next_multiple_of(LINE);
        let spare = code.map_or(0, |_| longest);
        let room = self.largest.max(8 * limit) - spare;
        Slots { limit, len, in_ring: (room / 2 / len.max(1)).clamp(1, Slots::MOST), spare }
    }

    /// The schedule as a single `alltoallv`.
    ///
    /// To save scratch memory, the output serves as one of the two staging buffers, so it must have
    /// no margin. Normally the data is packed into the output and received into scratch. If the
    /// packed data does not fit there, it is packed into scratch, received into the output, and
    /// *bounced* back to scratch for unpacking. An exchange in place stages both directions in
    /// scratch.
    pub fn as_alltoall(&self) -> Alltoall {
        use Area::*;
        let total =
            |transfers: &[PeerTransfer]| transfers.iter().map(PeerTransfer::bytes).sum::<usize>();
        let (sent, received) = (total(&self.sends), total(&self.receives));
        let is_bounced = !self.is_in_place && sent > self.lens[1];
        let (send_area, recv_area, start) = match self.is_in_place {
            true => (Scratch, Scratch, sent),
            false if is_bounced => (Scratch, Output, 0),
            false => (Output, Scratch, 0),
        };
        let (sends, receives) = (self.place(&self.sends, 0), self.place(&self.receives, start));
        let packing =
            self.sends.iter().flat_map(|it| it.chunk(usize::MAX, 0).packing(sends[it.peer].start));
        let unpacking = self
            .receives
            .iter()
            .flat_map(|it| it.chunk(usize::MAX, 0).unpacking(receives[it.peer].start));
        let before = packing.map(|it| LocalStep(it, Input, send_area)).collect();
        let bounce = (is_bounced && received > 0)
            .then(|| LocalStep(Permute::linear(self.width, received, 0, 0), Output, Scratch));
        let after = bounce.into_iter().chain(unpacking.map(|it| LocalStep(it, Scratch, Output)));
        let after = after.chain(self.own.iter().map(|it| LocalStep(*it, Input, Output))).collect();
        let scratch = if is_bounced { sent } else { start + received };
        Alltoall {
            before,
            sends: (send_area, sends),
            receives: (recv_area, receives),
            after,
            scratch,
        }
    }

    /// Lays the blocks of `transfers` out one after another, from byte `end` on.
    fn place(&self, transfers: &[PeerTransfer], mut end: usize) -> Ranges {
        let mut ranges = vec![0..0; self.size];
        for transfer in transfers {
            ranges[transfer.peer] = end..end + transfer.bytes();
            end += transfer.bytes();
        }
        ranges.into()
    }
}
