//! A team's hosts, and their sockets, NUMA nodes and caches, as the [levels](crate::coll::hier) see them.

use std::cell::OnceCell;
use std::rc::Rc;

use futures::FutureExt;

use super::{Operation, Team};
use crate::bootstrap::PeerInfo;
use crate::call::Call;
use crate::coll::CollectiveContext;
use crate::coll::algo::{self, Level, Rails};
use crate::coll::hier::{Levels, Spare, Within};
use crate::coll::shm::{ControlBlock, RankBlock, ShmCollective};
use crate::error::{Fallible, Fault};
use crate::pattern::Hosts;
use crate::reduce::Reducer;

/// It must fit the one round of a gatherv on a control block.
const SLICE: usize = 256 << 10;

/// A mean over hosts of different sizes has each talk to every other, which suits only so many.
const WEIGHED_HOSTS: usize = 64;

/// The tiers that this rank is in, from the whole team inwards. Found at the first need.
#[derive(Default)]
pub(super) struct Spread(OnceCell<Vec<Tier>>);

/// The team, or the ranks that share this one's host or a part of it.
struct Tier {
    ranks: Vec<usize>,
    /// This rank's index in `ranks`.
    rank: usize,
    /// How it divides into tiers. `None` for the innermost.
    parts: Option<Hosts>,
    /// Made by the first call that needs it. The whole team has its own, or none.
    control_block: OnceCell<(ControlBlock, Rc<RankBlock>)>,
}

impl Spread {
    /// Lets the memory go when this is dropped. All peers must have left.
    pub fn retire(&self) {
        for (control_block, rank_block) in
            self.0.get().into_iter().flatten().filter_map(|it| it.control_block.get())
        {
            control_block.retire();
            rank_block.retire();
        }
    }
}

impl Team {
    /// The team's own control block and those of its tiers, each with its ranks.
    pub(super) fn control_blocks(&self) -> impl Iterator<Item = (&[usize], &ControlBlock)> {
        self.tiers().iter().enumerate().filter_map(|(depth, tier)| {
            let control_block = if depth == 0 {
                self.control_block.get()
            } else {
                tier.control_block.get().map(|it| &it.0)
            };
            Some((&tier.ranks[..], control_block?))
        })
    }

    #[inline]
    fn tiers(&self) -> &[Tier] {
        self.spread.0.get_or_init(|| self.find_tiers())
    }

    fn find_tiers(&self) -> Vec<Tier> {
        let own = self.context.info.borrow();
        let (mut ranks, mut rank) = (Vec::from_iter(0..self.size()), self.rank);
        let mut tiers = Vec::new();
        loop {
            let infos = ranks.iter().map(|&rank| self.peer(rank).map_or(&*own, |it| &it.info));
            let parts = self.divide(&Vec::from_iter(infos));
            let inner = parts.as_ref().map(|parts| {
                let (part, position) = parts.place(rank);
                (parts.members(part).iter().map(|&member| ranks[member]).collect(), position)
            });
            tiers.push(Tier { ranks, rank, parts, control_block: OnceCell::new() });
            let Some(inner) = inner else { return tiers };
            (ranks, rank) = inner;
        }
    }

    /// The outermost division of these ranks, unless it leaves each alone.
    fn divide(&self, infos: &[&PeerInfo]) -> Option<Hosts> {
        let hosts = infos.iter().map(|info| info.shm_domain(&self.context.config));
        let hosts = Hosts::new(hosts.collect::<Option<Vec<_>>>()?);
        // A level counts only if every rank is bound to one domain of it.
        let domains = (0..infos[0].domains.len()).filter_map(|level| {
            let names = infos.iter().map(|info| info.domains.get(level)?.as_ref());
            names.collect::<Option<Vec<_>>>().map(Hosts::new)
        });
        let outermost = [hosts].into_iter().chain(domains).find(|parts| parts.count() > 1);
        outermost.filter(|parts| parts.count() < infos.len())
    }
}

