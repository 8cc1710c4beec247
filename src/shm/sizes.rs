//! The thresholds of the same-host backend. Ranks derive them alike, from the size of their team.

use super::board::LINE;
use super::step::Exposure;

/// Calls on less than this are tried before the engine is involved.
pub(super) const SHORT: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// How many bytes a rank may post in one step.
    pub stage: usize,
    /// Steps that post at most this much have a deeper ring of stages.
    pub short_stage: usize,
    /// A stage's share for each reader, in whole cache lines.
    pub share: usize,
    /// The most that a post with one reader holds.
    pub tray: usize,
    /// The pieces of a lone sender: short, so that readers start while it is still copying.
    pub lone_piece: usize,
    /// The longest vector that every rank folds whole, in one step instead of two.
    pub whole_fold: usize,
    /// From here on, reading a `SharedBuf` in place pays for the closing round that it needs, and
    /// for the owner's having to take its lines back from the readers' caches.
    pub in_place: usize,
    /// By how many chunks the gathering of a fold in place trails the folding. The lines that it
    /// overwrites have then left their readers' caches.
    pub lag: usize,
    /// The most of a stage that is fetched ahead of its use.
    pub claimed: usize,
}

impl Sizes {
    pub fn for_team(size: usize) -> Sizes {
        let stage = (512 << 10).max(size * (16 << 10));
        Sizes {
            stage,
            short_stage: 16 << 10,
            share: stage / size / LINE * LINE,
            tray: if size == 2 { stage } else { stage / size / LINE * LINE },
            lone_piece: 32 << 10,
            // Two ranks move the same bytes either way. More move `size / 2` times as many.
            whole_fold: if size <= 2 { 64 << 10 } else { (4 << 10) / (size - 2) },
            in_place: 1 << 20,
            lag: 8,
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
