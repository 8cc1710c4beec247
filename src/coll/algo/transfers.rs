//! Several sends or receives at once. A transfer runs from the moment it is made, so awaiting them
//! one after another loses no time.

use smallvec::SmallVec;

use super::lane::Lane;
use crate::buffer::Span;
use crate::coll::{CollectiveContext, Part};
use crate::error::Fallible;
use crate::pattern::Member;

/// A step with up to this many peers allocates nothing.
pub(super) const INLINE: usize = 8;

pub(super) type Few<T> = SmallVec<[T; INLINE]>;

/// Transfers that are under way.
pub(super) struct Transfers<F>(Few<F>);

impl<F: Future<Output = Fallible> + Unpin> Transfers<F> {
    pub fn start(transfers: impl Iterator<Item = F>) -> Self {
        Transfers(transfers.collect())
    }

    pub async fn finish(&mut self) -> Fallible {
        for transfer in &mut self.0 {
            transfer.await?;
        }
        Ok(())
    }
}

/// Carries out `steps` with `window` of them under way at a time.
/// Local work in `meanwhile` overlaps the first ones.
pub(super) async fn windowed<F: Future<Output = Fallible> + Unpin, const N: usize>(
    window: usize,
    mut steps: impl Iterator<Item = [F; N]>,
    meanwhile: impl Future<Output = Fallible>,
) -> Fallible {
    let mut open: Few<_> = steps.by_ref().take(window).map(Some).collect();
    meanwhile.await?;
    for oldest in (0..open.len()).cycle() {
        let Some(step) = &mut open[oldest] else { break };
        for transfer in step {
            transfer.await?;
        }
        open[oldest] = steps.next();
    }
    Ok(())
}

/// The parts of a fold, on their way from other ranks.
pub(super) struct Inbox<'a, T: CollectiveContext> {
    lane: &'a Lane<'a, T>,
    parts: Few<Part>,
    receives: Transfers<T::Transfer>,
    into: Span,
}

impl<'a, T: CollectiveContext> Inbox<'a, T> {
    /// Starts receiving a part from each of `members`, except from this rank, whose part is `own`.
    ///
    /// `scratch` needs room for one part from each sender. If `into` differs from `own`, the first
    /// part is received straight into it, so no other transfer may be using `into`.
    pub fn open(
        lane: &'a Lane<'a, T>,
        members: impl Iterator<Item = Member>,
        own: Span,
        into: Span,
        mut scratch: Span,
    ) -> Self {
        let mut inbox = Inbox { lane, parts: Few::new(), receives: Transfers(Few::new()), into };
        let mut vacant = (into != own).then_some(into);
        for member in members {
            let mut span = own;
            if member.rank != lane.ring.rank {
                span = vacant.take().unwrap_or_else(|| scratch.take(into.len));
                inbox.receives.0.push(lane.recv_part(member.rank, span));
            }
            inbox.parts.push(Part { span, ranks: member.weight as u32 });
        }
        inbox
    }

    /// Waits for all parts, and folds them in the order of the members.
    pub async fn fold(&mut self) -> Fallible {
        self.receives.finish().await?;
        self.lane.fold(&self.parts, self.into).await;
        Ok(())
    }
}
