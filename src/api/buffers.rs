//! The typed buffers that an [`Op`](super::Op) holds and gives back.

use crate::buffer::sealed::Sealed;
use crate::buffer::{KeepAlive, RawBuffer};
use crate::p2p::Receipt;

/// The typed buffers of one call: none, one, or a pair.
pub(super) trait Buffers {
    /// Whether any of the buffers is on a GPU.
    const ON_DEVICE: bool;

    /// The results have no guards, because the `Op` holds the buffers themselves.
    fn describe(&mut self) -> [Option<RawBuffer>; 2];

    fn into_guards(self) -> Vec<KeepAlive>;

    /// Tells the result of a receive about its message.
    fn note_receipt(&mut self, _: Receipt) {}
}

impl Buffers for () {
    const ON_DEVICE: bool = false;

    #[inline]
    fn describe(&mut self) -> [Option<RawBuffer>; 2] {
        [None, None]
    }

    fn into_guards(self) -> Vec<KeepAlive> {
        Vec::new()
    }
}

impl<B: Sealed> Buffers for B {
    const ON_DEVICE: bool = <B as Sealed>::ON_DEVICE;

    #[inline]
    fn describe(&mut self) -> [Option<RawBuffer>; 2] {
        [Some(self.as_raw()), None]
    }

    fn into_guards(self) -> Vec<KeepAlive> {
        Vec::from_iter(self.into_guard())
    }
}

impl<A: Sealed, B: Sealed> Buffers for (A, B) {
    const ON_DEVICE: bool = <A as Sealed>::ON_DEVICE || <B as Sealed>::ON_DEVICE;

    #[inline]
    fn describe(&mut self) -> [Option<RawBuffer>; 2] {
        [Some(self.0.as_raw()), Some(self.1.as_raw())]
    }

    fn into_guards(self) -> Vec<KeepAlive> {
        self.0.into_guard().into_iter().chain(self.1.into_guard()).collect()
    }
}
