//! Naming every straggler, in a team in which a rank queries only those with which it is connected.
//!
//! Once a collective has waited long, the ranks that wait in it enter their positions in a table, which
//! spreads by gossip. A rank that gets the table enters its own position and those that it knows of
//! its connected members, so a frozen rank is listed too. No position is entered above the highest
//! that a waiting rank has entered, so the gossip dies down when all have got that far.
//!
//! A stalled rank queries only a few others at first. So in a large team a deadline of under two seconds
//! may run out before all have answered, and the error then lists the stragglers only roughly.

use std::time::Duration;

use super::context::Age;
use super::members::Scope;
use super::message::TeamMessage;
use super::table::{Gossip, Table};

/// For how long at most a collective waits before the gossip begins.
const LATEST_START: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Stragglers {
    /// The number of the last collective that each rank is known to have begun.
    positions: Gossip<Option<u64>>,
    /// The last collective in which a rank has waited long.
    wanted: u64,
    /// The last collective for which the table has had time to fill.
    settled: u64,
    /// Whether this rank may have something to enter.
    is_due: bool,
}

impl Stragglers {
    /// Sees to it that this rank knows the stragglers of collective `number` by the time that it has
    /// waited for `limit`.
    pub fn ask(&mut self, scope: &Scope, number: u64, age: Age, limit: Duration) {
        let start = LATEST_START.min(limit / 4);
        if scope.members.is_sparse && age.now >= start {
            (self.wanted, self.is_due) = (self.wanted.max(number), true);
        }
        if age.now >= 2 * start {
            self.settled = number;
        }
    }

    pub fn hear(&mut self, scope: &mut Scope, positions: &Table<Option<u64>>) {
        self.positions.merge(positions);
        self.wanted = self.wanted.max(positions.highest().unwrap_or(0));
        self.refresh(scope);
    }

    /// Has the entries brought up to date at the next tick, if the table is in use.
    pub fn refresh(&mut self, scope: &mut Scope) {
        if self.wanted > 0 {
            self.is_due = true;
            scope.cx.keep_ticking();
        }
    }

    pub fn tick(&mut self, scope: &mut Scope) {
        if !std::mem::take(&mut self.is_due) {
            return;
        }
        let own = scope.view.recorder().started;
        self.positions.raise(scope.rank(), Some(own.min(self.wanted)));
        for rank in scope.view.linked() {
            let is_present = scope.members.is_present(rank);
            let position = if is_present { scope.members.position(rank) } else { u64::MAX };
            self.positions.raise(rank, Some(position.min(self.wanted)));
        }
        if let Some(positions) = self.positions.take_news() {
            scope.send_to_connected(&TeamMessage::Positions(positions));
        }
        // A straggler must take its name off the list when it comes.
        if own < self.wanted {
            self.refresh(scope);
        }
    }

    /// The ranks that are known not to have begun collective `number`, in ascending order.
    pub fn all(&self, scope: &Scope, number: u64) -> Vec<usize> {
        let mut all = scope.stragglers(number);
        if self.settled == number {
            let behind = self.positions.table.map(|it| it.is_some_and(|it| it < number));
            let members = &scope.members;
            let is_late = |&it: &usize| members.is_present(it) && members.position(it) < number;
            all.extend(behind.find(0..scope.size(), true).filter(is_late));
            all.sort();
            all.dedup();
        }
        all
    }
}
