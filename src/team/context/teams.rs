//! Teams forming and ending.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use super::RankContext;
use crate::bootstrap::PeerInfo;
use crate::bootstrap::rendezvous::Roster;
use crate::coll::Backends;
use crate::coll::shm::RankBlock;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::team::agreement::Agreement;
use crate::team::control::News;
use crate::team::{Family, Member, Peer, Team};

/// Held from when peers may know of a new team until this rank has formed it.
pub(crate) struct Forming(Rc<RankContext>);

impl Drop for Forming {
    fn drop(&mut self) {
        let context = &self.0;
        context.forming.set(context.forming.get() - 1);
        if context.forming.get() == 0 {
            context.early.take();
            context.forget_the_gone();
        }
    }
}

impl RankContext {
    pub fn begin_forming(self: &Rc<Self>) -> Forming {
        self.forming.set(self.forming.get() + 1);
        Forming(self.clone())
    }

    /// Forms the team that this rank context was started for. Returns its key.
    pub fn form_first(self: &Rc<Self>, roster: &Roster) -> Result<usize> {
        let _first = Forming(self.clone());
        self.form_announced(roster.team, self.members_of(&roster.infos)?, Family::default())
    }

    /// Each rank's peer, or `None` for this one.
    pub fn members_of(&self, infos: &[PeerInfo]) -> Result<Vec<Option<Rc<Peer>>>> {
        let own = self.info.borrow().identity;
        let member = |identity| match identity == own {
            true => Ok(None),
            false => self
                .peer(identity)
                .map(Some)
                .ok_or_else(|| Error::system("linking up", "a rank is missing")),
        };
        infos.iter().map(|info| member(info.identity)).collect()
    }

    /// Forms a team whose ranks tell each other their rank blocks over their links.
    pub fn form_announced(
        self: &Rc<Self>,
        id: u64,
        members: Vec<Option<Rc<Peer>>>,
        family: Family,
    ) -> Result<usize> {
        self.executor.pace.set(self.pace());
        let rank_block = self
            .are_all_shm_peers(&members)
            .then(|| self.new_rank_block(members.len()))
            .transpose()?;
        let key = self.form(
            id,
            members,
            family,
            rank_block.clone().map(|rank_block| (rank_block, Vec::new())),
        );
        rank_block
            .inspect(|rank_block| self.team(key).tell_all(&News::RankBlock(rank_block.offset())));
        Ok(key)
    }

    pub fn are_all_shm_peers(&self, members: &[Option<Rc<Peer>>]) -> bool {
        members.iter().flatten().all(|peer| peer.shm_peer().is_some())
    }

    /// `members` has `None` for this rank. A team of shared-memory peers has this rank's rank block, and the
    /// offsets of all rank blocks if they are known yet. Returns its key.
    pub fn form(
        self: &Rc<Self>,
        id: u64,
        members: Vec<Option<Rc<Peer>>>,
        family: Family,
        rank_blocks: Option<(Rc<RankBlock>, Vec<usize>)>,
    ) -> usize {
        let (rank_block, offsets) = rank_blocks.unzip();
        let member = |peer| Member {
            peer,
            history: RefCell::default(),
            has_left: Cell::new(false),
            has_left_in_order: Cell::new(false),
        };
        let rank = members.iter().position(Option::is_none).expect("a rank is in its own team");
        let group = Group::new(id, self.local.clone(), members.clone(), family.users_ranks());
        let team = Rc::new(Team {
            backends: Backends::new(&group, rank_block.clone()),
            group: group.into(),
            agreement: Agreement::new(rank, members.len()).into(),
            regroupings: Cell::new(0),
            members: members.into_iter().map(member).collect(),
            context: self.clone(),
            family,
            numbering: OnceCell::new(),
            lane: self.executor.next_id(),
            queue: RefCell::default(),
            running: Cell::new(None),
            relay: Default::default(),
            lookout: Default::default(),
            mailbox: Default::default(),
            #[cfg(feature = "cuda")]
            gpu: Default::default(),
        });
        let _ = team.group.hooks.set(Rc::downgrade(&team) as _);
        self.executor.spawn(team.clone().serve());
        let key = self.teams.borrow_mut().insert(team.clone());
        self.team_keys.borrow_mut().insert(id, key);
        self.active_teams.set(self.active_teams.get() + 1);
        match offsets.filter(|offsets| !offsets.is_empty()) {
            Some(offsets) => {
                (0..).zip(offsets).for_each(|(rank, it)| team.set_rank_block(rank, it))
            }
            None => rank_block.iter().for_each(|it| team.set_rank_block(team.rank, it.offset())),
        }
        team.begin_watching();
        self.receive_early_news();
        self.apply_losses(&team);
        key
    }

    /// The key is valid until this rank leaves the team.
    #[inline]
    pub fn team(&self, key: usize) -> Rc<Team> {
        self.teams.borrow()[key].clone()
    }

    /// The first answer that one of the teams gives.
    #[cfg(feature = "cuda")]
    pub fn search<T>(&self, ask: impl Fn(&Team) -> Option<T>) -> Option<T> {
        self.teams.borrow().iter().find_map(|(_, team)| ask(team))
    }

    /// Of the teams that this rank has not left.
    pub(in crate::team) fn teams_where(&self, is_wanted: impl Fn(&Team) -> bool) -> Vec<Rc<Team>> {
        let teams = self.teams.borrow();
        teams.iter().map(|it| it.1).filter(|it| !it.has_left() && is_wanted(it)).cloned().collect()
    }

    pub fn team_named(&self, id: u64) -> Option<Rc<Team>> {
        self.teams.borrow().get(*self.team_keys.borrow().get(&id)?).cloned()
    }

    pub(super) fn apply_losses(&self, team: &Team) {
        for (rank, _, peer) in team.others() {
            peer.gone.borrow().iter().for_each(|(loss, reason)| team.lose(rank, *loss, reason));
        }
        self.remove_if_deserted(team);
    }

    pub(super) fn remove_if_deserted(&self, team: &Team) {
        let is_out =
            |(_, member, peer): (_, &Member, &Peer)| member.has_left.get() || !peer.is_linked();
        if team.has_left()
            && team.others().all(is_out)
            && let Some(key) = self.team_keys.borrow_mut().remove(&team.id)
        {
            if !team.others().any(|(.., peer)| peer.is_cut_off()) {
                team.backends.retire();
            }
            // Until a message is taken in, its sender cannot let go of the buffer.
            for (rank, member, peer) in team.others().filter(|_| team.health.has_fault()) {
                member.history.borrow().fingerprints().for_each(|it| peer.discard(it));
                if let Some(endpoint) = peer.endpoint() {
                    team.unreceived_keys(rank).for_each(|key| endpoint.discard(key));
                }
            }
            self.teams.borrow_mut().try_remove(key);
        }
    }

    /// This rank has left `team`. The rank context ends with its last one.
    pub(in crate::team) async fn depart(&self, team: &Team) {
        self.remove_if_deserted(team);
        self.active_teams.set(self.active_teams.get() - 1);
        if !team.health.has_fault() {
            self.has_served.set(true);
        }
        if self.active_teams.get() == 0 {
            self.wind_down().await;
        }
    }
}
