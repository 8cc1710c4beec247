//! [`Counts`]: the blocks of a v-form.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::buffer::Blocks;
use crate::digest;

/// Where each rank's block lies in a buffer, in elements.
///
/// A list of lengths converts into this, for blocks that follow each other from the start. Use
/// [`Counts::at`] for what MPI calls displacements. The buffer may be longer than the blocks.
/// Converting allocates, so for many calls make a `Counts` once and pass a reference to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts {
    pub(super) ranges: Arc<[Range<usize>]>,
    // The other fields are worked out once, so that checking a call does not walk the ranges.
    /// The length of the shortest buffer that holds all blocks, or `usize::MAX` if a block ends
    /// before it starts.
    pub(super) reach: usize,
    /// Two ranks whose blocks overlap.
    pub(super) overlap: Option<[usize; 2]>,
    /// The sum of the blocks' lengths.
    pub(super) total: usize,
    /// The digest of the blocks' lengths, for the call's signature.
    pub(super) digest: u64,
}

impl Counts {
    /// Blocks at these ranges, one for each rank. They may leave gaps and come in any order.
    /// Blocks that are written must not overlap.
    pub fn at(ranges: impl IntoIterator<Item = Range<usize>>) -> Counts {
        let ranges: Arc<[_]> = ranges.into_iter().collect();
        let reach = |it: &Range<usize>| if it.start > it.end { usize::MAX } else { it.end };
        let mut ranks: SmallVec<[_; 16]> =
            (0..ranges.len()).filter(|&rank| !ranges[rank].is_empty()).collect();
        ranks.sort_unstable_by_key(|&rank| ranges[rank].start);
        let overlaps = |&[first, next]: &[usize; 2]| ranges[first].end > ranges[next].start;
        Counts {
            reach: ranges.iter().map(reach).max().unwrap_or(0),
            overlap: ranks.array_windows().copied().find(overlaps),
            total: ranges.iter().map(Range::len).fold(0, usize::saturating_add),
            digest: ranges.iter().map(|it| it.len() as u64).fold(1, digest::chain_word),
            ranges,
        }
    }

    /// Why these counts do not suit a buffer of `len` elements in a team of `size`.
    #[cold]
    pub(super) fn misfit(&self, name: &str, len: usize, size: usize) -> String {
        let outside = |(_, it): &(_, &Range<usize>)| it.start > it.end || it.end > len;
        match (self.ranges.len(), self.ranges.iter().enumerate().find(outside)) {
            (count, Some((rank, range))) if count == size => format!(
                "rank {rank}'s block is at {range:?}, but {name} has {len} elements. Check the counts"
            ),
            (count, _) => {
                format!("{name} has {count} counts. It needs one for each of {size} ranks")
            }
        }
    }
}

impl From<&Counts> for Counts {
    #[inline]
    fn from(counts: &Counts) -> Counts {
        counts.clone()
    }
}

impl<L: AsRef<[usize]>> From<L> for Counts {
    fn from(lengths: L) -> Counts {
        Counts::at(Blocks::packed(lengths.as_ref()))
    }
}
