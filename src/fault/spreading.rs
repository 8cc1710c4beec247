//! How the [agreement](super::agreement)'s knowledge travels, without more than a few channels a rank.
//!
//! What all ranks need is *flooded*: a rank that learns of it repeats it on all its channels. That goes
//! for the start of the agreement, for losses, and for proposals and the decision. Ranks that have not
//! called `shrink` yet do their part.
//!
//! The ranks' stances are too many for that, and only the leader needs them. They go up a binomial
//! tree. The ranks are divided into halves, those into halves again, and so on, and the lowest living
//! rank of each such block stands for it. When all of its block has got as far as that rank, it reports
//! to the rank that stands for the other, lower half. So a rank has at most one child on each level,
//! whichever ranks have died, and the root is the leader.
//!
//! A rank that is frozen, cut off or late holds the tree up. Once a [roll call](super::roll_call) has
//! begun, every rank therefore floods all stances that it knows, once a tick if they have changed.

use super::agreement::{Agreement, Change};
use super::members::Scope;
use super::message::TeamMessage;
use super::table::RankSet;

/// How often a rank floods new losses between two ticks. Later ones wait, and then go together.
const FLOODS_IN_A_TICK: u8 = 4;

#[derive(Default)]
pub(super) struct Spreading {
    /// Whether any rank is known to have begun the agreement.
    pub is_awake: bool,
    /// The rank in the job of the first member that is known to be shrinking the team.
    pub shrinker: Option<usize>,
    floods: u8,
    has_unsent_stances: bool,
    /// The parent to which this rank has last reported, and the step that it reported.
    reported: Option<(usize, (usize, bool))>,
}

impl Spreading {
    /// Notes that some rank, which may be this one, is in the agreement.
    pub fn wake(&mut self, agreement: &mut Agreement, shrinker: Option<usize>) {
        let before = (self.is_awake, self.shrinker);
        (self.is_awake, self.shrinker) = (true, self.shrinker.or(shrinker));
        if before != (self.is_awake, self.shrinker) {
            agreement.change = Change::Urgent;
        }
    }

    /// What this rank can tell another, if it has a part in the agreement. Where all ranks are
    /// connected, one that has not begun need not pass anything on.
    pub fn message(
        &self,
        scope: &Scope,
        agreement: &Agreement,
        is_full: bool,
    ) -> Option<TeamMessage> {
        (agreement.has_begun() || self.is_awake && scope.members.is_sparse).then(|| {
            let knowledge = if is_full { agreement.known.clone() } else { agreement.summary() };
            TeamMessage::Agreement { knowledge: knowledge.into(), shrinker: self.shrinker }
        })
    }

    /// Floods what has changed, unless it can wait for the next tick.
    pub fn flood(&mut self, scope: &mut Scope, agreement: &mut Agreement) {
        self.has_unsent_stances |= agreement.change > Change::Nothing;
        match agreement.change {
            _ if !self.is_awake => return,
            Change::Nothing | Change::Stances => {}
            Change::Losses if self.floods == FLOODS_IN_A_TICK => return scope.cx.keep_ticking(),
            change => {
                self.floods += u8::from(change == Change::Losses);
                self.message(scope, agreement, false).inspect(|it| scope.send_to_connected(it));
            }
        }
        agreement.change = Change::Nothing;
    }

    pub fn tick(&mut self, scope: &mut Scope, agreement: &Agreement, floods_stances: bool) {
        self.floods = 0;
        if floods_stances && std::mem::take(&mut self.has_unsent_stances) {
            self.message(scope, agreement, true).inspect(|it| scope.send_to_connected(it));
        }
    }

    /// Reports to this rank's parent, if that is due.
    pub fn report(&mut self, scope: &mut Scope, agreement: &Agreement) {
        let Some((parent, end)) = place_in_tree(scope.rank(), &agreement.known.losses.dead) else {
            return;
        };
        // A new channel begins with all that this rank knows.
        if !scope.is_connected(parent) {
            return scope.dial(parent);
        }
        if let Some(step) = agreement.step_shared_until(end)
            && self.reported.replace((parent, step)) != Some((parent, step))
            && let Some(message) = self.message(scope, agreement, true)
        {
            scope.send(parent, message);
        }
    }
}

/// The parent of `rank`, and the end of the block for which `rank` stands. `None` for the root.
fn place_in_tree(rank: usize, dead: &RankSet) -> Option<(usize, usize)> {
    let below = dead.find(0..rank, false).next_back()?;
    let width = 1 << (below ^ rank).ilog2();
    let start = rank / width * width;
    Some((dead.find(start - width..start, false).next()?, start + width))
}