impl Operation<'_> {
    /// How to run a call of `bytes` on two levels in the tier at `depth`, if it should be.
    #[inline]
    pub(super) fn rails_for(&self, depth: usize, call: &Call, bytes: usize) -> Option<Rails> {
        let Tier { ranks, parts, .. } = &self.team.tiers()[depth];
        let parts = parts.as_ref()?;
        let level = match depth == 0 && self.team.control_block.get().is_none() {
            true => Level::Hosts { count: parts.count(), smallest: parts.sizes().0 },
            false => Level::Domains { smallest: parts.sizes().0, is_whole_team: depth == 0 },
        };
        let is_unwieldy = self.is_mean() && !parts.is_even() && parts.count() > WEIGHED_HOSTS;
        let rules = &self.team.context.config.algorithms;
        let rails = rules.choose_rails(call.collective, bytes, ranks.len(), level);
        rails.filter(|_| !call.folds_once && !is_unwieldy)
    }

    pub(super) async fn run_on_levels(&self, call: &Call, rails: Rails) -> Fallible {
        // The spread form has no rail to give to UCC.
        let is_for_ucc = || self.is_for_ucc(call, call.input.whole.len);
        let rails = if rails == Rails::Spread && is_for_ucc() { Rails::Leader } else { rails };
        let spares: Vec<_> = self.team.tiers().iter().map(|_| Default::default()).collect();
        let is_for_ucc = self.is_for_ucc(call, algo::agreed_bytes(call, self.size()));
        Nest { operation: self, depth: 0, spares: &spares, is_for_ucc }.divide(call, rails).await
    }

    fn is_mean(&self) -> bool {
        self.reducer.is_some_and(Reducer::is_mean)
    }

    /// A tier's ranks tell each other where their rank blocks are.
    async fn set_up_control_block<'t>(&self, tier: &'t Tier) -> Fallible<&'t ControlBlock> {
        let rank_block = self.team.context.new_rank_block(tier.ranks.len())?;
        let mine = self.memory.scratch_from(&rank_block.offset().to_ne_bytes())?;
        let theirs = self.memory.scratch(mine.len)?;
        let others = tier.ranks.iter().filter(|&&rank| rank != self.rank());
        let sends: Vec<_> = others.map(|&rank| self.send(rank, mine)).collect();
        let mut places = Vec::new();
        for &rank in &tier.ranks {
            let Some(peer) = self.team.peer(rank) else {
                places.push((None, rank_block.offset()));
                continue;
            };
            self.recv(rank, theirs).await?;
            places.push((
                peer.shm_peer().cloned(),
                bytemuck::pod_read_unaligned(&self.memory.read(theirs)),
            ));
        }
        for send in sends {
            send.await?;
        }
        let control_block = ControlBlock::new(rank_block.clone(), tier.rank, &places);
        let control_block =
            control_block.map_err(|error| Fault::system("map the host's memory", error))?;
        Ok(&tier.control_block.get_or_init(|| (control_block, rank_block)).0)
    }
}

/// An operation in one of the tiers.
#[derive(Clone, Copy)]
struct Nest<'a> {
    operation: &'a Operation<'a>,
    depth: usize,
    /// For each tier.
    spares: &'a [[Spare; 2]],
    /// Whether the rules give the call to UCC, which then works between hosts.
    is_for_ucc: bool,
}

impl Nest<'_> {
    async fn divide(self, call: &Call, rails: Rails) -> Fallible {
        let Nest { operation, depth, spares, .. } = self;
        let Tier { ranks, rank, parts, .. } = &operation.team.tiers()[depth];
        let levels = Levels {
            context: operation,
            within: Nest { depth: depth + 1, ..self },
            ranks,
            rank: *rank,
            hosts: parts.as_ref().expect("there are rails"),
            rules: &operation.team.context.config.algorithms,
            call,
            is_mean: operation.is_mean(),
            slice: SLICE,
            spares: &spares[depth],
        };
        levels.run(rails).await
    }
}

impl Within for Nest<'_> {
    async fn offload(
        &self,
        rail: usize,
        group: &impl CollectiveContext,
        call: &Call,
    ) -> Fallible<bool> {
        match self.is_for_ucc && self.depth == 1 {
            true => Box::pin(self.operation.offload(Some(rail), group, call)).await,
            false => Ok(false),
        }
    }

    async fn run(&self, call: &Call) -> Fallible {
        let (operation, tier) = (self.operation, &self.operation.team.tiers()[self.depth]);
        let bytes = algo::agreed_bytes(call, tier.ranks.len());
        if let Some(rails) = operation.rails_for(self.depth, call, bytes) {
            return self.divide(call, rails).boxed_local().await;
        }
        let control_block = match tier.control_block.get() {
            Some((control_block, _)) => control_block,
            None => Box::pin(operation.set_up_control_block(tier)).await?,
        };
        let Operation { memory, reducer, fingerprint, .. } = *operation;
        ShmCollective { control_block, memory: &**memory, reducer, fingerprint }.run(call).await
    }
}
