//! Naming every straggler, in a team so large that a rank queries only some of the others.
//!
//! Once a collective has waited long, the lowest rank that waits in it becomes its *coordinator*. The
//! coordinator queries all ranks, and sends all of them the list of those that have not begun the
//! collective. A rank knows that it is not the lowest because a lower rank keeps querying it.

use std::time::Duration;

use super::context::Age;
use super::members::{QUERY_PERIOD, Scope};
use super::message::TeamMessage;

#[derive(Default)]
pub(super) struct Stragglers {
    /// The collective in which a lower rank last said that it waits, and when it said so.
    pub lower_waiter: (u64, Duration),
    /// A collective and its stragglers in ascending order, as its coordinator last sent them.
    pub reported: (u64, Vec<usize>),
    /// The last collective about which this rank has queried all.
    coordinated: u64,
}

impl Stragglers {
    /// Does the coordinator's work if it falls to this rank, so that all ranks know the stragglers
    /// of collective `number` by the time that they have waited for `limit`.
    pub fn coordinate(&mut self, scope: &mut Scope, number: u64, age: Age, limit: Duration) {
        // Any sooner, and the lower ranks may not have sent their queries yet.
        let start = QUERY_PERIOD.max(limit / 2);
        let is_time = age.now >= start && age.has_lasted_another(QUERY_PERIOD.min(start / 4));
        let (waits_in, heard_at) = self.lower_waiter;
        let is_lowest = waits_in != number || scope.cx.now - heard_at >= 3 * QUERY_PERIOD;
        if is_time && is_lowest && scope.exceeds_range() {
            if std::mem::replace(&mut self.coordinated, number) == number {
                scope.send_to_all(&TeamMessage::Stragglers {
                    number,
                    ranks: scope.stragglers(number),
                });
            }
            scope.query(scope.present());
        }
    }

    /// The stragglers in this rank's range, and those that the coordinator has found beyond it.
    pub fn all(&self, scope: &Scope, number: u64) -> Vec<usize> {
        let mut all = scope.stragglers(number);
        if self.reported.0 == number {
            let is_reported = |rank: &usize| self.reported.1.binary_search(rank).is_ok();
            all.extend(
                scope
                    .present()
                    .into_iter()
                    .filter(is_reported)
                    .filter(|&it| !scope.is_in_range(it)),
            );
            all.sort();
        }
        all
    }
}
