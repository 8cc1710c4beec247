//! The data that a rank exchanges with one peer, and the chunks in which that data travels.

use super::Permute;

/// The data that goes in one direction between this rank and a peer. Both ranks compute the same
/// copies in the same order, so no description of the data needs to travel.
#[derive(Clone, Debug)]
pub(crate) struct PeerTransfer {
    pub peer: usize,
    pub leaves_host: bool,
    /// The copies from the sender's array into the receiver's. There is at least one.
    pub copies: Vec<Permute>,
}

impl PeerTransfer {
    pub fn bytes(&self) -> usize {
        self.copies.iter().map(Permute::bytes).sum()
    }

    /// The number of chunks of at most `limit` bytes.
    pub fn chunk_count(&self, limit: usize) -> usize {
        match self.bytes() <= limit {
            true => 1,
            false => self.copies.iter().map(|copy| copy.slices(limit).len()).sum(),
        }
    }

    /// Chunk `number`, which is empty past the last one. If all copies fit in `limit` they make one
    /// chunk. Otherwise each chunk is a slice of one copy.
    pub fn chunk(&self, limit: usize, mut number: usize) -> Chunk<'_> {
        if self.bytes() <= limit {
            return Chunk { whole: if number == 0 { &self.copies } else { &[] }, slice: None };
        }
        for copy in &self.copies {
            let (count, slice) = copy.slicing(limit);
            if number < count {
                return Chunk { whole: &[], slice: Some(slice(number)) };
            }
            number -= count;
        }
        Chunk::default()
    }

    pub fn chunks(&self, limit: usize) -> impl Iterator<Item = Chunk<'_>> {
        (0..self.chunk_count(limit)).map(move |number| self.chunk(limit, number))
    }
}

/// Boxes that are packed into contiguous bytes, and travel as one message.
#[derive(Clone, Copy, Default)]
pub(crate) struct Chunk<'a> {
    whole: &'a [Permute],
    slice: Option<Permute>,
}

impl Chunk<'_> {
    pub fn bytes(self) -> usize {
        self.placed(0).map(|(copy, _)| copy.bytes()).sum()
    }

    /// The copies from the sender's array into a staging buffer, starting at `offset`.
    pub fn packing(self, offset: usize) -> impl Iterator<Item = Permute> {
        self.placed(offset).map(|(copy, offset)| copy.packing(offset))
    }

    /// The copies from a staging buffer, starting at `offset`, into the receiver's array.
    pub fn unpacking(self, offset: usize) -> impl Iterator<Item = Permute> {
        self.placed(offset).map(|(copy, offset)| copy.unpacking(offset))
    }

    /// Each copy, with the offset of its packed bytes.
    fn placed(self, offset: usize) -> impl Iterator<Item = (Permute, usize)> {
        let copies = self.whole.iter().copied().chain(self.slice);
        copies.scan(offset, |end, copy| Some((copy, std::mem::replace(end, *end + copy.bytes()))))
    }
}
