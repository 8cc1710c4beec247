//! The parameters of the shared-memory backend, of the hierarchy and of pods.

use strum::{Display, EnumIter, EnumString, VariantNames};

use crate::call::Collective;

/// The [thresholds](super::ShmThresholds) that a rule sets. The others follow from the machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShmSizes {
    pub slices: Option<usize>,
    pub in_place: Option<usize>,
    pub segment: Option<usize>,
}

impl ShmSizes {
    pub const UNSET: ShmSizes = ShmSizes { slices: None, in_place: None, segment: None };
}

/// Which ranks of a host exchange its data with the other hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumIter)]
pub(crate) enum HierarchyForm {
    /// The host's first rank exchanges all of the data, which takes the fewest messages.
    #[strum(to_string = "hierarchy_leader")]
    SingleLeader,
    /// Every rank exchanges one slice of the data.
    #[default]
    #[strum(to_string = "hierarchy")]
    MultiLeader,
    /// Every rank exchanges all of the data, each with a different host.
    #[strum(to_string = "hierarchy_spread")]
    Spread,
}

impl HierarchyForm {
    /// Whether the collective has this form.
    pub fn serves(self, collective: Collective) -> bool {
        use Collective::*;
        match collective {
            Barrier | Allreduce => true,
            Reduce | Broadcast | Alltoall | Allgather | Allgatherv | ReduceScatter
            | ReduceScatterv => self != HierarchyForm::Spread,
            _ => false,
        }
    }

    /// How many ranks of a host exchange its data, if the hosts' sizes lie in that range. A vector
    /// is cut into one slice for each rank of the smallest host, while every block has its own rank.
    pub fn leaders(self, collective: Collective, (smallest, largest): (usize, usize)) -> usize {
        use Collective::*;
        match (self, collective) {
            (Self::MultiLeader, Allgather | Allgatherv | ReduceScatter | ReduceScatterv) => largest,
            (Self::MultiLeader, _) => smallest,
            _ => 1,
        }
    }
}

/// What runs the collectives between hosts in a hierarchical call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum InterHost {
    #[default]
    Messages,
    /// UCC runs those that it can, and the message algorithms run the rest.
    Ucc,
}

/// How an allreduce crosses between pods of GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum PodAllreduce {
    /// `Replicate` up to 1 MiB, and `Split` above.
    #[default]
    Auto,
    /// Every rank exchanges its pod's whole partial result with the other pods, which saves a step.
    /// Pods of different sizes use `Split` instead.
    Replicate,
    /// Every rank exchanges one slice of its pod's partial result.
    Split,
    /// The first rank of each pod exchanges the whole partial result.
    Coalesce,
}
