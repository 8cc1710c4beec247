//! The rounds in which a GPU runs a schedule.

use super::{Area, Exchange, LocalStep, PeerTransfer, Round, Rounds, Schedule};

/// In scratch, chunks start at multiples of this, which every element's alignment divides.
const ALIGNMENT: usize = 256;

impl Schedule {
    pub fn on_device(&self) -> Rounds {
        match self.exchange == Exchange::Pipelined || self.has_margin {
            true => self.in_several_rounds(),
            false => self.in_one_round(),
        }
    }

    /// Rounds that each carry a part of every block, through two sets of slots in turn.
    fn in_several_rounds(&self) -> Rounds {
        use Area::*;
        // Two slots each way and a spare one make five.
        let limit = |transfer: &PeerTransfer| (transfer.bytes() / 5).max(64 << 10);
        let longest = |transfer: &PeerTransfer| transfer.bytes().min(limit(transfer));
        let coded = |transfer: &PeerTransfer, bytes: usize| {
            self.codec_for(transfer).map(|it| it.length(bytes).bound()).filter(|&it| it < bytes)
        };
        let spare = self.transfers().filter(|it| self.codec_for(it).is_some()).map(longest).max();
        let slot = |transfer| longest(transfer).next_multiple_of(ALIGNMENT);
        let spare = spare.unwrap_or(0).next_multiple_of(ALIGNMENT);
        let set: usize = self.transfers().map(slot).sum();
        let count = self.transfers().map(|it| it.chunk_count(limit(it))).max().unwrap_or(0);

        let round = |number: usize| {
            let (mut before, mut after) = (Vec::new(), Vec::new());
            let (mut sends, mut receives) = (vec![0..0; self.size], vec![0..0; self.size]);
            let mut start = spare + number % 2 * set;
            for (index, transfer) in self.transfers().enumerate() {
                let chunk = transfer.chunk(limit(transfer), number);
                let (plain, length) = (0..chunk.bytes(), coded(transfer, chunk.bytes()));
                let code = start..start + length.unwrap_or(plain.len());
                let packed = length.map_or(start, |_| 0);
                if index < self.sends.len() {
                    sends[transfer.peer] = code.clone();
                    before.extend(
                        chunk.packing(packed).map(|it| LocalStep::Permute(it, Input, Scratch)),
                    );
                    before.extend(length.map(|_| LocalStep::Encode { plain, code }));
                } else {
                    receives[transfer.peer] = code.clone();
                    after.extend(length.map(|_| LocalStep::Decode { plain, code }));
                    after.extend(
                        chunk.unpacking(packed).map(|it| LocalStep::Permute(it, Scratch, Output)),
                    );
                }
                start += slot(transfer);
            }
            Round {
                before,
                sends: (Scratch, sends.into()),
                receives: (Scratch, receives.into()),
                after,
            }
        };
        let (rounds, own) = ((0..count).map(round).collect(), self.own_steps().collect());
        Rounds { rounds, own, scratch: spare + count.min(2) * set }
    }
}
