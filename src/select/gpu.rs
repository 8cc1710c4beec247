//! The selector's choices for device memory.

use std::sync::LazyLock;

use super::backends::Implementation;
use super::parameters::{HierarchyForm, PodAllreduce};
use super::query::{Division, GpuQuery, Place, Query, Topology};
use super::rules::Rules;
use crate::call::Collective;

/// The message algorithms for device memory. One step on a GPU takes as long as copying tens of
/// megabytes there, so these have the fewest steps and long segments.
pub(crate) static FEW_STEPS: LazyLock<Rules> = LazyLock::new(|| {
    let rules = "
        allreduce, bytes=..=1M = knomial(segment=64M); allreduce = scatter_allgather(segment=64M)
        broadcast = knomial(segment=64M); reduce = knomial(segment=64M)
        scan = knomial(segment=64M); exclusive_scan = knomial(segment=64M)
        gather = linear; gatherv = linear; scatter = linear; scatterv = linear
        allgather = pairwise; allgatherv = pairwise; alltoall = pairwise; alltoallv = pairwise
        reduce_scatter = pairwise(segment=64M); reduce_scatterv = pairwise(segment=64M)
        alltoall_in_place = shift(segment=64M)";
    rules.parse().expect("the rules are well formed")
});

/// Up to this size, the step that replicating saves is worth more than the bytes that it adds.
const MOST_REPLICATED: usize = 1 << 20;

/// The implementation for a call on device memory. `named` is what the user's rules name for it.
pub(super) fn select(
    named: Option<Implementation>,
    query: &Query,
    device: GpuQuery,
    topology: &Topology,
) -> Implementation {
    use Implementation::*;
    let (Query { collective, bytes, .. }, Topology { size, gpus, .. }) = (*query, *topology);
    let named = named.filter(|it| matches!(it, Messages(_)) && !gpus.requires_nccl);
    if device.has_device_counts {
        return Kernels;
    }
    if named.is_none() && gpus.pods.is_none() {
        if !gpus.lacks_nccl {
            return Nccl;
        } else if gpus.has_kernels && !device.is_permute {
            // Kernels would take two more turns on the GPU, of about 145 µs each, and copies take none.
            // An empty call stays with the kernels, because it checks the replays of graphs.
            let is_short = (1..=GpuQuery::LONG).contains(&bytes);
            return if gpus.take_turns && is_short { HostStaging } else { Kernels };
        }
    }
    // No other backend's work can be put on a stream before the other ranks have arrived. Short buffers
    // are quicker through the host than with kernels, unless the user has asked for something else.
    let prefers_host =
        !device.is_long && !device.is_permute && named.is_none() && !gpus.requires_nccl;
    if !device.is_local && (device.is_enqueued || prefers_host) {
        return HostStaging;
    }
    // The fold kernel has no weights, so a mean needs equal pods, or a single fold over all ranks.
    let suit_call = |pods: &Division| {
        pods.parts < size
            && HierarchyForm::MultiLeader.serves(collective)
            && !query.folds_once
            && (pods.is_even() || !query.is_mean)
    };
    if let Some(pods) = gpus.pods.filter(|pods| named.is_none() && suit_call(pods)) {
        return Pods(pod_form(gpus.pod_allreduce, collective, bytes, pods.is_even()));
    }
    match named.or_else(|| FEW_STEPS.fitting(collective, bytes, size, Place::Device).next()) {
        Some(Messages(algorithm)) => {
            Messages(algorithm.adapted(collective, query.folds_once || query.is_mean, size))
        }
        _ => unreachable!("{collective} has no buffer, so it is never on a GPU"),
    }
}

