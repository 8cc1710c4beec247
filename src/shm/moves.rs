//! Collectives that move data unchanged. Readers pull, so each byte crosses between cores once for
//! each reader, after at most one copy by its sender.

use std::ops::Range;

use super::Meeting;
use super::step::{Addressed, Exposure, rounds};
use crate::buffer::{Blocks, Span};
use crate::error::{Fallible, Fault};

/// A rank's data for, or from, each rank.
#[derive(Clone, Copy)]
pub(super) enum Side<'a> {
    Each(&'a Blocks),
    /// Nothing but for one rank.
    Only(usize, Span),
}

impl Side<'_> {
    #[inline]
    fn get(self, rank: usize) -> Span {
        match self {
            Side::Each(blocks) => blocks.get(rank),
            Side::Only(only, span) if only == rank => span,
            Side::Only(..) => Span::EMPTY,
        }
    }

    #[inline]
    fn longest(self) -> usize {
        match self {
            Side::Each(blocks) => blocks.longest(),
            Side::Only(_, span) => span.len,
        }
    }
}

impl Meeting<'_> {
    /// Each of `senders` gives the same data, `mine`, to all `readers`.
    #[inline]
    pub(super) async fn share(
        &self,
        mine: Span,
        incoming: Side<'_>,
        senders: Range<usize>,
        readers: Range<usize>,
    ) -> Fallible {
        let rank = self.board.rank;
        let longest = incoming.longest().max(mine.len);
        // Short pieces let readers start while a lone sender is still copying.
        let sizes = &self.board.sizes;
        let piece = if senders.len() == 1 { sizes.lone_piece } else { sizes.stage };
        let exposure = self.exposure(mine);
        for round in rounds(longest, piece) {
            if round > 0 {
                self.breathe().await;
            }
            let mut step = self.step().await;
            if senders.contains(&rank) && readers != (rank..rank + 1) {
                step.post(rank, mine.piece(round, piece), exposure)?;
            }
            if readers.contains(&rank) {
                if senders.contains(&rank) {
                    self.memory
                        .copy(mine.piece(round, piece), incoming.get(rank).piece(round, piece));
                }
                step.wait(senders.clone(), Addressed::ToAll).await;
                for sender in self.peers_among(&senders) {
                    step.take(sender, Addressed::ToAll, incoming.get(sender).piece(round, piece))?;
                }
            }
            step.end().await;
        }
        Ok(())
    }

    /// Each of `senders` gives every rank a block of its own. Posts carry their lengths, so only a
    /// block's two ends need to know them. With `Exposure::Copy` the two sides may be one buffer,
    /// as each piece is posted before it is overwritten.
    #[inline]
    pub(super) async fn deal(
        &self,
        outgoing: Side<'_>,
        incoming: Side<'_>,
        senders: Range<usize>,
        exposure: Exposure,
    ) -> Fallible {
        let (rank, everyone) = (self.board.rank, 0..self.board.size());
        let piece = self.board.sizes.share;
        let my_longest = outgoing.longest();
        let (mut round, mut longest) = (0, my_longest);
        loop {
            let mut step = self.step().await;
            if senders.contains(&rank) {
                for reader in self.peers_among(&everyone) {
                    let block = outgoing.get(reader);
                    let lengths = (block.len, my_longest);
                    step.post_with_lengths(reader, block.piece(round, piece), exposure, lengths)?;
                }
                let [from, into] =
                    [outgoing, incoming].map(|side| side.get(rank).piece(round, piece));
                self.memory.copy(from, into);
            }
            step.wait(senders.clone(), Addressed::ToMe).await;
            for peer in self.peers_among(&senders) {
                let (block, (sent, peers_longest)) = (incoming.get(peer), step.lengths(peer));
                if sent != block.len {
                    return Err(Box::new(Fault::Length { peer, sent, expected: block.len }));
                }
                longest = longest.max(peers_longest);
                step.take(peer, Addressed::ToMe, block.piece(round, piece))?;
            }
            step.end().await;
            round += 1;
            if round * piece >= longest {
                return Ok(());
            }
            self.breathe().await;
        }
    }

    /// The other ranks of `ranks`, starting after this one, so that not all go to one rank at once.
    #[inline]
    pub(super) fn peers_among(&self, ranks: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let rank = self.board.rank;
        (ranks.start.max(rank + 1)..ranks.end).chain(ranks.start..ranks.end.min(rank))
    }
}
