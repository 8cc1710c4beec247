//! The sizes of a control block's buffers, and how a step of a given length uses them. All ranks
//! derive the same sizes, from their [`ShmHost`] and the rules.

use std::ops::Range;

use strum::IntoEnumIterator;

use crate::call::Collective;
use crate::select::{Rules, ShmHost, ShmThresholds, shm_thresholds};
use crate::transport::shm::location::LINE;

/// Steps that publish at most this much use a deeper ring of staging buffers.
pub(super) const SHORT_STAGING: usize = 16 << 10;
/// The most of a staging buffer that is prefetched for writing.
pub(super) const PREFETCHED: usize = 16 << 10;
/// A piece to be folded is at least this long, so that it holds the longest element allowed.
const LEAST_FOLDED: usize = 16 << 10;

/// For whom a payload is, which decides the slot that holds it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Addressed {
    ToAll,
    ToMe,
    /// One payload of `len` bytes for all, in which this rank's part starts at byte `at`.
    Within {
        len: usize,
        at: usize,
    },
}

/// Whether data is copied when it is published. With `ZeroCopy`, readers are pointed at a
/// `SharedBuf` where it lies, and it must stay unchanged until they have ended the step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delivery {
    Eager,
    ZeroCopy,
}

pub(super) struct Sizes {
    /// The size of a long staging buffer: the most that a rank may publish in one step.
    pub staging_buffer: usize,
    /// Each reader's share of a staging buffer, in whole cache lines.
    pub share: usize,
    /// How many bytes the gathering of a zero-copy allreduce trails its folding. By then the cache
    /// lines that it overwrites have left their readers' caches.
    pub lag: usize,
    /// Blocks whose total length is at most this go in one payload, which saves a flag for each.
    pub packed: usize,
    /// Data of these lengths is published separately for each reader, although all want the same.
    copied_for_each: Range<usize>,
    limits: Vec<Limits>,
}

/// The sizes that differ from one collective to another.
pub(super) struct Limits {
    /// The selector's thresholds, with `segment` cut down to what a staging buffer holds.
    pub thresholds: ShmThresholds,
    /// The most that a rank publishes for each single reader in one step.
    share: usize,
}

impl Sizes {
    pub fn new(host: ShmHost, rules: &Rules) -> Sizes {
        let ShmHost { ranks: size, caches, is_crowded } = host;
        let staging_buffer = (512 << 10).max(size * LEAST_FOLDED);
        let share = staging_buffer / size / LINE * LINE;
        let limits = |collective| {
            let mut thresholds = shm_thresholds(rules, collective, host);
            let least = if collective.folds() { LEAST_FOLDED } else { 1 << 10 };
            let share = (thresholds.segment / size / LINE * LINE).clamp(least, share);
            thresholds.segment = thresholds.segment.clamp(least, staging_buffer);
            Limits { thresholds, share }
        };
        Sizes {
            staging_buffer,
            share,
            lag: 2 * caches.level_2,
            packed: if (3..=64).contains(&size) { 4 << 10 } else { 0 },
            copied_for_each: if (3..=16).contains(&size) && !is_crowded {
                PREFETCHED + 1..share + 1
            } else {
                0..0
            },
            limits: Collective::iter().map(limits).collect(),
        }
    }

    /// How to publish `len` bytes that all ranks want, when every rank publishes as many. On some
    /// processors, rewriting a long staging buffer that many cores have read is slower than filling
    /// a pair buffer for each of them.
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
    /// The length of a payload for all readers, in whole elements.
    #[inline(always)]
    pub fn segment_of(&self, width: usize) -> usize {
        whole_units(self.thresholds.segment, width)
    }

    /// The length of a payload for one reader, in whole elements.
    #[inline(always)]
    pub fn share_of(&self, width: usize) -> usize {
        whole_units(self.share, width)
    }

    /// How to publish a user's buffer in a call of `len` bytes.
    #[inline(always)]
    pub fn delivery(&self, len: usize) -> Delivery {
        if len >= self.thresholds.zero_copy { Delivery::ZeroCopy } else { Delivery::Eager }
    }
}

/// Data is cut at whole elements, and at whole cache lines where that is possible too.
#[inline(always)]
pub(super) fn unit(width: usize) -> usize {
    if width.is_power_of_two() { width.max(LINE) } else { width }
}

/// Rounds `len` down to whole units, without a division for the usual widths.
#[inline(always)]
fn whole_units(len: usize, width: usize) -> usize {
    if width.is_power_of_two() { len & !(unit(width) - 1) } else { len - len % width }
}
