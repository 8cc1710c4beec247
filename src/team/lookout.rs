//! Naming every laggard, in a team so large that a rank has only some [in view](super::relay).
//!
//! Once a collective has waited long, the lowest rank that waits in it becomes its *lookout*: it
//! asks all ranks where they are, and tells all what it has found. A rank knows that it is not the
//! lowest because a lower one keeps asking it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use super::Team;
use super::control::News;
use super::watch::{Age, LONGEST_PAUSE};

#[derive(Default)]
pub(super) struct Lookout {
    /// The collective in which a lower rank last said that it waits, and when.
    relief: Cell<(u64, Duration)>,
    /// The last collective about which this rank has asked all.
    asked_about: Cell<u64>,
    /// A collective and its laggards in ascending order, as its lookout last found them.
    findings: RefCell<(u64, Vec<usize>)>,
}

impl Lookout {
    pub fn relieve(&self, number: u64, now: Duration) {
        self.relief.set((number, now));
    }

    pub fn note(&self, number: u64, laggards: Vec<usize>) {
        self.findings.replace((number, laggards));
    }
}

impl Team {
    /// Does the lookout's work if it is this rank's, so that all know the laggards of collective
    /// `number` by the time that they have waited for `patience`.
    pub(super) fn look_out(&self, number: u64, age: Age, patience: Duration) {
        // Any sooner, and the lower ranks may not have asked yet.
        let start = LONGEST_PAUSE.max(patience / 2);
        let is_time = age.now >= start && age.has_lasted_another(LONGEST_PAUSE.min(start / 4));
        let (waits_in, heard_at) = self.lookout.relief.get();
        let is_relieved = waits_in == number && self.context.now() - heard_at < 3 * LONGEST_PAUSE;
        if is_time && !is_relieved && self.exceeds_a_view() {
            if self.lookout.asked_about.replace(number) == number {
                self.tell_all(&News::Laggards { number, ranks: self.laggards(number).collect() });
            }
            self.ask(self.present());
        }
    }

    /// The laggards that are in view, and those that the lookout has found beyond it.
    pub(super) fn all_laggards(&self, number: u64) -> Vec<usize> {
        let (about, found) = &*self.lookout.findings.borrow();
        let is_found = |rank: &usize| *about == number && found.binary_search(rank).is_ok();
        let unseen = self.present().filter(is_found).filter(|&rank| !self.has_in_view(rank));
        let mut all = Vec::from_iter(self.laggards(number).chain(unseen));
        all.sort();
        all
    }
}
