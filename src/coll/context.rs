//! What an algorithm asks of the operation that it runs in.

use crate::buffer::Span;
use crate::error::Fallible;

/// The most scratch that a rank takes for one call on the host, provided that one element for each
/// rank of the team fits in a quarter of it.
pub(crate) const SCRATCH: usize = 32 << 20;

/// One operation's view of its team and its memory.
///
/// Messages between two ranks on one lane pair up in the order in which they were started. A send
/// may not finish until the peer has started its receive, however short it is.
///
/// An algorithm may be dropped at any await. The backend then keeps the memory for as long as a
/// transfer can still touch it.
pub(crate) trait CollectiveContext: Sized {
    /// A send or receive. It is under way from the moment it is made, polled or not.
    type Transfer: Future<Output = Fallible> + Unpin;

    /// The most scratch that an algorithm may take for one call.
    const SCRATCH: usize = SCRATCH;

    /// Whether its folds heed the parts' weights. If not, a mean must fold once, over equal parts.
    const WEIGHS: bool = true;

    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// The same operation on a lane whose messages never pair up with another lane's.
    /// An operation starts on lane 0.
    fn lane(&self, lane: u8) -> Self;

    /// Starts sending to another rank. `data` must stay unchanged until the transfer ends.
    fn send(&self, peer: usize, data: Span) -> Self::Transfer;

    /// Starts receiving from another rank. It fails if the message is not exactly as long as `into`.
    fn recv(&self, peer: usize, into: Span) -> Self::Transfer;

    /// As `recv`, for data that one fold takes as a whole part, and that nothing else reads.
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

    /// Memory with unspecified contents, which lasts until the operation ends.
    fn scratch(&self, len: usize) -> Fallible<Span>;
}

/// An input to a fold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    pub span: Span,
    /// How many ranks' values it already combines: its weight in a mean.
    pub ranks: u32,
}
