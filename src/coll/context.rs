//! The interface against which the collective algorithms are written.

use crate::buffer::Span;
use crate::error::Fallible;

/// The most scratch that a rank takes for one call on the host, provided that one element for each
/// rank of the team fits in a quarter of it.
pub(crate) const SCRATCH: usize = 32 << 20;

/// One operation's view of its team and its memory. There are implementations for host memory, for
/// GPUs, for a subset of a team's ranks, and for the simulator.
///
/// Messages between two ranks on one lane are matched in the order in which they were started.
/// However short a send is, it may not finish until the peer has started its receive.
///
/// An algorithm's future may be dropped at any await. The implementation then keeps the memory
/// alive for as long as a transfer can still touch it.
pub(crate) trait CollectiveContext: Sized {
    /// A send or a receive. It is under way from the moment it is made, whether it is polled or
    /// not.
    type Transfer: Future<Output = Fallible> + Unpin;

    /// Whether `fold` applies the parts' weights. If not, a mean must fold once, over equal parts.
    const WEIGHS: bool = true;

    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// The same operation on another lane. Messages on different lanes never match each other. An
    /// operation starts on lane 0, and may also use lane 1. The hierarchy takes two lanes for each
    /// segment that is between hosts.
    fn lane(&self, lane: u8) -> Self;

    /// Starts sending to another rank. `data` must stay unchanged until the transfer ends.
    fn send(&self, peer: usize, data: Span) -> Self::Transfer;

    /// Starts receiving from another rank. It fails if the message is not exactly as long as `into`.
    fn recv(&self, peer: usize, into: Span) -> Self::Transfer;

    /// As `recv`, for data that is read only by one fold, as a whole part. A GPU can then fold it
    /// from the sender's memory without a copy.
    #[inline]
    fn recv_part(&self, peer: usize, into: Span) -> Self::Transfer {
        self.recv(peer, into)
    }

    /// Copies between spans of one length that are either disjoint or the same.
    async fn copy(&self, from: Span, into: Span);

    /// Makes each copy `(from, into)`, merging those that continue one another.
    async fn copy_all(&self, copies: impl Iterator<Item = (Span, Span)>) {
        let continues = |a: Span, b: Span| a.region == b.region && a.offset + a.len == b.offset;
        let mut copies = copies.filter(|&(from, into)| from != into && !into.is_empty()).peekable();
        while let Some((mut from, mut into)) = copies.next() {
            while let Some(next) =
                copies.next_if(|it| continues(from, it.0) && continues(into, it.1))
            {
                from.len += next.0.len;
                into.len += next.1.len;
            }
            self.copy(from, into).await;
        }
    }

    /// Combines `parts` from left to right with the operation's operator, rounding once.
    /// `into` may be one of the parts; otherwise it overlaps none.
    async fn fold(&self, parts: &[Part], into: Span);

    /// The most scratch that an algorithm may take for one call.
    fn scratch_limit(&self) -> usize {
        SCRATCH
    }

    /// Memory with unspecified contents, which lasts until the operation ends.
    fn scratch(&self, len: usize) -> Fallible<Span>;
}

/// An input to a fold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub span: Span,
    /// How many ranks' values the part already combines, which is its weight in a mean.
    pub ranks: u32,
}
