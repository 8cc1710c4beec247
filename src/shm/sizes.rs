//! The thresholds of the same-host backend. Ranks derive them alike, from the size of their team.

use super::board::LINE;
use super::step::Exposure;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// How many bytes a rank may post in one step.
    pub stage: usize,
    /// A stage's share for each reader, in whole cache lines.
    pub share: usize,
    /// The pieces of a lone sender: short, so that readers start while it is still copying.
    pub lone_piece: usize,
    /// The longest vector that every rank folds whole, in one step instead of two.
    pub whole_fold: usize,
    /// From here on, reading a `SharedBuf` in place pays for the closing round that it needs.
    pub in_place: usize,
    /// The same for a lone sender, who gains less: its readers are not copying meanwhile.
    pub lone_in_place: usize,
    /// The most of a stage that is fetched ahead of its use.
    pub claimed: usize,
}

impl Sizes {
    pub fn for_team(size: usize) -> Sizes {
        let stage = (512 << 10).max(size * (16 << 10));
        Sizes {
            stage,
            share: stage / size / LINE * LINE,
            lone_piece: 32 << 10,
            whole_fold: (8 << 10) / size.saturating_sub(2).max(1),
            in_place: 128 << 10,
            lone_in_place: 1 << 20,
            claimed: 16 << 10,
        }
    }

    /// A stage's share for each reader, in whole elements.
    #[inline(always)]
    pub fn share_of(&self, width: usize) -> usize {
        self.share - self.share % unit(width)
    }

    /// How to offer a buffer of `len` bytes.
    #[inline(always)]
    pub fn exposure(&self, len: usize) -> Exposure {
        if len >= self.in_place { Exposure::InPlace } else { Exposure::Copy }
    }
}

/// Data is cut at whole elements, and at whole cache lines where that is possible too.
#[inline(always)]
pub(super) fn unit(width: usize) -> usize {
    if width.is_power_of_two() { width.max(LINE) } else { width }
}
