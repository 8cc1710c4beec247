//! An array transpose on a control block. Each rank permutes its blocks straight out of its peers'
//! memory.
//!
//! A sender whose array is a [`SharedBuf`](crate::SharedBuf) publishes the array's location once,
//! so each byte is copied once. Any other sender packs one chunk for each reader into its staging
//! buffer in every round. The two lengths of a payload are here its own length, and the number of
//! rounds that its sender needs, which is zero for an array that is read in place.

use super::control_block::INLINE;
use super::sizes::Addressed;
use super::step::{ShmCollective, Step};
use crate::buffer::{Memory, Regions, Span};
use crate::engine::QUANTUM;
use crate::error::{Fallible, Fault};
use crate::permute::{Chunk, HostTiling, PeerTransfer, Permute, Schedule};

/// For less than this, a copy is quicker than waiting for the readers of the array.
const LEAST_ZERO_COPY: usize = 16 << 10;

impl ShmCollective<'_, Memory> {
    pub async fn transpose(self, schedule: &Schedule, [input, output]: [Span; 2]) -> Fallible {
        let (control_block, limit) = (self.control_block, self.control_block.sizes.share);
        let sent: usize = schedule.sends.iter().map(PeerTransfer::bytes).sum();
        let shared_at = (sent >= LEAST_ZERO_COPY && input.len > INLINE)
            .then(|| self.memory.shared_offset(input, &control_block.heap))
            .flatten();
        let chunks = schedule.sends.iter().map(|it| it.chunk_count(limit));
        let own_rounds = if shared_at.is_some() { 0 } else { chunks.fold(1, usize::max) };

        let (mut round, mut rounds) = (0, own_rounds);
        while round == 0 || round < rounds {
            let staged = schedule.sends.iter().map(|it| it.bytes().min(limit)).sum();
            let mut step = self.step(if round < own_rounds { staged } else { 0 }).await;
            for (reader, transfer) in
                with_transfers(control_block.peers_among(0..control_block.size()), &schedule.sends)
            {
                match shared_at {
                    Some(_) if round == 0 && transfer.is_some() => {
                        step.publish_with(reader, input.len, shared_at, (input.len, 0), |_| {})?
                    }
                    Some(_) => step.publish_with(reader, 0, None, (0, 0), |_| {})?,
                    None => {
                        let chunk = transfer.map(|it| it.chunk(limit, round)).unwrap_or_default();
                        self.publish_chunk(&mut step, reader, chunk, input, own_rounds)?
                    }
                }
            }
            if round == 0 {
                control_block.wake_peers();
                let tiling = schedule.host_tiling;
                for slice in schedule.own.iter().flat_map(Permute::quanta) {
                    self.memory.permute(&slice, input, output, tiling);
                    self.yield_now(slice.bytes()).await;
                }
            }
            let behind = (1..control_block.size())
                .map(|it| (control_block.rank + control_block.size() - it) % control_block.size());
            for (sender, transfer) in with_transfers(behind, &schedule.receives) {
                step.wait_among(sender..sender + 1, 0..control_block.size(), Addressed::ToMe).await;
                let (len, needed) = step.lengths(sender, Addressed::ToMe);
                rounds = rounds.max(needed);
                let mut unpack = |copy: &Permute| {
                    self.unpack(&mut step, (sender, len), copy, output, schedule.host_tiling)
                };
                match (transfer, needed) {
                    (Some(transfer), 1..) => {
                        transfer.chunk(limit, round).unpacking(0).try_for_each(|it| unpack(&it))?
                    }
                    (Some(transfer), 0) if round == 0 => {
                        for slice in transfer.copies.iter().flat_map(Permute::quanta) {
                            unpack(&slice)?;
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
        self.wait_for_readers().await;
        Ok(())
    }

    fn publish_chunk(
        self,
        step: &mut Step<Memory>,
        reader: usize,
        chunk: Chunk,
        input: Span,
        rounds: usize,
    ) -> Fallible {
        let len = chunk.bytes();
        step.publish_with(reader, len, None, (len, rounds), |staging_buffer| {
            for copy in chunk.packing(0) {
                assert!(copy.reach()[0] <= input.len, "a box reaches past its array");
                // SAFETY: the input is long enough, and the payload has room for the whole chunk.
                unsafe { copy.run(self.memory.address(input), staging_buffer, HostTiling::CACHED) };
            }
        })
    }

    /// Carries out a copy whose source is the payload of `sender`, which has `len` bytes.
    fn unpack(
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
        // SAFETY: both are long enough, and the payload is another rank's.
        step.read_with(sender, Addressed::ToMe, len, |payload| unsafe {
            copy.run(payload, self.memory.address(output), tiling)
        })
    }
}

/// Each of `peers` with its transfer, if it has one. Both lists must be in the same order.
fn with_transfers(
    peers: impl Iterator<Item = usize>,
    transfers: &[PeerTransfer],
) -> impl Iterator<Item = (usize, Option<&PeerTransfer>)> {
    let mut transfers = transfers.iter().peekable();
    peers.map(move |peer| (peer, transfers.next_if(|transfer| transfer.peer == peer)))
}
