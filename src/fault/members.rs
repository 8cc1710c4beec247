//! A team's members, and how this rank reaches them when not all pairs are connected.
//!
//! A rank has control channels to the ranks on its host, to those for which it has had data, and to a
//! few [`neighbours`]. It queries no others, or one late rank would make a whole job connect. In such
//! a *sparse* team, three rules make a failure reach everyone:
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
use std::collections::BTreeMap;
use std::iter::successors;
use std::sync::Arc;
use std::time::Duration;

use super::context::{Age, Context};
use super::interface::{Link, NewTeam, Output, PeerAction, Presence, TeamEvent, TeamView};
use super::message::{Message, TeamMessage};
use super::recorder::History;
use super::roster::Roster;
use super::table::RankSet;
use crate::bootstrap::PeerId;
use crate::error::{Loss, Rank};

/// The distances from a rank to its neighbours are the powers of this.
const STRIDE: usize = 4;

/// Past how many ranks that have left the ring is closed, except during an agreement. Each may still be
/// running, so the last rank to leave a team would otherwise connect with all.
const LONGEST_GAP: usize = 8;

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

/// The joiners that `rank` will be a neighbour of, or have as one, in a team of `size` in which they
/// are the ranks from `first_joiner` on.
pub(crate) fn adjacent_joiners(
    rank: usize,
    first_joiner: usize,
    size: usize,
) -> impl Iterator<Item = usize> {
    let is_neighbour = move |from, to| neighbours(from, size).any(|it| it == to);
    (first_joiner..size).filter(move |&it| is_neighbour(rank, it) || is_neighbour(it, rank))
}

pub(super) struct Members {
    pub team: u64,
    pub rank: usize,
    pub is_sparse: bool,
    pub roster: Arc<Roster>,
    /// The members, this rank among them, that are known to have left or been lost.
    pub gone: BTreeMap<usize, Presence>,
    /// The latest calls of the members that have reported any.
    pub histories: BTreeMap<usize, History>,
}

impl Members {
    pub fn new(&NewTeam { id, rank, is_sparse, ref roster, .. }: &NewTeam) -> Members {
        let (gone, histories) = Default::default();
        Members { team: id, rank, is_sparse, roster: roster.clone(), gone, histories }
    }

    pub fn is_present(&self, rank: usize) -> bool {
        !self.gone.contains_key(&rank)
    }

    /// How many other members are not known to have gone.
    pub fn others_present(&self) -> usize {
        self.roster.size() - self.gone.len() - usize::from(!self.has_left())
    }

    /// The last collective that the member has said that it has begun.
    pub fn position(&self, rank: usize) -> u64 {
        self.histories.get(&rank).map_or(0, History::position)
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
        self.members.roster.size()
    }

    pub fn id(&self, rank: usize) -> PeerId {
        self.members.roster.member(rank).0
    }

    pub fn name(&self, rank: usize) -> Rank {
        self.members.roster.member(rank).1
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

    /// The other ranks, from the next one round to the previous.
    pub fn ring(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank() + 1..self.size()).chain(0..self.rank())
    }

    /// The members that are linked with this rank, and have neither left nor been lost. A rank that
    /// waits for a peer's data is linked with that peer, so one that holds a call up is queried.
    pub fn present(&self) -> Vec<usize> {
        self.view.linked().into_iter().filter(|&rank| self.members.is_present(rank)).collect()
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

    /// The linked ranks that are not known to have begun collective `number`.
    pub fn stragglers(&self, number: u64) -> Vec<usize> {
        let behind =
            self.view.linked().into_iter().filter(|&it| self.members.position(it) < number);
        behind.filter(|&rank| !self.has_ended_unseen(rank)).collect()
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

    pub fn send_to_connected(&mut self, body: &TeamMessage) {
        for rank in self.view.linked() {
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

    /// Notes that a member has gone.
    pub fn remove(&mut self, rank: usize, presence: Presence) {
        self.members.gone.insert(rank, presence);
        self.emit(TeamEvent::Gone(rank, presence));
    }

    /// Dials the next rank in the ring that has not gone and is not among the `dead`.
    pub fn close_ring(&mut self, dead: &RankSet, is_agreeing: bool) {
        let mut left = 0;
        for rank in self.ring() {
            match self.members.gone.get(&rank) {
                Some(Presence::Left) if left == LONGEST_GAP && !is_agreeing => return,
                Some(presence) => left += usize::from(*presence == Presence::Left),
                None if dead.get(rank) => {}
                None => return self.dial(rank),
            }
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
    TeamMessage::Position { history: view.recorder().history(), is_query }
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
