//! Permuting and converting within an operation's memory.

use std::slice;

use super::{HostTiling, Permute};
use crate::buffer::{Memory, Regions, Span};

impl Memory {
    /// Runs a copy between two spans. The copy must come from a [`Schedule`](super::Schedule),
    /// which makes sure that no byte is both read and written.
    pub fn permute(&self, copy: &Permute, from: Span, into: Span, tiling: HostTiling) {
        let [read, written] = copy.reach();
        let (from, into) = (from.slice(0..read), into.slice(0..written));
        // SAFETY: `address` checks both spans against their regions.
        unsafe { copy.run(self.address(from), self.address(into), tiling) }
    }

    pub fn zero(&self, span: Span) {
        // SAFETY: `address` checks the span against its region.
        unsafe { self.address(span).write_bytes(0, span.len) }
    }

    /// Calls `convert` with two spans of scratch memory as slices. The scratch must have been
    /// [zeroed](Self::zero), and no transfer may be using the spans.
    pub fn convert<R>(
        &self,
        from: Span,
        into: Span,
        convert: impl FnOnce(&[u8], &mut [u8]) -> R,
    ) -> R {
        assert!(from.offset + from.len <= into.offset || into.offset + into.len <= from.offset);
        // SAFETY: both spans are checked, apart and initialised, and nothing else runs meanwhile.
        let (from, into) = unsafe {
            (
                slice::from_raw_parts(self.address(from), from.len),
                slice::from_raw_parts_mut(self.address(into), into.len),
            )
        };
        convert(from, into)
    }
}
