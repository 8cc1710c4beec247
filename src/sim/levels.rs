//! The collectives on levels in the simulator, where the innermost level uses messages too.

use futures::FutureExt;

use super::Simulated;
use super::case::HostOf;
use crate::call::Call;
use crate::coll::algo::{self, Rails, Rules};
use crate::coll::hier::{Group, Levels, Spare, Within};
use crate::config::PodAllreduce;
use crate::error::Fallible;
use crate::pattern::Hosts;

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
    pub rails: Rails,
    /// Takes the hosts for pods, in place of `rails`.
    pub pods: Option<PodAllreduce>,
    pub slice: usize,
    pub is_mean: bool,
    /// For this level and each one within it.
    pub spares: &'a [[Spare; 2]],
}

impl Within for Nest<'_> {
    async fn run(&self, call: &Call) -> Fallible {
        let Nest { ref context, tree, rank, rails, pods, slice, is_mean, spares } = *self;
        let (ranks, rules) = (&tree.ranks[..], &Rules::default());
        if let Some((hosts, trees)) = tree.parts.as_ref().filter(|_| rails.serve(call.collective)) {
            let (host, position) = hosts.place(rank);
            let within = Nest { tree: &trees[host], rank: position, spares: &spares[1..], ..*self };
            let spares = &spares[0];
            let levels =
                Levels { context, within, ranks, rank, hosts, rules, call, is_mean, slice, spares };
            return match pods {
                Some(form) => levels.run_on_pods(form).boxed_local().await,
                None => levels.run(rails).boxed_local().await,
            };
        }
        let in_team = |index: usize| ranks[index];
        let group = Group::new(context, 0, (rank, ranks.len()), &in_team, &spares[0][1]);
        algo::run(&group, call, rules.over_network(call, ranks.len())).await
    }
}
