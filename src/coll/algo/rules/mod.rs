//! The choice of backend and algorithm: the user's rules first, then the built-in table.

mod file;
mod parse;
mod print;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;

use strum::{Display, EnumIter};

pub use parse::ParseRulesError;

use super::{Algorithm, agreed_bytes};
use crate::call::{Call, Collective};

/// Where a call's data lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Place {
    /// In host memory, with all ranks sharing memory.
    SameHost,
    /// In host memory, with ranks that only messages can reach.
    Network,
    /// In GPU memory.
    Device,
}

/// Who carries out a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    SharedMemory(Thresholds),
    Nccl,
    Messages(Algorithm),
    /// Within hosts and between them. Only [`Rules::choose_rails`] considers it.
    Levels(Rails),
    /// Between hosts, where it can. Only [`Rules::offloads`] considers it, and later rules decide the rest.
    Ucc,
}

/// The sizes that a rule has set for shared memory. It derives the others from the machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Thresholds {
    pub slices: Option<usize>,
    pub in_place: Option<usize>,
    pub segment: Option<usize>,
}

/// Which of a host's ranks carry a vector to the other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter)]
pub(crate) enum Rails {
    /// One carries it all, in the fewest messages.
    #[strum(to_string = "hierarchy_leader")]
    Leader,
    /// Each carries a slice.
    #[strum(to_string = "hierarchy")]
    All,
    /// Each carries it all, to a different host.
    #[strum(to_string = "hierarchy_spread")]
    Spread,
}

impl Rails {
    /// Whether the collective has this form.
    pub fn serve(self, collective: Collective) -> bool {
        use Collective::*;
        match collective {
            Barrier | Allreduce => true,
            Reduce | Broadcast | Alltoall | Allgather | Allgatherv | ReduceScatter
            | ReduceScatterv => self != Rails::Spread,
            _ => false,
        }
    }
}

/// What the ranks of a call could be divided into.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Level {
    Hosts {
        count: usize,
        smallest: usize,
    },
    /// The sockets, NUMA nodes or caches of one host.
    Domains {
        smallest: usize,
        is_whole_team: bool,
    },
}

impl Choice {
    pub const SHARED_MEMORY: Choice =
        Choice::SharedMemory(Thresholds { slices: None, in_place: None, segment: None });

    fn sets_thresholds(self) -> bool {
        matches!(self, Choice::SharedMemory(_)) && self != Choice::SHARED_MEMORY
    }

    /// Whether the collective can be given to UCC.
    fn ucc_serves(collective: Collective) -> bool {
        use Collective::*;
        let has_blocks =
            matches!(collective, Allgather | ReduceScatter | Alltoall | AlltoallInPlace);
        has_blocks || matches!(collective, Allreduce | Reduce | Broadcast)
    }

    fn works_at(self, place: Place) -> bool {
        match self {
            Choice::SharedMemory(_) => place == Place::SameHost,
            Choice::Nccl => place == Place::Device,
            Choice::Ucc => place == Place::Network,
            Choice::Messages(_) => true,
            Choice::Levels(_) => place != Place::Device,
        }
    }
}

/// Overrides for the choice of algorithm, set in the configuration or in `UNISONO_ALGORITHMS`.
///
/// A rule is `collective[,limit…]=algorithm[(parameter=value,…)]`. Semicolons or line ends separate
/// rules, and letter case and spaces do not matter. The first rule that fits a call decides. If
/// none does, the built-in table decides. All ranks must have the same rules.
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
/// ```
/// let rules: unisono::Rules = "Allreduce = Ring; broadcast, bytes=..64KiB = knomial(radix=8)".parse()?;
/// assert_eq!(rules.to_string(), "allreduce=ring; broadcast,bytes=0..64K=knomial(radix=8)");
/// # Ok::<(), unisono::ParseRulesError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules(Vec<Rule>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    collective: Collective,
    bytes: Range<usize>,
    ranks: Range<usize>,
    place: Option<Place>,
    choice: Choice,
}

