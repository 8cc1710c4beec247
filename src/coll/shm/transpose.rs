//! A [`Schedule`] on a control block. Each rank permutes its blocks out of the peers' memory.
//!
//! A sender whose array is a [`SharedBuf`](crate::SharedBuf) posts where that lies, once, and so
//! each byte is copied once. Any other packs a parcel for each reader onto its stage in each round.
//! A post's lengths are its own, and the number of rounds that its sender needs: none if in place.

use super::ShmCollective;
use super::control_block::INLINE;
use super::step::{Addressed, Step};
use crate::buffer::{Memory, Regions, Span};
use crate::engine::QUANTUM;
use crate::error::{Fallible, Fault};
use crate::permute::{Chunk, HostTiling, PeerTransfer, Permute, Schedule};

/// Less than this is not worth the closing round that reading in place needs.
const IN_PLACE: usize = 16 << 10;

impl ShmCollective<'_, Memory> {
    pub async fn transpose(self, schedule: &Schedule, [input, output]: [Span; 2]) -> Fallible {
        let (control_block, limit) = (self.control_block, self.control_block.sizes.share);
        let sent: usize = schedule.sends.iter().map(PeerTransfer::bytes).sum();
        let exposed = (sent >= IN_PLACE && input.len > INLINE)
            .then(|| self.memory.shared_offset(input, &control_block.heap))
            .flatten();
        let parcels = schedule.sends.iter().map(|it| it.chunk_count(limit));
        let own_rounds = if exposed.is_some() { 0 } else { parcels.fold(1, usize::max) };

        let (mut round, mut rounds) = (0, own_rounds);
        while round == 0 || round < rounds {
            let staged = schedule.sends.iter().map(|it| it.bytes().min(limit)).sum();
            let mut step = self.step(if round < own_rounds { staged } else { 0 }).await;
            for (reader, passage) in
                with_passages(control_block.peers_among(0..control_block.size()), &schedule.sends)
            {
                match exposed {
                    Some(_) if round == 0 && passage.is_some() => {
                        step.post_with(reader, input.len, exposed, (input.len, 0), |_| {})?
                    }
                    Some(_) => step.post_with(reader, 0, None, (0, 0), |_| {})?,
                    None => {
                        let parcel = passage.map(|it| it.chunk(limit, round)).unwrap_or_default();
                        self.post_parcel(&mut step, reader, parcel, input, own_rounds)?
                    }
                }
            }
            if round == 0 {
                control_block.ring();
                let tiling = schedule.host_tiling;
                for slice in schedule.own.iter().flat_map(Permute::quanta) {
                    self.memory.permute(&slice, input, output, tiling);
                    self.yield_now(slice.bytes()).await;
                }
            }
            let behind = (1..control_block.size())
                .map(|it| (control_block.rank + control_block.size() - it) % control_block.size());
            for (sender, passage) in with_passages(behind, &schedule.receives) {
                step.wait_among(sender..sender + 1, 0..control_block.size(), Addressed::ToMe).await;
                let (len, needed) = step.lengths(sender, Addressed::ToMe);
                rounds = rounds.max(needed);
                let mut take = |copy: &Permute| {
                    self.take(&mut step, (sender, len), copy, output, schedule.host_tiling)
                };
                match (passage, needed) {
                    (Some(passage), 1..) => {
                        passage.chunk(limit, round).unpacking(0).try_for_each(|it| take(&it))?
                    }
                    (Some(passage), 0) if round == 0 => {
                        for slice in passage.copies.iter().flat_map(Permute::quanta) {
                            take(&slice)?;
                            self.yield_now(slice.bytes()).await;
                        }
                    }
                    _ => {}
                }
            }
            step.end().await;
            round += 1;
            if round < rounds {
                self.yield_now(QUANTUM).await;
            }
        }
        self.outwait_readers().await;
        Ok(())
    }

    fn post_parcel(
        self,
        step: &mut Step<Memory>,
        reader: usize,
        parcel: Chunk,
        input: Span,
        rounds: usize,
    ) -> Fallible {
        let len = parcel.bytes();
        step.post_with(reader, len, None, (len, rounds), |stage| {
            for copy in parcel.packing(0) {
                assert!(copy.reach()[0] <= input.len, "a box reaches past its array");
                // SAFETY: the input is long enough, and the post has room for the whole parcel.
                unsafe { copy.run(self.memory.address(input), stage, HostTiling::CACHED) };
            }
        })
    }

    /// Carries out a copy whose source is the post of `sender`, of `len` bytes.
    fn take(
        self,
        step: &mut Step<Memory>,
        (sender, len): (usize, usize),
        copy: &Permute,
        output: Span,
        tiling: HostTiling,
    ) -> Fallible {
        let [read, written] = copy.reach();
        if read > len {
            return Err(Box::new(Fault::Length { peer: sender, sent: len, expected: read }));
        }
        assert!(written <= output.len, "a box reaches past its array");
        // SAFETY: both are long enough, and the post is another rank's.
        step.read_with(sender, Addressed::ToMe, len, |post| unsafe {
            copy.run(post, self.memory.address(output), tiling)
        })
    }
}

/// Each of `peers` with its passage, if it has one. Both come in the same order.
fn with_passages(
    peers: impl Iterator<Item = usize>,
    passages: &[PeerTransfer],
) -> impl Iterator<Item = (usize, Option<&PeerTransfer>)> {
    let mut passages = passages.iter().peekable();
    peers.map(move |peer| (peer, passages.next_if(|passage| passage.peer == peer)))
}