/// The form in which a call crosses between pods. It is never `Auto`.
pub(crate) fn pod_form(
    setting: PodAllreduce,
    collective: Collective,
    bytes: usize,
    is_even: bool,
) -> PodAllreduce {
    use PodAllreduce::*;
    match setting {
        _ if collective != Collective::Allreduce => Split,
        Auto if is_even && bytes <= MOST_REPLICATED => Replicate,
        Replicate if is_even => Replicate,
        Coalesce => Coalesce,
        _ => Split,
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;
    use crate::call::Collective::*;
    use crate::select::Gpus;

    const NCCL: Gpus = Gpus {
        lacks_nccl: false,
        requires_nccl: false,
        pods: None,
        pod_allreduce: PodAllreduce::Auto,
        has_kernels: false,
        take_turns: false,
    };
    const NATIVE: Gpus = Gpus { lacks_nccl: true, ..NCCL };
    const EVEN: Division = Division { parts: 2, smallest: 2, largest: 2 };
    const PODS: Gpus = Gpus { pods: Some(EVEN), ..NCCL };
    const SHORT: GpuQuery = GpuQuery {
        is_enqueued: false,
        is_long: false,
        is_permute: false,
        is_local: false,
        has_device_counts: false,
    };
    const LONG: GpuQuery = GpuQuery { is_long: true, ..SHORT };
    const ENQUEUED: GpuQuery = GpuQuery { is_enqueued: true, ..LONG };

    fn query(collective: Collective, bytes: usize, device: GpuQuery) -> Query {
        Query { device: Some(device), ..Query::new(collective, bytes) }
    }

    fn choose(rules: &str, query: Query, gpus: Gpus) -> String {
        let topology = Topology { size: 4, gpus, ..Topology::default() };
        crate::select::select(&rules.parse().unwrap(), &query, &topology).to_string()
    }

    #[test]
    fn without_nccl_every_collective_with_data_has_an_algorithm() {
        for collective in Collective::iter().filter(|it| !matches!(it, Barrier | Fanin | Fanout)) {
            let chosen = choose("", query(collective, 4 << 20, LONG), NATIVE);
            assert!(!["nccl", "host_staging"].contains(&&*chosen), "{collective}");
        }
    }

    #[test]
    fn without_nccl_short_and_enqueued_calls_are_staged_on_the_host() {
        let (permute, required) =
            (GpuQuery { is_permute: true, ..SHORT }, Gpus { requires_nccl: true, ..PODS });
        for (rules, device, gpus, expected) in [
            ("", SHORT, NCCL, "nccl"),
            ("", ENQUEUED, NCCL, "nccl"),
            ("", SHORT, NATIVE, "host_staging"),
            ("", SHORT, PODS, "host_staging"),
            ("", ENQUEUED, PODS, "host_staging"),
            ("", SHORT, required, "pods(split)"),
            ("", permute, NATIVE, "pairwise"),
            ("", GpuQuery { is_local: true, is_enqueued: true, ..permute }, NATIVE, "pairwise"),
            ("allgather=ring", SHORT, NCCL, "ring"),
            ("allgather=ring", LONG, PODS, "ring"),
            ("allgather=ring", ENQUEUED, NCCL, "host_staging"),
            ("allgather=ring", LONG, Gpus { requires_nccl: true, ..NCCL }, "nccl"),
        ] {
            let chosen = choose(rules, query(Allgather, 1024, device), gpus);
            assert_eq!(chosen, expected, "{rules} {device:?} {gpus:?}");
        }
    }

    #[test]
    fn the_kernels_take_what_nccl_pods_and_rules_leave_and_all_counts_on_the_device() {
        let with_kernels = |gpus| Gpus { has_kernels: true, ..gpus };
        let counted = GpuQuery { has_device_counts: true, ..SHORT };
        for (rules, collective, device, gpus, expected) in [
            ("", Allreduce, SHORT, NATIVE, "kernels"),
            ("", Gatherv, ENQUEUED, NATIVE, "kernels"),
            ("", Allreduce, ENQUEUED, NCCL, "nccl"),
            ("", Allreduce, LONG, PODS, "pods(replicate)"),
            ("", Scan, ENQUEUED, NATIVE, "kernels"),
            ("", Alltoall, GpuQuery { is_permute: true, ..LONG }, NATIVE, "pairwise"),
            ("allgather=ring", Allgather, LONG, NATIVE, "ring"),
            ("alltoallv=pairwise", Alltoallv, counted, NCCL, "kernels"),
        ] {
            let chosen = choose(rules, query(collective, 1024, device), with_kernels(gpus));
            assert_eq!(chosen, expected, "{rules} {collective} {device:?} {gpus:?}");
        }
    }

    #[test]
    fn ranks_that_take_turns_stage_short_calls_whoever_enqueues_them() {
        let gpus = Gpus { has_kernels: true, take_turns: true, ..NATIVE };
        for device in [SHORT, LONG, ENQUEUED] {
            let lens = [0, 1, GpuQuery::LONG, GpuQuery::LONG + 1];
            let chosen = lens.map(|bytes| choose("", query(Allreduce, bytes, device), gpus));
            assert_eq!(chosen, ["kernels", "host_staging", "host_staging", "kernels"]);
        }
    }

    #[test]
    fn pods_take_the_calls_that_the_hierarchy_can_run() {
        let (short, long) = (query(Allreduce, 1 << 20, LONG), query(Allreduce, 2 << 20, LONG));
        let uneven = Gpus { pods: Some(Division { smallest: 1, largest: 3, ..EVEN }), ..NCCL };
        let coalescing = Gpus { pod_allreduce: PodAllreduce::Coalesce, ..PODS };
        assert_eq!(choose("", short, PODS), "pods(replicate)");
        assert_eq!(choose("", long, PODS), "pods(split)");
        assert_eq!(choose("", short, uneven), "pods(split)");
        assert_eq!(choose("", short, coalescing), "pods(coalesce)");
        assert_eq!(choose("", query(Broadcast, 8, LONG), coalescing), "pods(split)");
        for (query, gpus) in [
            (Query { is_mean: true, ..long }, uneven),
            (Query { folds_once: true, ..long }, PODS),
            (query(Scan, 8, LONG), PODS),
            (long, Gpus { pods: Some(Division { parts: 4, smallest: 1, ..EVEN }), ..NATIVE }),
        ] {
            assert!(!choose("", query, gpus).starts_with("pods"), "{query:?} {gpus:?}");
        }
    }
}
