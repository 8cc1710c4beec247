//! A team's hosts, and their sockets, NUMA nodes and caches, as the [levels](crate::hier) see them.

use std::cell::OnceCell;
use std::rc::Rc;

use futures::FutureExt;

use super::{Operation, Team};
use crate::algo::{self, Level, Rails};
use crate::bootstrap::Card;
use crate::call::Call;
use crate::error::{Fallible, Fault};
use crate::hier::{Levels, Spare, Within};
use crate::pattern::Hosts;
use crate::reduce::Reducer;
use crate::shm::{Board, Meeting, Seat};
use crate::transport::Transport;

/// It must fit the one round of a gatherv on a board.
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
    board: OnceCell<(Board, Rc<Seat>)>,
}

impl Spread {
    /// Lets the memory go when this is dropped. All peers must have left.
    pub fn retire(&self) {
        for (board, seat) in self.0.get().into_iter().flatten().filter_map(|it| it.board.get()) {
            board.retire();
            seat.retire();
        }
    }
}

impl Team {
    /// The team's own board and those of its tiers, each with its ranks.
    pub(super) fn boards(&self) -> impl Iterator<Item = (&[usize], &Board)> {
        self.tiers().iter().enumerate().filter_map(|(depth, tier)| {
            let board =
                if depth == 0 { self.board.get() } else { tier.board.get().map(|it| &it.0) };
            Some((&tier.ranks[..], board?))
        })
    }

    #[inline]
    fn tiers(&self) -> &[Tier] {
        self.spread.0.get_or_init(|| self.find_tiers())
    }

    fn find_tiers(&self) -> Vec<Tier> {
        let own = self.world.card.borrow();
        let (mut ranks, mut rank) = (Vec::from_iter(0..self.size()), self.rank);
        let mut tiers = Vec::new();
        loop {
            let cards = ranks.iter().map(|&rank| self.peer(rank).map_or(&*own, |it| &it.card));
            let parts = self.divide(&Vec::from_iter(cards));
            let inner = parts.as_ref().map(|parts| {
                let (part, position) = parts.place(rank);
                (parts.members(part).iter().map(|&member| ranks[member]).collect(), position)
            });
            tiers.push(Tier { ranks, rank, parts, board: OnceCell::new() });
            let Some(inner) = inner else { return tiers };
            (ranks, rank) = inner;
        }
    }

    /// The outermost division of these ranks, unless it leaves each alone.
    fn divide(&self, cards: &[&Card]) -> Option<Hosts> {
        let hosts = cards.iter().map(|card| card.neighbourhood(&self.world.config));
        let hosts = Hosts::new(hosts.collect::<Option<Vec<_>>>()?);
        // A level counts only if every rank is bound to one domain of it.
        let domains = (0..cards[0].domains.len()).filter_map(|level| {
            let names = cards.iter().map(|card| card.domains.get(level)?.as_ref());
            names.collect::<Option<Vec<_>>>().map(Hosts::new)
        });
        let outermost = [hosts].into_iter().chain(domains).find(|parts| parts.count() > 1);
        outermost.filter(|parts| parts.count() < cards.len())
    }
}

impl Operation<'_> {
    /// How to run a call of `bytes` on two levels in the tier at `depth`, if it should be.
    #[inline]
    pub(super) fn rails_for(&self, depth: usize, call: &Call, bytes: usize) -> Option<Rails> {
        let Tier { ranks, parts, .. } = &self.team.tiers()[depth];
        let parts = parts.as_ref()?;
        let level = match depth == 0 && self.team.board.get().is_none() {
            true => Level::Hosts { count: parts.count(), smallest: parts.sizes().0 },
            false => Level::Domains { smallest: parts.sizes().0, is_whole_team: depth == 0 },
        };
        let is_unwieldy = self.is_mean() && !parts.is_even() && parts.count() > WEIGHED_HOSTS;
        let rules = &self.team.world.config.algorithms;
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

    /// A tier's ranks tell each other where their seats are.
    async fn set_up_board<'t>(&self, tier: &'t Tier) -> Fallible<&'t Board> {
        let seat = self.team.world.new_seat(tier.ranks.len())?;
        let mine = self.memory.scratch_from(&seat.offset().to_ne_bytes())?;
        let theirs = self.memory.scratch(mine.len)?;
        let others = tier.ranks.iter().filter(|&&rank| rank != self.rank());
        let sends: Vec<_> = others.map(|&rank| self.send(rank, mine)).collect();
        let mut places = Vec::new();
        for &rank in &tier.ranks {
            let Some(peer) = self.team.peer(rank) else {
                places.push((None, seat.offset()));
                continue;
            };
            self.recv(rank, theirs).await?;
            places.push((
                peer.neighbour().cloned(),
                bytemuck::pod_read_unaligned(&self.memory.read(theirs)),
            ));
        }
        for send in sends {
            send.await?;
        }
        let board = Board::new(seat.clone(), tier.rank, &places);
        let board = board.map_err(|error| Fault::system("map the host's memory", error))?;
        Ok(&tier.board.get_or_init(|| (board, seat)).0)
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
            transport: operation,
            within: Nest { depth: depth + 1, ..self },
            ranks,
            rank: *rank,
            hosts: parts.as_ref().expect("there are rails"),
            rules: &operation.team.world.config.algorithms,
            call,
            is_mean: operation.is_mean(),
            slice: SLICE,
            spares: &spares[depth],
        };
        levels.run(rails).await
    }
}

impl Within for Nest<'_> {
    async fn offload(&self, rail: usize, group: &impl Transport, call: &Call) -> Fallible<bool> {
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
        let board = match tier.board.get() {
            Some((board, _)) => board,
            None => Box::pin(operation.set_up_board(tier)).await?,
        };
        let Operation { memory, reducer, fingerprint, .. } = *operation;
        Meeting { board, memory: &**memory, reducer, fingerprint }.run(call).await
    }
}
