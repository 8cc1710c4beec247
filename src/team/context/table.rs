//! The table of a rank's teams.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::fault::{TeamView, View};
use crate::team::Team;

/// A rank's teams, by the key that a `Comm` holds and by id. This includes teams that the rank has
/// left, as long as connected members may still read their control blocks.
#[derive(Default)]
pub(crate) struct TeamTable(RefCell<Entries>);

#[derive(Default)]
struct Entries {
    teams: Slab<Rc<Team>>,
    keys: FxHashMap<u64, usize>,
}

impl TeamTable {
    /// Returns the team's key.
    pub(super) fn insert(&self, team: Rc<Team>) -> usize {
        let (Entries { teams, keys }, id) = (&mut *self.0.borrow_mut(), team.group.id);
        *keys.entry(id).insert_entry(teams.insert(team)).get()
    }

    pub(super) fn remove(&self, id: u64) {
        let Entries { teams, keys } = &mut *self.0.borrow_mut();
        keys.remove(&id).map(|key| teams.remove(key));
    }

    pub(super) fn clear(&self) {
        self.0.take();
    }

    /// The key is valid until this rank leaves the team.
    #[inline]
    pub fn get(&self, key: usize) -> Rc<Team> {
        self.0.borrow().teams[key].clone()
    }

    pub fn by_id(&self, id: u64) -> Option<Rc<Team>> {
        let Entries { teams, keys } = &*self.0.borrow();
        Some(teams[*keys.get(&id)?].clone())
    }

    /// The first answer that one of the teams gives.
    pub fn search<T>(&self, ask: impl Fn(&Team) -> Option<T>) -> Option<T> {
        self.0.borrow().teams.iter().find_map(|(_, team)| ask(team))
    }

    /// The teams that this rank has not left.
    pub(in crate::team) fn joined(&self) -> Vec<Rc<Team>> {
        let teams = &self.0.borrow().teams;
        teams.iter().map(|(_, team)| team).filter(|team| !team.has_left()).cloned().collect()
    }

    /// Lends the table to the fault machine.
    pub(super) fn view<T>(&self, look: impl FnOnce(&dyn View) -> T) -> T {
        look(&*self.0.borrow())
    }
}

impl View for Entries {
    fn team(&self, id: u64) -> &dyn TeamView {
        &*self.teams[self.keys[&id]]
    }
}
