//! A team that spans hosts, as the [two-level collectives](crate::hier) see it.

use std::cell::OnceCell;
use std::rc::Rc;

use super::{Operation, Team};
use crate::algo::Rails;
use crate::call::Call;
use crate::error::{Fallible, Fault};
use crate::hier::{Levels, Spare, Within};
use crate::pattern::Hosts;
use crate::reduce::Reducer;
use crate::shm::{Board, Meeting, Seat};
use crate::transport::Transport;

/// It must fit the one round of a gatherv on a board.
const SLICE: usize = 512 << 10;

#[derive(Default)]
pub(super) struct Spread {
    /// `None` unless there are several hosts, and some ranks share memory.
    hosts: OnceCell<Option<Hosts>>,
    /// For this host's ranks. Made by the first call that needs it.
    board: OnceCell<(Board, Rc<Seat>)>,
}

impl Spread {
    pub fn board(&self) -> Option<&Board> {
        self.board.get().map(|(board, _)| board)
    }

    /// Lets the memory go when this is dropped. All peers must have left.
    pub fn retire(&self) {
        if let Some((board, seat)) = self.board.get() {
            board.retire();
            seat.retire();
        }
    }
}

impl Team {
    fn hosts(&self) -> Option<&Hosts> {
        let find = || {
            let own = self.world.card.borrow();
            let card = |rank| self.peer(rank).map_or(&*own, |peer| &peer.card);
            let names = (0..self.size()).map(|rank| card(rank).neighbourhood(&self.world.config));
            let hosts = Hosts::new(names.collect::<Option<Vec<_>>>()?);
            (2..self.size()).contains(&hosts.count()).then_some(hosts)
        };
        self.spread.hosts.get_or_init(find).as_ref()
    }
}

impl Operation<'_> {
    /// How to run a call of `bytes` on two levels, if it should be.
    #[inline]
    pub(super) fn rails_for(&self, call: &Call, bytes: usize) -> Option<Rails> {
        let (smallest, largest) = self.team.hosts()?.sizes();
        // The hosts' means would be taken as equals.
        let needs_weights = smallest != largest && self.reducer.is_some_and(Reducer::is_mean);
        let rules = &self.team.world.config.algorithms;
        rules
            .choose_rails(call.collective, bytes, self.size())
            .filter(|_| !call.folds_once && !needs_weights)
    }

    pub(super) async fn run_on_levels(&self, call: &Call, rails: Rails) -> Fallible {
        let hosts = self.team.hosts().expect("there are rails");
        let board = match self.team.spread.board() {
            Some(board) => board,
            None => self.set_up_board(hosts).await?,
        };
        let Operation { memory, reducer, fingerprint, .. } = *self;
        let within = Meeting { board, memory: &**memory, reducer, fingerprint };
        let (rules, spare) = (&self.team.world.config.algorithms, Spare::default());
        Levels { transport: self, within, hosts, rules, call, slice: SLICE, spare }.run(rails).await
    }

    /// This host's ranks tell each other where their seats are.
    async fn set_up_board(&self, hosts: &Hosts) -> Fallible<&Board> {
        let (host, position) = hosts.place(self.rank());
        let seat = self.team.world.new_seat(hosts.members(host).len())?;
        let mine = self.memory.scratch_from(&seat.offset().to_ne_bytes())?;
        let theirs = self.memory.scratch(mine.len)?;
        let others = hosts.members(host).iter().filter(|&&rank| rank != self.rank());
        let sends: Vec<_> = others.map(|&rank| self.send(rank, mine)).collect();
        let mut places = Vec::new();
        for &rank in hosts.members(host) {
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
        let board = Board::new(seat.clone(), position, &places);
        let board = board.map_err(|error| Fault::system("map the host's memory", error))?;
        Ok(&self.team.spread.board.get_or_init(|| (board, seat)).0)
    }
}

impl Within for Meeting<'_, crate::buffer::Memory> {
    async fn run(&self, call: &Call) -> Fallible {
        Meeting::run(*self, call).await
    }
}
