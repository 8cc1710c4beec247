//! A schedule as rounds of packing, an exchange among all, and unpacking.

use std::ops::Range;
use std::sync::Arc;

use super::{PeerTransfer, Permute, Schedule};
use crate::buffer::{Blocks, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
}

/// A copy within this rank's own memory, from one area into another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LocalStep(pub Permute, pub Area, pub Area);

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
        let before = packing.map(|it| LocalStep(it, Input, outbox)).collect();
        let bounce = (is_bounced && received > 0).then(|| {
            LocalStep(Permute::linear(self.width, received, 0, 0), Output, Scratch)
        });
        let after =
            bounce.into_iter().chain(unpacking.map(|it| LocalStep(it, Scratch, Output)));
        let after = after.chain(self.own_chores()).collect();
        let round = Round { before, sends: (outbox, sends), receives: (inbox, receives), after };
        let scratch = if is_bounced { sent } else { start + received };
        Rounds { rounds: vec![round], own: Vec::new(), scratch }
    }

    fn own_chores(&self) -> impl Iterator<Item = LocalStep> {
        self.own.iter().map(|it| LocalStep(*it, Area::Input, Area::Output))
    }

    fn place(&self, passages: &[PeerTransfer], mut end: usize) -> Ranges {
        let mut ranges = vec![0..0; self.size];
        for passage in passages {
            ranges[passage.peer] = end..end + passage.bytes();
            end += passage.bytes();
        }
        ranges.into()
    }
}
