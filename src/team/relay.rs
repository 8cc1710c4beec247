//! How news gets round a team whose ranks are not all linked.
//!
//! A rank is linked with its host's ranks, with those that it has had data or questions for, and
//! with the few [that it watches](watched_by). Three rules make that as good as all:
//!
//! - Whoever learns that the team must stop sooner, or has a fault, tells all its links.
//! - A new link begins with what would have been told over it.
//! - When the next rank in the ring goes, the one after it is called, so the rest stay connected.
//!
//! A rank that has ended before it was linked has *vanished*: it may have died or have left in good
//! order, and those who were linked with it know which. But none leaves in good order before it is
//! linked with the rank before it, so to that one it has died.

use std::cell::{Cell, RefCell};
use std::iter::successors;

use super::Team;
use super::control::News;

/// A rank watches those whose distance is a power of this.
const STRIDE: usize = 4;

/// How many of the next ranks one that waits may call just to ask where they are.
const VIEW: usize = 32;

/// The ranks that `rank` calls as soon as its team has formed.
pub(crate) fn watched_by(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let ahead = successors(Some(1), |distance| Some(distance * STRIDE));
    let distances = ahead.take_while(move |&it| it < size - 1).chain((size > 1).then(|| size - 1));
    distances.map(move |distance| (rank + distance) % size)
}

#[derive(Default)]
pub(super) struct Relay {
    /// Whether two of the team's ranks may lack a link. The same on all.
    is_needed: Cell<bool>,
    /// The limit that was last passed on, and whether for a fault.
    told: Cell<Option<(u64, bool)>>,
    /// Ranks whose last words this one has heard, which it has yet to vouch for.
    witnessed: RefCell<Vec<usize>>,
}

impl Team {
    pub(super) fn begin_watching(&self) {
        let is_far = |peer: &super::Peer| peer.shm_peer().is_none() && !peer.is_in_process();
        self.relay.is_needed.set(self.others().any(|other| is_far(other.2)));
        watched_by(self.rank, self.size())
            .flat_map(|rank| self.peer(rank))
            .for_each(|it| it.connect());
    }

    /// Tells the ranks that are linked now. The others hear of it through them.
    pub(super) fn tell_linked(&self, news: &News) {
        let linked = self.others().filter(|other| other.2.is_connected());
        linked.for_each(|(rank, ..)| self.tell(rank, news.clone()));
    }

    /// Passes on what has changed in the team's health.
    pub(super) fn pass_on(&self) {
        let state = Some((self.health.limit(), self.health.has_fault()));
        if self.relay.is_needed.get()
            && !self.has_left()
            && self.relay.told.replace(state) != state
            && let Some(news) = self.health_news()
        {
            self.tell_linked(&news);
        }
    }

    /// Closes the ring behind a member that has gone.
    pub(super) fn mend_ring(&self) {
        if self.relay.is_needed.get() && !self.has_left() {
            let mut ring = (1..self.size()).map(|distance| (self.rank + distance) % self.size());
            let next = ring.find(|&rank| !self.members[rank].has_left.get());
            next.and_then(|rank| self.peer(rank)).inspect(|peer| peer.connect());
        }
    }

    /// Whether this rank asks `rank` where it is. If all asked all, one late rank would link a whole
    /// job up. Whoever waits for a rank's data is linked with it, so nothing goes unnoticed.
    pub(super) fn has_in_view(&self, rank: usize) -> bool {
        (rank + self.size() - self.rank) % self.size() <= VIEW
            || self.peer(rank).is_some_and(|peer| peer.is_connected() || peer.is_dialing())
    }

    /// Whether some rank may not have all the others in view.
    pub(super) fn exceeds_a_view(&self) -> bool {
        self.relay.is_needed.get() && self.size() > VIEW + 1
    }

    /// Whether this is the rank that can tell that `rank` has died if it vanishes.
    pub(super) fn precedes(&self, rank: usize) -> bool {
        (self.rank + 1) % self.size() == rank
    }

    /// Notes that all that a member said has been heard.
    pub(super) fn witness(&self, rank: usize) {
        if self.relay.is_needed.get() {
            self.relay.witnessed.borrow_mut().push(rank);
        }
    }

    /// Tells all which ranks have ended without taking part in the agreement. Those do not count
    /// against a majority, and a rank that was not linked with them cannot know.
    pub(super) fn vouch_for_the_absent(&self) {
        let mut ranks = self.relay.witnessed.take();
        ranks.retain(|&rank| !self.agreement.borrow().has_heard(rank));
        if !ranks.is_empty() {
            self.tell_all(&News::Absent(ranks));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::watched_by;

    #[test]
    fn a_rank_watches_both_sides_of_the_ring_and_few_others() {
        assert_eq!(watched_by(0, 1).count(), 0);
        assert!(watched_by(1, 2).eq([0]));
        assert!(watched_by(2, 5).eq([3, 1]));
        assert!(watched_by(60, 64).eq([61, 0, 12, 59]));
        assert_eq!(watched_by(7, 1 << 16).count(), 9);
    }
}
