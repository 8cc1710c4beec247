//! A team's members, and how this rank reaches them when not all pairs are connected.
//!
//! A rank has control channels to the ranks on its host, to those for which it has had data or
//! queries, and to a few [`neighbours`]. In such a *sparse* team, three rules make a failure reach
//! everyone:
//!
//! - A rank that learns of a lower limit, or of a first fault, gossips it over all its channels.
//! - A new channel begins with what would have been sent over it.
//! - When the next rank in the ring goes, the one after it is dialed, so the rest stay connected.
//!
//! If a peer's process ends before its channel to this rank is ready, the peer has ended *unseen*:
//! this rank cannot tell a death from an orderly exit, and leaves that to the ranks that were
//! connected. There is always one that can tell. A rank never leaves in good order before it is
//! connected with its predecessor in the ring, so to the predecessor an unseen end is a death.

use std::cell::LazyCell;
use std::iter::successors;
use std::time::Duration;

use super::context::{Age, Context};
use super::interface::{Link, NewTeam, Output, PeerAction, Presence, TeamEvent, TeamView};
use super::message::{Message, TeamMessage};
use super::recorder::History;
use crate::bootstrap::PeerId;
use crate::error::Loss;
use crate::error::Rank;

/// The distances from a rank to its neighbours are the powers of this.
const STRIDE: usize = 4;

/// How many of the next ranks a waiting rank may dial just to query them.
const QUERY_RANGE: usize = 32;

/// About how many queries a whole team sends when it has just begun to wait.
const FIRST_QUERIES: usize = 128;

/// Queries are sent at doubling intervals, up to this.
pub(super) const QUERY_PERIOD: Duration = Duration::from_secs(1);

/// The ranks that `rank` dials as soon as its team has formed.
pub(crate) fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let ahead = successors(Some(1), |distance| Some(distance * STRIDE));
    let distances = ahead.take_while(move |&it| it < size - 1).chain((size > 1).then(|| size - 1));
    distances.map(move |distance| (rank + distance) % size)
}

pub(super) struct Member {
    pub id: PeerId,
    pub name: Rank,
    pub presence: Presence,
    /// The member's latest calls, as it last reported them.
    pub history: History,
}

pub(super) struct Members {
    pub team: u64,
    pub rank: usize,
    pub is_sparse: bool,
    pub all: Vec<Member>,
}

impl Members {
    pub fn new(team: &NewTeam) -> Members {
        let (presence, history) = (Presence::Present, History::default);
        let all = team.members.iter().map(|&(id, name)| Member {
            id,
            name,
            presence,
            history: history(),
        });
        Members { team: team.id, rank: team.rank, is_sparse: team.is_sparse, all: all.collect() }
    }

    pub fn rank_of(&self, peer: PeerId) -> Option<usize> {
        self.all.iter().position(|member| member.id == peer)
    }

    pub fn is_present(&self, rank: usize) -> bool {
        self.all[rank].presence == Presence::Present
    }

    pub fn has_left(&self) -> bool {
        !self.is_present(self.rank)
    }
}

/// What the protocols of one team work with during one input.
pub(super) struct Scope<'a> {
    pub members: &'a mut Members,
    pub cx: &'a mut Context,
    pub view: &'a dyn TeamView,
}

