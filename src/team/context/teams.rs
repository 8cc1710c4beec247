//! A rank's teams, from when they form until they are removed.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::RankContext;
use crate::bootstrap::{MemberList, PeerInfo};
use crate::coll::Backends;
use crate::coll::shm::RankBlock;
use crate::error::{Error, Result};
use crate::fault::{Layer, Origin, TeamView, View};
use crate::gpu::TeamGpu;
use crate::group::{Group, Owner};
use crate::p2p::Messages;
use crate::team::Team;
use crate::transport::Peer;

/// A rank's teams, by the key that a `Comm` holds and by id. This includes teams that the rank has
/// left, as long as connected members may still read their control blocks.
#[derive(Default)]
pub(super) struct TeamTable {
    teams: Slab<Rc<Team>>,
    keys: FxHashMap<u64, usize>,
}

impl View for TeamTable {
    fn team(&self, id: u64) -> &dyn TeamView {
        &*self.teams[self.keys[&id]]
    }
}

/// Held from when peers may know of a new team until this rank has formed it, or has failed to.
pub(crate) struct Forming(Rc<RankContext>);

impl Drop for Forming {
    fn drop(&mut self) {
        self.0.machine.borrow_mut().end_forming();
        self.0.forget_lost_peers();
    }
}

impl RankContext {
    pub fn begin_forming(self: &Rc<Self>) -> Forming {
        self.machine.borrow_mut().begin_forming();
        Forming(self.clone())
    }

    /// Forms the team for which this rank was started. Returns its key.
    pub fn form_first(self: &Rc<Self>, list: &MemberList) -> Result<usize> {
        let _first = Forming(self.clone());
        self.form_announced(list.team, self.members_of(&list.infos)?, Origin::First)
    }

    /// Each rank's peer, or `None` for this rank.
    pub fn members_of(&self, infos: &[PeerInfo]) -> Result<Vec<Option<Rc<Peer>>>> {
        let own = self.local.info.borrow().identity;
        let peer = |id| {
            self.local.peers.get(id).ok_or_else(|| Error::system("connecting", "a rank is missing"))
        };
        infos
            .iter()
            .map(|info| (info.identity != own).then(|| peer(info.identity)).transpose())
            .collect()
    }

    /// Forms a team without a collective in a parent. If the members share memory, they send each
    /// other the offsets of their rank blocks as control messages. Returns the team's key.
    pub fn form_announced(
        self: &Rc<Self>,
        id: u64,
        members: Vec<Option<Rc<Peer>>>,
        origin: Origin,
    ) -> Result<usize> {
        self.local.executor.pace.set(self.pace());
        let shares_memory = self.are_all_shm_peers(&members);
        let rank_block =
            shares_memory.then(|| RankBlock::new(&self.local, members.len())).transpose()?;
        let offset = rank_block.as_ref().map(|rank_block| rank_block.offset());
        let key = self.form(id, members, (origin, None), rank_block);
        if let Some(offset) = offset {
            let team = self.team(key);
            team.set_rank_block(team.group.rank, offset);
            (0..team.group.size()).for_each(|it| team.group.send_control(it, Layer::Coll, &offset));
        }
        Ok(key)
    }

    pub fn are_all_shm_peers(&self, members: &[Option<Rc<Peer>>]) -> bool {
        members.iter().flatten().all(|peer| peer.shm_peer().is_some())
    }

    /// Forms a team, and returns its key. `members` has `None` for this rank. If the members share
    /// memory, the team has a `rank_block`, and its calls wait for [`Team::set_rank_block`].
    pub fn form(
        self: &Rc<Self>,
        id: u64,
        members: Vec<Option<Rc<Peer>>>,
        (origin, owner): (Origin, Option<Owner>),
        rank_block: Option<Rc<RankBlock>>,
    ) -> usize {
        let group = Group::new(id, self.local.clone(), members, owner, Rc::downgrade(self) as _);
        let group = Rc::new(group);
        let team = Rc::new(Team {
            backends: Backends::new(&group, rank_block),
            messages: Messages::new(group.clone()),
            gpu: TeamGpu::new(group.clone()),
            group,
            regroupings: Cell::new(0),
            context: self.clone(),
            series: OnceCell::new(),
            lane: self.local.executor.next_id(),
            queue: RefCell::default(),
            running: Cell::new(None),
        });
        self.local.executor.spawn(team.clone().serve());
        let key = self.teams.borrow_mut().teams.insert(team.clone());
        self.teams.borrow_mut().keys.insert(id, key);
        self.active_teams.update(|count| count + 1);
        let series =
            self.drive(|machine, view| machine.add_team(view, team.group.describe(origin)));
        team.series.get_or_init(|| series);
        key
    }

    /// The key is valid until this rank leaves the team.
    #[inline]
    pub fn team(&self, key: usize) -> Rc<Team> {
        self.teams.borrow().teams[key].clone()
    }

    pub fn team_named(&self, id: u64) -> Option<Rc<Team>> {
        let table = self.teams.borrow();
        Some(table.teams[*table.keys.get(&id)?].clone())
    }

    /// The first answer that one of the teams gives.
    pub fn search<T>(&self, ask: impl Fn(&Team) -> Option<T>) -> Option<T> {
        self.teams.borrow().teams.iter().find_map(|(_, team)| ask(team))
    }

    /// The wanted ones among the teams that this rank has not left.
    pub(in crate::team) fn teams_where(&self, is_wanted: impl Fn(&Team) -> bool) -> Vec<Rc<Team>> {
        let table = self.teams.borrow();
        let teams = table.teams.iter().map(|(_, team)| team);
        teams.filter(|team| !team.has_left() && is_wanted(team)).cloned().collect()
    }

    /// Drops a team that no connected member is in any more.
    pub(super) fn remove(&self, team: &Team, unmatched: &[Vec<u64>]) {
        let peers =
            || (0..team.group.size()).filter_map(|rank| Some((rank, team.group.peer(rank)?)));
        // A rank that was cut off may wake and read the control block, so that is never reused.
        if !peers().any(|(_, peer)| peer.is_cut_off()) {
            team.backends.retire();
        }
        // Until a message has been received, its sender cannot let go of the buffer.
        for (rank, peer) in peers().filter(|_| team.group.has_fault()) {
            let collectives = unmatched[rank].iter().copied().flat_map(crate::coll::message_keys);
            collectives.for_each(|key| peer.discard(key));
        }
        team.messages.discard_leftovers();
        let table = &mut *self.teams.borrow_mut();
        table.keys.remove(&team.group.id).map(|key| table.teams.remove(key));
    }

    /// Notes that this rank has left `team`. The rank shuts down with its last team.
    pub(in crate::team) async fn depart(&self, team: &Team) {
        self.active_teams.update(|count| count - 1);
        if !team.group.has_fault() {
            self.has_served.set(true);
        }
        if self.active_teams.get() == 0 {
            self.wind_down().await;
        }
    }
}
