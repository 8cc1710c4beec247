//! The thresholds of the same-host backend. A team's ranks derive them alike, from its size, from
//! the caches of its first rank, and from the rules.

use std::ops::Range;

use strum::IntoEnumIterator;

use super::control_block::LINE;
use super::step::{Addressed, Exposure};
use crate::call::Collective;
use crate::os::Caches;
use crate::select::{Rules, ShmThresholds, folds, shm_thresholds};

/// Steps that post at most this much have a deeper ring of stages.
pub(super) const SHORT_STAGE: usize = 16 << 10;
/// The most of a stage that is fetched ahead of its use.
pub(super) const CLAIMED: usize = 16 << 10;
/// A piece to be folded is at least this long, and so holds the longest element.
const LEAST_FOLDED: usize = 16 << 10;

pub(super) struct Sizes {
    /// How many bytes a rank may post in one step.
    pub stage: usize,
    /// A stage's share for each reader, in whole cache lines.
    pub share: usize,
    /// How far the gathering of a fold in place trails the folding. The lines that it overwrites
    /// have then left their readers' caches.
    pub lag: usize,
    /// Blocks for each rank that add up to at most this go in one post, which saves a flag for each.
    pub packed: usize,
    /// Data of these lengths for all ranks goes in a post for each.
    copied_for_each: Range<usize>,
    limits: Vec<Limits>,
}

/// What rules can set for each collective.
pub(super) struct Limits {
    /// Calls on less than this are tried before the engine is involved.
    pub short: usize,
    /// From here on each rank folds a slice, in two steps, and not the whole vector in one.
    pub slices: usize,
    /// From here on, reading a `SharedBuf` in place pays for the closing round that it needs, and
    /// for the owner's having to take its lines back from the readers' caches.
    in_place: usize,
    /// The most that a rank posts for all in one step.
    segment: usize,
    /// The most that it posts for each.
    share: usize,
}

impl Sizes {
    pub fn new(size: usize, caches: Caches, rules: &Rules) -> Sizes {
        let stage = (512 << 10).max(size * LEAST_FOLDED);
        let share = stage / size / LINE * LINE;
        let limits = |collective| {
            let ShmThresholds { fast_path, slices, zero_copy, segment } =
                shm_thresholds(rules, collective, size, caches);
            let least = if folds(collective) { LEAST_FOLDED } else { 1 << 10 };
            Limits {
                short: fast_path,
                slices,
                in_place: zero_copy,
                segment: segment.clamp(least, stage),
                share: (segment / size / LINE * LINE).clamp(least, share),
            }
        };
        Sizes {
            stage,
            share,
            lag: 2 * caches.level_2,
            packed: if (3..=64).contains(&size) { 4 << 10 } else { 0 },
            copied_for_each: if (3..=16).contains(&size) { CLAIMED + 1..share + 1 } else { 0..0 },
            limits: Collective::iter().map(limits).collect(),
        }
    }

    /// How to post `len` bytes that all ranks want, when all post as many. On some processors a long
    /// stage that many have read is slower to rewrite than it is to fill a pair buffer for each.
    #[inline(always)]
    pub fn for_all(&self, len: usize) -> Addressed {
        if self.copied_for_each.contains(&len) { Addressed::ToMe } else { Addressed::ToAll }
    }

    #[inline(always)]
    pub fn of(&self, collective: Collective) -> &Limits {
        &self.limits[collective as usize]
    }
}

impl Limits {
    /// The length of a post for all, in whole elements.
    #[inline(always)]
    pub fn segment_of(&self, width: usize) -> usize {
        whole_units(self.segment, width)
    }

    /// The length of a post for one, in whole elements.
    #[inline(always)]
    pub fn share_of(&self, width: usize) -> usize {
        whole_units(self.share, width)
    }

    /// How to offer a buffer in a call of `len` bytes.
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

/// Without a division, for the usual widths.
#[inline(always)]
fn whole_units(len: usize, width: usize) -> usize {
    if width.is_power_of_two() { len & !(unit(width) - 1) } else { len - len % width }
}
