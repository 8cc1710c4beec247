//! The selector: one pure function from a call and a topology to an implementation.
//!
//! [`select`] is the only place where a backend or an algorithm is chosen. The engine asks it for
//! each call, the fast path uses [thresholds](shm_thresholds) that were computed here when the team
//! formed, and `unisono doctor` and `unisono tune` show and use its answers.
//!
//! All ranks of a team must reach the same choice without talking to each other. So a [`Query`] and
//! a [`Topology`] hold only facts that all ranks share, and nothing here reads a clock, the
//! environment or the machine. The user's [`Rules`] are consulted first, in order, and the
//! [`defaults`] decide where no rule fits. Between hosts those come from the [`cost`] of each
//! algorithm on the team's [`Link`]. [`backends`] lists what can be chosen.

mod algorithm;
mod backends;
mod cost;
mod defaults;
mod gpu;
mod link;
mod parameters;
mod query;
mod rules;
#[cfg(test)]
mod tests;

pub(crate) use algorithm::{ALL, Algorithm, Direction, Method};
pub(crate) use backends::{Implementation, with_backends};
pub(crate) use cost::Network;
#[cfg(test)]
pub(crate) use defaults::candidates;
pub(crate) use defaults::hierarchy_slice;
pub(crate) use gpu::FEW_STEPS;
#[cfg(test)]
pub(crate) use gpu::pod_form;
pub(crate) use link::{Interface, Link};
pub use parameters::PodAllreduce;
pub(crate) use parameters::{HierarchyForm, InterHost};
pub(crate) use query::{
    Division, GpuQuery, Gpus, Place, Query, Topology, agreed_bytes, has_agreed_size,
};
pub use rules::{ParseRulesError, Rules};

use self::parameters::ShmSizes;
use crate::call::{Call, Collective};
use crate::os::Caches;

/// A hierarchical mean over hosts of different sizes makes every host talk to every other one, so
/// a team with more hosts than this uses a flat algorithm.
const MOST_WEIGHTED_HOSTS: usize = 64;

/// The implementation that carries out a call.
pub(crate) fn select(rules: &Rules, query: &Query, topology: &Topology) -> Implementation {
    use Implementation::*;
    let place = topology.place(query);
    let mut named = rules.fitting(query.collective, query.bytes, topology.size, place);
    if let Some(device) = query.device {
        return gpu::select(named.next(), query, device, topology);
    }

    // A rule for UCC and a rule for the hierarchy do not exclude each other: UCC then runs the
    // part of the hierarchical collective that crosses between hosts.
    let wants_ucc = named.clone().find(|it| !matches!(it, Hierarchy(..))) == Some(Ucc);
    match hierarchy_form(named.clone(), query, topology) {
        // The spread form has no collective between hosts that UCC could take over.
        Some(HierarchyForm::Spread) if wants_ucc => {
            return Hierarchy(HierarchyForm::SingleLeader, InterHost::Ucc);
        }
        Some(form) if wants_ucc => return Hierarchy(form, InterHost::Ucc),
        Some(form) => return Hierarchy(form, InterHost::Messages),
        None if topology.is_subgroup => return Implementation::SHARED_MEMORY,
        None if wants_ucc && query.suits_ucc && query.bytes > 0 && topology.size > 1 => return Ucc,
        None => {}
    }

    let flat = named.find(|it| !matches!(it, Hierarchy(..) | Ucc));
    let algorithm = match (flat, place) {
        (Some(Messages(algorithm)), _) => algorithm,
        (None, Place::Network) => defaults::algorithm(query, &topology.flat()),
        // The sizes in such a rule are already part of the team's thresholds.
        (Some(SharedMemory(_)), _) | (None, _) => return Implementation::SHARED_MEMORY,
        (Some(other), _) => return other,
    };
    Messages(algorithm.adapted(query.collective, query.folds_once, topology.size))
}

/// Whether to split a call into parts within hosts (or sockets) and between them, and how.
fn hierarchy_form(
    mut named: impl Iterator<Item = Implementation>,
    query: &Query,
    topology: &Topology,
) -> Option<HierarchyForm> {
    let division = topology.division.filter(|_| !query.folds_once)?;
    if query.is_mean && !division.is_even() && division.parts > MOST_WEIGHTED_HOSTS {
        return None;
    }
    match named.find(|&it| it != Implementation::Ucc && !it.sets_shm_sizes()) {
        Some(Implementation::Hierarchy(form, _)) => Some(form),
        Some(_) => None,
        None => defaults::hierarchy_form(query, topology, division),
    }
}

/// The algorithm for a step inside another backend, among the ranks of `network`: the hierarchy's
/// collectives between hosts, and the barriers around a call to UCC.
///
/// If the call is one segment of a pipeline, `total` has the bytes of all segments. Those overlap,
/// so the default is that for one call of the whole length.
pub(crate) fn message_algorithm(
    rules: &Rules,
    call: &Call,
    network: &Network,
    total: usize,
) -> Algorithm {
    let bytes = agreed_bytes(call, network.size);
    let named =
        rules.fitting(call.collective, bytes, network.size, Place::Network).find_map(|it| {
            if let Implementation::Messages(algorithm) = it { Some(algorithm) } else { None }
        });
    let query =
        Query { folds_once: call.folds_once, ..Query::new(call.collective, bytes.max(total)) };
    named.unwrap_or_else(|| defaults::algorithm(&query, network))
}

/// The sizes, in bytes, at which one collective in shared memory changes its protocol.
pub(crate) struct ShmThresholds {
    /// A call shorter than this is tried on the fast path, which does not ask [`select`].
    pub fast_path: usize,
    /// From this size each rank folds one slice, in two steps, and not the whole vector in one.
    pub slices: usize,
    /// From this size peers read a `SharedBuf` where it lies. That saves a copy, but the owner must
    /// wait for its readers, and must later take the cache lines back from them.
    pub zero_copy: usize,
    /// The most that a rank should publish in one step.
    pub segment: usize,
}

/// What the ranks of a team in shared memory agree on about their host.
#[derive(Clone, Copy)]
pub(crate) struct ShmHost {
    pub ranks: usize,
    /// The first rank's caches.
    pub caches: Caches,
    /// Whether the ranks outnumber their cores.
    pub is_crowded: bool,
}

pub(crate) fn shm_thresholds(
    rules: &Rules,
    collective: Collective,
    host: ShmHost,
) -> ShmThresholds {
    let ShmSizes { slices, in_place, segment } = rules.shm_sizes(collective, host.ranks);
    let zero_copy = in_place.unwrap_or(defaults::shm_zero_copy(host));
    // The fast path is safe only if `select` would choose shared memory for every call that takes
    // it. The default divides a host from 1 MiB, which is above this limit, but a rule may start lower.
    let mut named = rules.for_any_size(collective, host.ranks, Place::SameHost);
    let is_only_choice = named.all(|it| matches!(it, Implementation::SharedMemory(_)));
    ShmThresholds {
        fast_path: if is_only_choice { zero_copy.clamp(128 << 10, 512 << 10) } else { 0 },
        slices: slices.unwrap_or(defaults::shm_slices(collective, host)).max(1),
        zero_copy,
        segment: segment.unwrap_or(defaults::shm_segment(collective, host)),
    }
}