impl Scope<'_> {
    pub fn rank(&self) -> usize {
        self.members.rank
    }

    pub fn size(&self) -> usize {
        self.members.all.len()
    }

    pub fn id(&self, rank: usize) -> PeerId {
        self.members.all[rank].id
    }

    pub fn name(&self, rank: usize) -> Rank {
        self.members.all[rank].name
    }

    pub fn own_name(&self) -> Rank {
        self.name(self.rank())
    }

    pub fn job_ranks(&self, ranks: &[usize]) -> Vec<usize> {
        ranks.iter().map(|&rank| self.name(rank).in_job).collect()
    }

    pub fn completed(&self) -> u64 {
        self.view.recorder().completed
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank();
        (0..self.size()).filter(move |&rank| rank != own)
    }

    /// The other ranks that have neither left nor been lost.
    pub fn present(&self) -> Vec<usize> {
        self.others().filter(|&rank| self.members.is_present(rank)).collect()
    }

    pub fn is_connected(&self, rank: usize) -> bool {
        self.view.link(rank) >= Link::Open
    }

    pub fn is_silent(&self, rank: usize) -> bool {
        self.cx.silence_of(self.id(rank)) > self.cx.timeout
    }

    pub fn has_ended_unseen(&self, rank: usize) -> bool {
        self.cx.losses.get(&self.id(rank)).is_some_and(|(loss, _)| *loss != Loss::Silent)
            && self.view.link(rank) != Link::Ready
    }

    /// Whether this rank queries `rank` when it waits. If all queried all, one late rank would make
    /// a whole job connect. A rank that waits for a peer's data is connected with that peer, so
    /// every rank that holds up a collective is in the range of some other.
    pub fn is_in_range(&self, rank: usize) -> bool {
        (rank + self.size() - self.rank()) % self.size() <= QUERY_RANGE
            || self.view.link(rank) != Link::Unused
    }

    /// Whether some rank may not have all the others in its range.
    pub fn exceeds_range(&self) -> bool {
        self.members.is_sparse && self.size() > QUERY_RANGE + 1
    }

    /// The ranks in range that are not known to have begun collective `number`.
    pub fn stragglers(&self, number: u64) -> Vec<usize> {
        let behind = self.others().filter(|&it| self.members.all[it].history.position() < number);
        behind.filter(|&rank| !self.has_ended_unseen(rank) && self.is_in_range(rank)).collect()
    }

    pub fn emit(&mut self, event: TeamEvent) {
        self.cx.emit(Output::Team(self.members.team, event));
    }

    pub fn wrap(&self, body: TeamMessage) -> Message {
        Message::Team { team: self.members.team, from: self.rank(), body }
    }

    pub fn send(&mut self, rank: usize, body: TeamMessage) {
        self.cx.send(self.id(rank), self.wrap(body));
    }

    pub fn send_to_all(&mut self, body: &TeamMessage) {
        self.others().for_each(|rank| self.send(rank, body.clone()));
    }

    pub fn send_to_connected(&mut self, body: &TeamMessage) {
        for rank in self.others() {
            if self.is_connected(rank) {
                self.send(rank, body.clone());
            }
        }
    }

    pub fn dial(&mut self, rank: usize) {
        if self.cx.can_reach(self.id(rank)) && self.view.link(rank) == Link::Unused {
            self.cx.act(self.id(rank), PeerAction::Dial);
        }
    }

    /// Notes that a member has gone, and closes the ring behind it.
    pub fn remove(&mut self, rank: usize, presence: Presence) {
        self.members.all[rank].presence = presence;
        self.emit(TeamEvent::Gone(rank, presence));
        if self.members.is_sparse && !self.members.has_left() {
            let mut ring = (self.rank() + 1..self.size()).chain(0..self.rank());
            ring.find(|&it| self.members.is_present(it)).into_iter().for_each(|it| self.dial(it));
        }
    }

    /// Queries the next few of `ranks` if it is time, and more of them as the wait goes on. If all
    /// queried all at once, the queries of a large team on few cores would be what keeps it waiting.
    pub fn query_some(&mut self, age: Age, ranks: &[usize]) {
        if !age.before.is_zero() && age.has_doubled(self.cx.tick)
            || age.has_lasted_another(QUERY_PERIOD)
        {
            let count = (FIRST_QUERIES / self.size())
                .max(age.now.div_duration_f32(self.cx.tick) as usize / 2);
            let own = self.rank();
            let (after, before) =
                (ranks.iter().filter(|&&it| it > own), ranks.iter().filter(|&&it| it < own));
            self.query(after.chain(before).copied().take(count.max(2)));
        }
    }

    /// Asks the ranks for their positions, except those that have yet to answer an earlier query.
    pub fn query(&mut self, ranks: impl IntoIterator<Item = usize>) {
        let view = self.view;
        let query = LazyCell::new(|| position(view, true));
        for rank in ranks {
            let peer = self.id(rank);
            if self.cx.can_reach(peer) && !self.cx.queried_at.contains_key(&peer) {
                self.cx.queried_at.insert(peer, self.cx.now);
                self.send(rank, (*query).clone());
            }
        }
    }
}

pub(super) fn position(view: &dyn TeamView, is_query: bool) -> TeamMessage {
    let recorder = view.recorder();
    TeamMessage::Position { history: recorder.history(), completed: recorder.completed, is_query }
}

#[cfg(test)]
mod tests {
    use super::neighbours;

    #[test]
    fn a_ranks_neighbours_are_both_sides_of_the_ring_and_few_others() {
        assert_eq!(neighbours(0, 1).count(), 0);
        assert!(neighbours(1, 2).eq([0]));
        assert!(neighbours(2, 5).eq([3, 1]));
        assert!(neighbours(60, 64).eq([61, 0, 12, 59]));
        assert_eq!(neighbours(7, 1 << 16).count(), 9);
    }
}
