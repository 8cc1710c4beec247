//! The user's rules: their meaning, their text, and the tuning file.

mod file;
mod parse;
mod print;

use std::collections::BTreeSet;
use std::ops::Range;

pub use parse::ParseRulesError;

use super::backends::Implementation;
use super::link::{Link, LinkSettings};
use super::parameters::ShmSizes;
use super::query::Place;
use crate::call::Collective;

/// Overrides for the choice of algorithm, set in the configuration or in `UNISONO_ALGORITHMS`.
///
/// A rule is `collective[,limit…]=algorithm[(parameter=value,…)]`. Semicolons or line ends separate
/// rules, and letter case and spaces do not matter. The first rule that fits a call decides. If
/// none does, the built-in defaults decide. All ranks must have the same rules.
///
/// | Limit | Fits |
/// |---|---|
/// | `bytes=4K..1M` | calls whose largest buffer on any rank has a size in that range |
/// | `ranks=2..=8` | teams of such a size |
/// | `place=network` | data in that place: `same_host`, `network` or `device` |
///
/// Ranges are written as in Rust, or as one number. Sizes are binary: `1K` is 1,024 bytes.
/// `docs/algorithms.md` lists the algorithms and their parameters, and so do the errors.
///
/// Between hosts the defaults follow from a model of the network. The rule
/// `link(latency=2ms, overhead=5us, bandwidth=1Gbit/s)` sets any of its figures.
///
/// ```
/// let rules: unisono::Rules = "Allreduce = Ring; broadcast, bytes=..64KiB = knomial(radix=8)".parse()?;
/// assert_eq!(rules.to_string(), "allreduce=ring; broadcast,bytes=0..64K=knomial(radix=8)");
/// # Ok::<(), unisono::ParseRulesError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    rules: Vec<Rule>,
    link: LinkSettings,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    collective: Collective,
    bytes: Range<usize>,
    ranks: Range<usize>,
    place: Option<Place>,
    implementation: Implementation,
}

/// The range of a limit that a rule leaves out.
const ANY: Range<usize> = 0..usize::MAX;

impl Rules {
    /// The sizes at which a choice can change, in order. The built-in ones are powers of two.
    pub(crate) fn bounds(&self) -> BTreeSet<usize> {
        let own = self.rules.iter().flat_map(|rule| [rule.bytes.start, rule.bytes.end]);
        own.chain((0..usize::BITS).map(|bits| 1 << bits)).filter(|&it| it != ANY.end).collect()
    }

    /// Adds rules that apply where none of these fits.
    pub(crate) fn append(&mut self, later: &Rules) {
        self.rules.extend_from_slice(&later.rules);
        self.link = self.link.or(later.link);
    }

    /// The link that the ranks' interfaces suggest, with the figures that the rules set.
    pub(crate) fn link(&self, suggested: Link) -> Link {
        suggested.with(self.link)
    }

    /// Whether any rule names UCC, whose library is then needed.
    pub(crate) fn name_ucc(&self) -> bool {
        self.rules.iter().any(|rule| rule.implementation == Implementation::Ucc)
    }

    /// The sizes in the first rule that sets any for a collective in shared memory.
    pub(crate) fn shm_sizes(&self, collective: Collective, team_size: usize) -> ShmSizes {
        let mut named = self.for_any_size(collective, team_size, Place::SameHost);
        match named.find(|it| it.sets_shm_sizes()) {
            Some(Implementation::SharedMemory(sizes)) => sizes,
            _ => ShmSizes::UNSET,
        }
    }

    /// What the rules that fit a call name, in order.
    pub(super) fn fitting(
        &self,
        collective: Collective,
        bytes: usize,
        team_size: usize,
        place: Place,
    ) -> impl Iterator<Item = Implementation> + Clone {
        let rules = self.rules.iter().filter(move |it| it.concerns(collective, team_size, place));
        rules.filter(move |rule| rule.bytes.contains(&bytes)).map(|rule| rule.implementation)
    }

    /// As [`fitting`](Self::fitting), ignoring the limits on bytes.
    pub(super) fn for_any_size(
        &self,
        collective: Collective,
        team_size: usize,
        place: Place,
    ) -> impl Iterator<Item = Implementation> {
        let rules = self.rules.iter().filter(move |it| it.concerns(collective, team_size, place));
        rules.map(|rule| rule.implementation)
    }
}

impl Rule {
    fn concerns(&self, collective: Collective, team_size: usize, place: Place) -> bool {
        self.collective == collective
            && self.ranks.contains(&team_size)
            && self.place.is_none_or(|only| only == place)
            && self.implementation.works_at(place)
    }
}
