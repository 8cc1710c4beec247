//! The backend that runs [hierarchical collectives](crate::coll::hier) over a team's hosts, and
//! over the sockets, NUMA nodes and caches of each host.
//!
//! A rank belongs to a chain of *subgroups*: the whole team, the ranks on its host, the ranks on its
//! socket, and so on. A call in one subgroup becomes calls between its parts, which use messages or
//! UCC, and calls in the next subgroup of the chain. For each of the latter the selector says
//! whether to divide again, or to run in shared memory on the subgroup's own control block.

use std::cell::OnceCell;

use futures::FutureExt;

use super::ucc::Ucc;
use crate::bootstrap::PeerInfo;
use crate::call::Call;
use crate::coll::hier::{DEPTH, IntraHost, Pools, TwoLevel};
use crate::coll::shm::{ControlBlock, RankBlock};
use crate::coll::{Backend, CollectiveContext, HostContext};
use crate::config::Config;
use crate::engine::outlined;
use crate::error::{Fallible, Fault};
use crate::group::Group;
use crate::pattern::Hosts;
use crate::select::{
    Division, HierarchyForm, Implementation, InterHost, Link, Topology, agreed_bytes,
    hierarchy_slice, select,
};

#[derive(Default)]
pub(crate) struct Hierarchy {
    /// From the whole team inwards. They are worked out when first needed.
    subgroups: OnceCell<Vec<Subgroup>>,
    /// The UCC teams of the leader groups that this rank is in.
    ucc: Ucc,
}

struct Subgroup {
    /// Its members, as ranks of the team.
    ranks: Vec<usize>,
    /// This rank's index in `ranks`.
    rank: usize,
    /// How it divides into smaller subgroups. `None` for the innermost.
    parts: Option<Hosts>,
    /// Made by the first call that needs it. The whole team never has one here.
    control_block: OnceCell<ControlBlock>,
}

impl Hierarchy {
    /// How the whole team divides.
    pub(super) fn division(&self, group: &Group) -> Option<Division> {
        self.subgroups(group)[0].parts.as_ref().map(Division::from)
    }

    pub(super) fn control_blocks(&self) -> impl Iterator<Item = &ControlBlock> {
        self.subgroups.get().into_iter().flatten().filter_map(|it| it.control_block.get())
    }

    fn subgroups(&self, group: &Group) -> &[Subgroup] {
        self.subgroups.get_or_init(|| group.with_infos(|infos| find_subgroups(group, infos)))
    }
}

impl<'a> Backend<HostContext<'a>> for Hierarchy {
    async fn run(&self, context: &HostContext<'a>, call: &Call, how: Implementation) -> Fallible {
        let Implementation::Hierarchy(form, inter_host) = how else { unreachable!() };
        let subgroups = self.subgroups(context.group);
        let pools = &Vec::from_iter(subgroups.iter().map(|_| Default::default()));
        let ucc = (inter_host == InterHost::Ucc).then_some(&self.ucc);
        // The future is large, and would otherwise be part of every call's.
        Box::pin(Level { context, subgroups, pools, ucc: None }.divide(call, form, ucc)).await
    }

    fn abort(&self) {
        self.control_blocks().for_each(ControlBlock::revoke_buffers);
    }

    async fn leave(&self, group: &Group) {
        self.ucc.leave(group).await;
    }

    fn retire(&self) {
        self.control_blocks().for_each(ControlBlock::retire);
    }
}

fn find_subgroups(group: &Group, infos: &[&PeerInfo]) -> Vec<Subgroup> {
    let mut next = Some((Vec::from_iter(0..group.size()), group.rank));
    let mut subgroups = Vec::new();
    while let Some((ranks, rank)) = next {
        let members = Vec::from_iter(ranks.iter().map(|&rank| infos[rank]));
        let parts = outermost_division(&members, &group.local.config);
        next = parts.as_ref().map(|parts| {
            let (part, position) = parts.place(rank);
            (parts.members(part).iter().map(|&member| ranks[member]).collect(), position)
        });
        subgroups.push(Subgroup { ranks, rank, parts, control_block: OnceCell::new() });
    }
    subgroups
}

