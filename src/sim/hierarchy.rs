//! Hierarchical collectives in the simulator. They are the library's own, except that the innermost
//! level uses messages in place of shared memory, and that one form is forced at every level.

use futures::FutureExt;

use super::Simulated;
use crate::call::Call;
use crate::coll::algo;
use crate::coll::hier::{DEPTH, IntraHost, Pools, Subset, TwoLevel};
use crate::error::Fallible;
use crate::gpu::pod_forms;
use crate::pattern::Hosts;
use crate::select::PodAllreduce;
use crate::select::pod_form;
use crate::select::{HierarchyForm, Link, Network, Rules, message_algorithm};

/// Gives a rank's host, or its socket or cache.
pub type HostOf = fn(usize) -> usize;

/// Some of the team's ranks, and how they divide into hosts or their parts. All simulated ranks
/// share one tree, which keeps a team of thousands small.
pub(super) struct SubgroupTree {
    ranks: Vec<usize>,
    parts: Option<(Hosts, Vec<SubgroupTree>)>,
}

impl SubgroupTree {
    /// `levels_of` names each rank's host, then its socket, and so on.
    pub fn new(ranks: Vec<usize>, levels_of: &[HostOf]) -> SubgroupTree {
        let parts = levels_of.split_first().map(|(host_of, inner)| {
            let hosts = Hosts::new(ranks.iter().copied().map(host_of));
            let members = |host| hosts.members(host).iter().map(|&it| ranks[it]).collect();
            let trees =
                (0..hosts.count()).map(|host| SubgroupTree::new(members(host), inner)).collect();
            (hosts, trees)
        });
        SubgroupTree { ranks, parts }
    }
}

#[derive(Clone, Copy)]
pub(super) struct SimulatedLevel<'a> {
    pub context: Simulated<'a>,
    pub tree: &'a SubgroupTree,
    /// This rank's index in the tree.
    pub rank: usize,
    pub form: HierarchyForm,
    /// If present, the hosts are treated as pods of GPUs, and this form replaces `form`.
    pub pods: Option<PodAllreduce>,
    pub link: Link,
    pub slice: usize,
    pub is_mean: bool,
    /// For this level and each one within it.
    pub pools: &'a [Pools],
}

impl IntraHost for SimulatedLevel<'_> {
    async fn run(&self, call: &Call) -> Fallible {
        let SimulatedLevel { ref context, tree, rank, form, pods, link, slice, is_mean, pools } =
            *self;
        let (ranks, rules) = (&tree.ranks[..], &Rules::default());
        if let Some((hosts, trees)) = tree.parts.as_ref().filter(|_| form.serves(call.collective)) {
            let (host, position) = hosts.place(rank);
            let intra_host = SimulatedLevel {
                tree: &trees[host],
                rank: position,
                pools: &pools[1..],
                link: Link::LOOPBACK,
                ..*self
            };
            let is_outermost = ranks.len() == context.size;
            let pools = &pools[0];
            let hierarchy = TwoLevel {
                context,
                intra_host,
                ranks,
                rank,
                hosts,
                rules,
                link,
                call,
                is_mean,
                slice,
                depth: if is_outermost && pods.is_none() { DEPTH } else { 1 },
                pools,
            };
            return match pods {
                Some(setting) => {
                    let form =
                        pod_form(setting, call.collective, call.input.whole.len, hosts.is_even());
                    pod_forms::run(&hierarchy, form).boxed_local().await
                }
                None => hierarchy.run(form).boxed_local().await,
            };
        }
        let plain = pods.and_then(|_| pod_forms::without_counts(call, ranks.len()));
        let call = plain.as_ref().unwrap_or(call);
        let in_team = |index: usize| ranks[index];
        let group = Subset::new(context, (0, 1), (rank, ranks.len()), &in_team, &pools[0][1]);
        algo::run(&group, call, message_algorithm(rules, call, &Network::new(link, ranks.len()), 0))
            .await
    }
}
