//! Names for memory. Algorithms hold these instead of slices, so the bytes may move between two
//! polls, or lie on a device.

use std::ops::Range;
use std::sync::Arc;

/// One of an operation's buffers: the caller's first, then scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region(pub usize);

/// A run of bytes in a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub region: Region,
    pub offset: usize,
    pub len: usize,
}

impl Span {
    /// A span of no bytes. It is valid in every operation, even one that has no regions.
    pub const EMPTY: Span = Span { region: Region(0), offset: 0, len: 0 };

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The bytes at `range`, counted from the start of this span.
    #[inline(always)]
    pub fn slice(self, range: Range<usize>) -> Span {
        assert!(range.start <= range.end && range.end <= self.len, "a range outside its span");
        Span { region: self.region, offset: self.offset + range.start, len: range.len() }
    }

    /// Splits the first `len` bytes off.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Span {
        let front = self.slice(0..len);
        *self = self.slice(len..self.len);
        front
    }

    /// Piece number `index` of this span, cut into pieces of `len` bytes. The last piece may be short,
    /// and those after it are empty.
    #[inline(always)]
    pub fn piece(self, index: usize, len: usize) -> Span {
        let start = (index * len).min(self.len);
        self.slice(start..(start + len).min(self.len))
    }
}

/// A buffer seen as one block for each rank.
#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    pub whole: Span,
    /// The size in bytes of a block if the blocks are even, or of an element if they are listed.
    unit: usize,
    listed: Option<Arc<[Range<usize>]>>,
}

impl Blocks {
    /// A buffer that is not divided: it is block 0, and the other blocks are empty.
    #[inline(always)]
    pub fn single(whole: Span) -> Blocks {
        Blocks::even(whole, whole.len)
    }

    /// Consecutive blocks of `len` bytes. The last ones are short or empty if the span runs out.
    #[inline(always)]
    pub fn even(whole: Span, len: usize) -> Blocks {
        Blocks { whole, unit: len, listed: None }
    }

    /// Blocks at the given byte ranges, in any order and with gaps. Blocks to be read may overlap.
    pub fn listed(whole: Span, ranges: Arc<[Range<usize>]>) -> Blocks {
        Blocks::listed_elements(whole, ranges, 1)
    }

    /// As [`listed`](Self::listed), counting in elements of `width` bytes.
    #[inline(always)]
    pub fn listed_elements(whole: Span, ranges: Arc<[Range<usize>]>, width: usize) -> Blocks {
        Blocks { whole, unit: width, listed: Some(ranges) }
    }

    /// Blocks that are spans within `whole`.
    pub fn of(whole: Span, spans: impl Iterator<Item = Span>) -> Blocks {
        let range = |span: Span| span.offset - whole.offset..span.offset - whole.offset + span.len;
        Blocks::listed(whole, spans.map(range).collect())
    }

    /// Blocks of these lengths, end to end from the start of `room`. The rest of it is left out.
    pub fn consecutive(room: Span, lengths: impl Iterator<Item = usize>) -> Blocks {
        let mut rest = room;
        let blocks = Blocks::of(room, lengths.map(|len| rest.take(len)));
        Blocks { whole: room.slice(0..room.len - rest.len), ..blocks }
    }

    /// The ranges of blocks of these lengths that follow each other.
    pub fn packed(lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
        lengths
            .iter()
            .scan(0usize, |end, &len| Some(std::mem::replace(end, end.saturating_add(len))..*end))
    }

    #[inline(always)]
    pub fn get(&self, rank: usize) -> Span {
        match (&self.listed, self.unit) {
            (None, len) => self.whole.piece(rank, len),
            (Some(ranges), width) => {
                self.whole.slice(ranges[rank].start * width..ranges[rank].end * width)
            }
        }
    }

    pub fn is_even(&self) -> bool {
        self.listed.is_none()
    }

    /// The length of the longest block.
    #[inline(always)]
    pub fn longest(&self) -> usize {
        match (&self.listed, self.unit) {
            (None, len) => len,
            (Some(ranges), width) => ranges.iter().map(Range::len).max().unwrap_or(0) * width,
        }
    }
}
