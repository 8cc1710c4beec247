//! A schedule as rounds of packing, an exchange among all, and unpacking.

use std::ops::Range;
use std::sync::Arc;

use super::{PeerTransfer, Permute, Schedule};
use crate::buffer::{Blocks, Span};

/// In scratch, parcels start at multiples of this, which every element's alignment divides.
#[cfg(feature = "cuda")]
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
}

/// Work on this rank's own memory.
#[derive(Clone, Debug)]
pub(crate) enum LocalStep {
    Permute(Permute, Area, Area),
    /// Between two ranges of scratch.
    #[cfg(feature = "cuda")]
    Encode {
        plain: Range<usize>,
        code: Range<usize>,
    },
    #[cfg(feature = "cuda")]
    Decode {
        plain: Range<usize>,
        code: Range<usize>,
    },
}

impl LocalStep {
    pub fn as_permute(&self) -> Option<(&Permute, Area, Area)> {
        match self {
            LocalStep::Permute(copy, from, into) => Some((copy, *from, *into)),
            #[cfg(feature = "cuda")]
            _ => None,
        }
    }
}

/// Where each rank's block lies.
pub(crate) type Ranges = Arc<[Range<usize>]>;

#[derive(Clone, Debug)]
pub(crate) struct Round {
    pub before: Vec<LocalStep>,
    pub sends: (Area, Ranges),
    pub receives: (Area, Ranges),
    pub after: Vec<LocalStep>,
}

impl Round {
    /// What is sent and what is received, given the span of each [`Area`].
    pub fn blocks(&self, areas: [Span; 3]) -> [Blocks; 2] {
        [&self.sends, &self.receives]
            .map(|(area, ranges)| Blocks::listed(areas[*area as usize], ranges.clone()))
    }
}

/// A round may begin once the last but one has ended. `own` may be done at any time.
#[derive(Clone, Debug)]
pub(crate) struct Rounds {
    pub rounds: Vec<Round>,
    pub own: Vec<LocalStep>,
    pub scratch: usize,
}

impl Schedule {
    /// One round. The output serves as one of the two staging areas, so it must have no margin.
    pub fn in_one_round(&self) -> Rounds {
        use Area::*;
        let total =
            |passages: &[PeerTransfer]| passages.iter().map(PeerTransfer::bytes).sum::<usize>();
        let (sent, received) = (total(&self.sends), total(&self.receives));
        let is_bounced = !self.is_in_place && sent > self.lens[1];
        let (outbox, inbox, start) = match self.is_in_place {
            true => (Scratch, Scratch, sent),
            false if is_bounced => (Scratch, Output, 0),
            false => (Output, Scratch, 0),
        };
        let (sends, receives) = (self.place(&self.sends, 0), self.place(&self.receives, start));
        let packing =
            self.sends.iter().flat_map(|it| it.chunk(usize::MAX, 0).packing(sends[it.peer].start));
        let unpacking = self
            .receives
            .iter()
            .flat_map(|it| it.chunk(usize::MAX, 0).unpacking(receives[it.peer].start));
        let before = packing.map(|it| LocalStep::Permute(it, Input, outbox)).collect();
        let bounce = (is_bounced && received > 0).then(|| {
            LocalStep::Permute(Permute::linear(self.width, received, 0, 0), Output, Scratch)
        });
        let after =
            bounce.into_iter().chain(unpacking.map(|it| LocalStep::Permute(it, Scratch, Output)));
        let after = after.chain(self.own_chores()).collect();
        let round = Round { before, sends: (outbox, sends), receives: (inbox, receives), after };
        let scratch = if is_bounced { sent } else { start + received };
        Rounds { rounds: vec![round], own: Vec::new(), scratch }
    }

    fn own_chores(&self) -> impl Iterator<Item = LocalStep> {
        self.own.iter().map(|it| LocalStep::Permute(*it, Area::Input, Area::Output))
    }

    fn place(&self, passages: &[PeerTransfer], mut end: usize) -> Ranges {
        let mut ranges = vec![0..0; self.size];
        for passage in passages {
            ranges[passage.peer] = end..end + passage.bytes();
            end += passage.bytes();
        }
        ranges.into()
    }

    #[cfg(feature = "cuda")]
    pub fn on_device(&self) -> Rounds {
        match self.exchange == super::Exchange::Pipelined || self.has_margin {
            true => self.in_several_rounds(),
            false => self.in_one_round(),
        }
    }

    /// Rounds that each carry a part of every block, through two sets of slots in turn.
    #[cfg(feature = "cuda")]
    fn in_several_rounds(&self) -> Rounds {
        use Area::*;
        // Two slots each way and a spare one make five.
        let limit = |passage: &PeerTransfer| (passage.bytes() / 5).max(64 << 10);
        let longest = |passage: &PeerTransfer| passage.bytes().min(limit(passage));
        let coded = |passage: &PeerTransfer, bytes: usize| {
            self.codec_for(passage).map(|it| it.length(bytes).bound()).filter(|&it| it < bytes)
        };
        let spare = self.transfers().filter(|it| self.codec_for(it).is_some()).map(longest).max();
        let slot = |passage| longest(passage).next_multiple_of(ALIGNMENT);
        let spare = spare.unwrap_or(0).next_multiple_of(ALIGNMENT);
        let set: usize = self.transfers().map(slot).sum();
        let count = self.transfers().map(|it| it.chunk_count(limit(it))).max().unwrap_or(0);

        let round = |number: usize| {
            let (mut before, mut after) = (Vec::new(), Vec::new());
            let (mut sends, mut receives) = (vec![0..0; self.size], vec![0..0; self.size]);
            let mut start = spare + number % 2 * set;
            for (index, passage) in self.transfers().enumerate() {
                let parcel = passage.chunk(limit(passage), number);
                let (plain, length) = (0..parcel.bytes(), coded(passage, parcel.bytes()));
                let code = start..start + length.unwrap_or(plain.len());
                let packed = length.map_or(start, |_| 0);
                if index < self.sends.len() {
                    sends[passage.peer] = code.clone();
                    before.extend(
                        parcel.packing(packed).map(|it| LocalStep::Permute(it, Input, Scratch)),
                    );
                    before.extend(length.map(|_| LocalStep::Encode { plain, code }));
                } else {
                    receives[passage.peer] = code.clone();
                    after.extend(length.map(|_| LocalStep::Decode { plain, code }));
                    after.extend(
                        parcel.unpacking(packed).map(|it| LocalStep::Permute(it, Scratch, Output)),
                    );
                }
                start += slot(passage);
            }
            Round {
                before,
                sends: (Scratch, sends.into()),
                receives: (Scratch, receives.into()),
                after,
            }
        };
        let (rounds, own) = ((0..count).map(round).collect(), self.own_chores().collect());
        Rounds { rounds, own, scratch: spare + count.min(2) * set }
    }
}
