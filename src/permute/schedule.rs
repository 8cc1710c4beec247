//! All that one rank copies in one run of a plan, with the element type erased.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{DeviceTiling, HostTiling, Permute, Rounds};
use crate::codec::ErasedCodec;

/// The most parcels that are under way in each direction.
const WINDOW: usize = 8;
const LINE: usize = 64;

/// How the blocks of an array get to their ranks. The results are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Exchange {
    /// On one host, a single pass that permutes straight out of the peers' buffers, if those are
    /// [`SharedBuf`](crate::SharedBuf)s or on a GPU that can map them. Other host buffers go
    /// through the team's shared memory. Between hosts it is `Pipelined`.
    #[default]
    Direct,
    /// Blocks are cut into parcels, and each is packed or unpacked while others travel.
    Pipelined,
    /// Pack everything, one `alltoallv`, unpack everything. Into a layout with a halo a plan is
    /// `Pipelined` instead, as this packs into the output.
    Alltoall,
}

/// What goes one way between this rank and a peer. Both know the same copies, in the same order.
#[derive(Clone, Debug)]
pub(crate) struct PeerTransfer {
    pub peer: usize,
    pub leaves_host: bool,
    /// From the sender's array into the receiver's. There is at least one.
    pub copies: Vec<Permute>,
}

impl PeerTransfer {
    pub fn bytes(&self) -> usize {
        self.copies.iter().map(Permute::bytes).sum()
    }

    /// Into how many parcels of at most `limit` bytes it is cut.
    pub fn chunk_count(&self, limit: usize) -> usize {
        match self.bytes() <= limit {
            true => 1,
            false => self.copies.iter().map(|copy| copy.slices(limit).len()).sum(),
        }
    }

    /// A parcel is all of the copies if they fit, and else a slice of one. Past the end it is empty.
    pub fn chunk(&self, limit: usize, mut number: usize) -> Chunk<'_> {
        if self.bytes() <= limit {
            return Chunk { whole: if number == 0 { &self.copies } else { &[] }, slice: None };
        }
        let slice = self.copies.iter().find_map(|copy| {
            let (mut slices, skipped) = (copy.slices(limit), number);
            number = number.saturating_sub(slices.len());
            slices.nth(skipped)
        });
        Chunk { whole: &[], slice }
    }

    pub fn chunks(&self, limit: usize) -> impl Iterator<Item = Chunk<'_>> {
        (0..self.chunk_count(limit)).map(move |number| self.chunk(limit, number))
    }
}

/// Boxes that travel as one run of bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Chunk<'a> {
    whole: &'a [Permute],
    slice: Option<Permute>,
}

impl Chunk<'_> {
    pub fn bytes(self) -> usize {
        self.placed(0).map(|(copy, _)| copy.bytes()).sum()
    }

    /// The copies from the sender's array into the run, which starts at `offset`.
    pub fn packing(self, offset: usize) -> impl Iterator<Item = Permute> {
        self.placed(offset).map(|(copy, offset)| copy.packing(offset))
    }

    /// The copies from there into the receiver's array.
    pub fn unpacking(self, offset: usize) -> impl Iterator<Item = Permute> {
        self.placed(offset).map(|(copy, offset)| copy.unpacking(offset))
    }

    fn placed(self, offset: usize) -> impl Iterator<Item = (Permute, usize)> {
        let copies = self.whole.iter().copied().chain(self.slice);
        copies.scan(offset, |end, copy| Some((copy, std::mem::replace(end, *end + copy.bytes()))))
    }
}

/// What is read and what is written never overlap, even where input and output are one array.
#[derive(Clone)]
pub(crate) struct Schedule {
    pub rank: usize,
    pub size: usize,
    pub width: usize,
    /// The bytes in this rank's input and output.
    pub lens: [usize; 2],
    pub is_in_place: bool,
    /// The output is another array, and has cells that must keep their values.
    pub has_margin: bool,
    /// What stays on this rank.
    pub own: Vec<Permute>,
    /// To the ranks ahead of this one, the nearest first.
    pub sends: Vec<PeerTransfer>,
    /// From the ranks behind this one, the nearest first.
    pub receives: Vec<PeerTransfer>,
    /// The bytes in the largest array of any rank.
    pub largest: usize,
    /// No rank sends anything.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub is_local: bool,
    pub exchange: Exchange,
    /// For `Exchange::Alltoall`.
    pub alltoall: Option<Rounds>,
    /// Only where the exchange is pipelined.
    pub codec: Option<Arc<dyn ErasedCodec>>,
    pub host_tiling: HostTiling,
    pub device_tiling: DeviceTiling,
}

/// The scratch of a pipelined exchange on the host: a ring of slots for each direction, and with a
/// codec one more slot for a parcel as it is.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    /// The longest parcel. It is the same on all ranks.
    pub limit: usize,
    pub len: usize,
    pub in_ring: usize,
    pub spare: usize,
}

impl Slots {
    pub const MOST: usize = WINDOW;

    pub fn bytes(&self) -> usize {
        2 * self.in_ring * self.len + self.spare
    }
}

impl Schedule {
    pub fn transfers(&self) -> impl Iterator<Item = &PeerTransfer> {
        self.sends.iter().chain(&self.receives)
    }

    /// Checks a buffer of so many bytes for being the input, or with `index` 1 the output.
    pub fn check_len(&self, index: usize, bytes: usize) -> Result<(), String> {
        let name = if self.is_in_place { "array" } else { ["input", "output"][index] };
        match [bytes, self.lens[index]].map(|it| it / self.width) {
            [len, needed] if len < needed => Err(format!(
                "the {name} has {len} elements. It needs at least {needed}, the `len` of its layout"
            )),
            _ => Ok(()),
        }
    }

    pub fn codec_for(&self, passage: &PeerTransfer) -> Option<&Arc<dyn ErasedCodec>> {
        self.codec.as_ref().filter(|_| passage.leaves_host)
    }

    /// The limit on a parcel's length, and the longest that one of this rank's can be.
    fn chunk_limits(&self) -> (usize, usize) {
        let limit = (self.largest / 8).clamp(16 << 10, 512 << 10) / LINE * LINE;
        (limit, self.transfers().map(|it| it.bytes().min(limit)).max().unwrap_or(0))
    }

    /// Every length that a pipelined exchange asks its codec about.
    pub fn chunk_lengths(&self) -> impl Iterator<Item = usize> + use<> {
        let (limit, longest) = self.chunk_limits();
        let parcels = self.transfers().flat_map(|passage| passage.chunks(limit));
        BTreeSet::from_iter(parcels.map(Chunk::bytes).chain([longest])).into_iter()
    }

    /// They take no more than the largest array, or than 128 KiB.
    pub fn slots(&self) -> Slots {
        let (limit, longest) = self.chunk_limits();
        let code = self.codec.as_ref().map(|codec| codec.length(longest).bound());
        // A slot also has room for the length of a code.
        let len = code.map_or(longest, |code| code.max(longest) + LINE).next_multiple_of(LINE);
        let spare = code.map_or(0, |_| longest);
        let room = self.largest.max(8 * limit) - spare;
        Slots { limit, len, in_ring: (room / 2 / len.max(1)).clamp(1, WINDOW), spare }
    }
}
