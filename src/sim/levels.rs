//! The collectives on levels in the simulator, where the innermost level uses messages too.

use futures::FutureExt;

use super::Simulated;
use super::case::HostOf;
use crate::call::Call;
use crate::coll::algo;
use crate::coll::hier::{IntraHost, ScratchPool, Subset, TwoLevel};
use crate::config::PodAllreduce;
use crate::error::Fallible;
use crate::pattern::Hosts;
use crate::select::{HierarchyForm, Rules, message_algorithm};

/// Some of the team's ranks, and how they divide.
pub(super) struct Tree {
    ranks: Vec<usize>,
    parts: Option<(Hosts, Vec<Tree>)>,
}

impl Tree {
    /// `levels` names each rank's host, then its socket, and so on.
    pub fn new(ranks: Vec<usize>, levels: &[HostOf]) -> Tree {
        let parts = levels.split_first().map(|(host_of, inner)| {
            let hosts = Hosts::new(ranks.iter().copied().map(host_of));
            let members = |host| hosts.members(host).iter().map(|&it| ranks[it]).collect();
            let trees = (0..hosts.count()).map(|host| Tree::new(members(host), inner)).collect();
            (hosts, trees)
        });
        Tree { ranks, parts }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Nest<'a> {
    pub context: Simulated<'a>,
    pub tree: &'a Tree,
    /// This rank's index in the tree.
    pub rank: usize,
    pub rails: HierarchyForm,
    /// Takes the hosts for pods, in place of `rails`.
    pub pods: Option<PodAllreduce>,
    pub slice: usize,
    pub is_mean: bool,
    /// For this level and each one within it.
    pub pools: &'a [[ScratchPool; 2]],
}

impl IntraHost for Nest<'_> {
    async fn run(&self, call: &Call) -> Fallible {
        let Nest { ref context, tree, rank, rails, pods, slice, is_mean, pools } = *self;
        let (ranks, rules) = (&tree.ranks[..], &Rules::default());
        if let Some((hosts, trees)) = tree.parts.as_ref().filter(|_| rails.serves(call.collective))
        {
            let (host, position) = hosts.place(rank);
            let intra_host =
                Nest { tree: &trees[host], rank: position, pools: &pools[1..], ..*self };
            let pools = &pools[0];
            let levels = TwoLevel {
                context,
                intra_host,
                ranks,
                rank,
                hosts,
                rules,
                call,
                is_mean,
                slice,
                pools,
            };
            return match pods {
                Some(form) => levels.run_on_pods(form).boxed_local().await,
                None => levels.run(rails).boxed_local().await,
            };
        }
        let in_team = |index: usize| ranks[index];
        let group = Subset::new(context, 0, (rank, ranks.len()), &in_team, &pools[0][1]);
        algo::run(&group, call, message_algorithm(rules, call, ranks.len())).await
    }
}
