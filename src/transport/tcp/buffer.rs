//! A queue of bytes that lie in one piece.

/// It grows to the most that it has been asked to hold, and zeroes that room only once.
#[derive(Default)]
pub(super) struct Buffer {
    storage: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.storage[self.start..self.end]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// Drops the first bytes, at `most` so many, and returns their number.
    #[inline]
    pub fn consume(&mut self, most: usize) -> usize {
        let count = most.min(self.end - self.start);
        self.start += count;
        if self.is_empty() {
            (self.start, self.end) = (0, 0);
        }
        count
    }

    /// Room for `len` bytes at the end. [`fill`](Self::fill) adds those that were written.
    #[inline]
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        if self.end + len > self.storage.len() {
            self.storage.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            self.storage.resize(self.storage.len().max(self.end + len), 0);
        }
        &mut self.storage[self.end..][..len]
    }

    #[inline]
    pub fn fill(&mut self, count: usize) {
        self.end += count;
    }

    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        self.room(bytes.len()).copy_from_slice(bytes);
        self.fill(bytes.len());
    }
}