impl Rule {
    #[inline]
    fn concerns(&self, collective: Collective, team_size: usize, place: Place) -> bool {
        self.collective == collective
            && self.ranks.contains(&team_size)
            && self.place.is_none_or(|only| only == place)
            && self.choice.works_at(place)
    }
}

/// The range of a limit that a rule leaves out.
const ANY: Range<usize> = 0..usize::MAX;

impl Rules {
    /// The sizes at which a choice can change, in order. The built-in ones are powers of two.
    pub(crate) fn bounds(&self) -> BTreeSet<usize> {
        let own = self.0.iter().flat_map(|rule| [rule.bytes.start, rule.bytes.end]);
        own.chain((0..usize::BITS).map(|bits| 1 << bits)).filter(|&it| it != ANY.end).collect()
    }

    /// Adds rules that count where none of these fits.
    pub(crate) fn append(&mut self, later: &Rules) {
        self.0.extend_from_slice(&later.0);
    }

    /// The sizes set for a collective in shared memory, and whether any call of it goes another way.
    pub(crate) fn thresholds(
        &self,
        collective: Collective,
        team_size: usize,
    ) -> (Thresholds, bool) {
        let rules =
            self.0.iter().filter(|rule| rule.concerns(collective, team_size, Place::SameHost));
        let mut choices = rules.map(|rule| rule.choice);
        let is_overridden = choices.clone().any(|it| !matches!(it, Choice::SharedMemory(_)));
        match choices.find(|choice| choice.sets_thresholds()) {
            Some(Choice::SharedMemory(thresholds)) => (thresholds, is_overridden),
            _ => (Thresholds::default(), is_overridden),
        }
    }

    /// The choice for a call whose size is [`agreed_bytes`].
    #[inline]
    pub(crate) fn choose(
        &self,
        collective: Collective,
        bytes: usize,
        team_size: usize,
        place: Place,
    ) -> Choice {
        let mut fitting = self.fitting(collective, bytes, team_size, place);
        let flat = fitting.find(|choice| !matches!(choice, Choice::Levels(_) | Choice::Ucc));
        flat.unwrap_or_else(|| table::built_in(collective, bytes, team_size, place))
    }

    /// The algorithm for a call among `size` ranks that only messages join.
    pub(crate) fn over_network(&self, call: &Call, size: usize) -> Algorithm {
        match self.choose(call.collective, agreed_bytes(call, size), size, Place::Network) {
            Choice::Messages(algorithm) => algorithm,
            choice => unreachable!("{choice} was chosen for a network"),
        }
    }

    /// Whether what crosses between hosts in such a call is for UCC.
    #[inline]
    pub(crate) fn offloads(&self, collective: Collective, bytes: usize, team_size: usize) -> bool {
        let mut fitting = self.fitting(collective, bytes, team_size, Place::Network);
        fitting.find(|choice| !matches!(choice, Choice::Levels(_))) == Some(Choice::Ucc)
    }

    pub(crate) fn name_ucc(&self) -> bool {
        self.0.iter().any(|rule| rule.choice == Choice::Ucc)
    }

    /// Whether to divide a call at `level`, and how.
    pub(crate) fn choose_rails(
        &self,
        collective: Collective,
        bytes: usize,
        team_size: usize,
        level: Level,
    ) -> Option<Rails> {
        let place = if let Level::Hosts { .. } = level { Place::Network } else { Place::SameHost };
        let mut fitting = self.fitting(collective, bytes, team_size, place);
        match fitting.find(|&it| it != Choice::Ucc && !it.sets_thresholds()) {
            Some(Choice::Levels(rails)) => Some(rails),
            Some(_) => None,
            None => table::rails(collective, bytes, team_size, level),
        }
    }

    #[inline]
    fn fitting(
        &self,
        collective: Collective,
        bytes: usize,
        team_size: usize,
        place: Place,
    ) -> impl Iterator<Item = Choice> {
        let fits = move |rule: &&Rule| {
            rule.concerns(collective, team_size, place) && rule.bytes.contains(&bytes)
        };
        self.0.iter().filter(fits).map(|rule| rule.choice)
    }
}