/// The first of hosts, sockets, NUMA nodes and caches that separates some of these ranks. `None`
/// if there is none, or if it leaves every rank alone.
fn outermost_division(infos: &[&PeerInfo], config: &Config) -> Option<Hosts> {
    let hosts = infos.iter().map(|info| info.shm_domain(config));
    let hosts = Hosts::new(hosts.collect::<Option<Vec<_>>>()?);
    // A level counts only if every rank is bound to one domain of that level.
    let domains = (0..infos[0].domains.len()).filter_map(|level| {
        let names = infos.iter().map(|info| info.domains.get(level)?.as_ref());
        names.collect::<Option<Vec<_>>>().map(Hosts::new)
    });
    let outermost = [hosts].into_iter().chain(domains).find(|parts| parts.count() > 1);
    outermost.filter(|parts| parts.count() < infos.len())
}

/// A running call's view of one subgroup. The slices begin with that subgroup's entries.
#[derive(Clone, Copy)]
struct Level<'a> {
    context: &'a HostContext<'a>,
    subgroups: &'a [Subgroup],
    pools: &'a [Pools],
    /// Present if UCC runs the collectives between this subgroup and its siblings.
    ucc: Option<&'a Ucc>,
}

impl<'a> Level<'a> {
    async fn divide(self, call: &Call, form: HierarchyForm, ucc: Option<&'a Ucc>) -> Fallible {
        let Level { context, subgroups, pools, .. } = self;
        let Subgroup { ranks, rank, parts, .. } = &subgroups[0];
        // Only a network has delays to hide. UCC runs one collective at a time.
        let are_hosts = ranks.len() == context.size() && !context.group.shares_memory();
        let link = if are_hosts { context.group.link() } else { Link::LOOPBACK };
        let depth = if are_hosts && ucc.is_none() { DEPTH } else { 1 };
        let hosts = parts.as_ref().expect("the selector divides only what has parts");
        let two_level = TwoLevel {
            context,
            intra_host: Level { context, subgroups: &subgroups[1..], pools: &pools[1..], ucc },
            ranks,
            rank: *rank,
            hosts,
            rules: &context.group.local.config.algorithms,
            link,
            call,
            is_mean: context.is_mean(),
            slice: hierarchy_slice(link, agreed_bytes(call, ranks.len()), hosts.sizes().1),
            depth,
            pools: &pools[0],
        };
        outlined(two_level.run(form)).await
    }

    /// The subgroup's ranks send each other the offsets of their rank blocks.
    async fn set_up_control_block(self) -> Fallible<&'a ControlBlock> {
        let (context, subgroup) = (self.context, &self.subgroups[0]);
        let rank_block = RankBlock::new(&context.group.local, subgroup.ranks.len())?;
        let mine = context.memory.scratch_from(&rank_block.offset().to_ne_bytes())?;
        let theirs = context.scratch(mine.len)?;
        let others = subgroup.ranks.iter().filter(|&&rank| rank != context.rank());
        let sends: Vec<_> = others.map(|&rank| context.send(rank, mine)).collect();
        let mut members = Vec::new();
        for &rank in &subgroup.ranks {
            let mut offset = rank_block.offset();
            if rank != context.rank() {
                context.recv(rank, theirs).await?;
                context.memory.read_into(theirs, bytemuck::bytes_of_mut(&mut offset));
            }
            members.push((rank, offset));
        }
        for send in sends {
            send.await?;
        }
        let mapped = ControlBlock::new(context.group, rank_block, &members)
            .map_err(|error| Fault::system("map the host's memory", error))?;
        Ok(subgroup.control_block.get_or_init(|| mapped))
    }
}

impl IntraHost for Level<'_> {
    async fn run(&self, call: &Call) -> Fallible {
        let (context, subgroup) = (self.context, &self.subgroups[0]);
        let (size, division) = (subgroup.ranks.len(), subgroup.parts.as_ref().map(Division::from));
        let topology = Topology {
            size,
            shares_memory: true,
            division,
            is_subgroup: true,
            ..Topology::default()
        };
        let rules = &context.group.local.config.algorithms;
        let chosen = select(rules, &context.query(call, size), &topology);
        if let Implementation::Hierarchy(form, _) = chosen {
            return self.divide(call, form, None).boxed_local().await;
        }
        let control_block = match subgroup.control_block.get() {
            Some(control_block) => control_block,
            None => Box::pin(self.set_up_control_block()).await?,
        };
        outlined(context.on(control_block).run(call)).await
    }

    async fn offload(
        &self,
        position: usize,
        leaders: &impl CollectiveContext,
        call: &Call,
    ) -> Fallible<bool> {
        let Some(ucc) = self.ucc else { return Ok(false) };
        Box::pin(ucc.run_among(self.context, position, leaders, call)).await
    }
}
