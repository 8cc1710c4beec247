//! [`Keyed`]: a team for each request, made without communication.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use super::Comm;
use crate::error::Error;
use crate::team::{RankContext, Team};

/// Makes a team for each key, so that concurrent handlers each await their own collectives.
///
/// The teams have the ranks of the *parent*, from which [`Comm::keyed`] made this. A team pairs with
/// the same key on the other ranks, in any order, and any number of keys may be under way.
///
/// ```
/// use unisono::{Comm, Reduce};
///
/// let parents = Comm::local(2)?;
/// let [zero, one] = [parents[0].keyed(), parents[1].keyed()];
/// // The two ranks meet the requests 7 and 8 in opposite orders.
/// let sums = [
///     zero.team(7).allreduce(vec![1], Reduce::Sum),
///     zero.team(8).allreduce(vec![10], Reduce::Sum),
///     one.team(8).allreduce(vec![20], Reduce::Sum),
///     one.team(7).allreduce(vec![2], Reduce::Sum),
/// ];
/// assert_eq!(sums.map(|sum| sum.wait().unwrap()[0]), [3, 30, 30, 3]);
/// # unisono::Result::<()>::Ok(())
/// ```
///
/// # Calls
/// Every collective on host memory works, and waits for all ranks, even on a root. Sends and receives,
/// GPU buffers, windows, array plans and calls that make teams give [`Error::InvalidArgument`]. The
/// parent's [`stats`](Comm::stats) count the calls, and the team's own are empty. Its `close` waits
/// for its calls and for nothing else. For each key on which a rank waits, rank `key % size` holds a
/// short record and up to 1 KiB of its data.
///
/// # Using a key again
/// A key is open until its `Comm` is dropped. Its uses pair up in the order in which each rank opened
/// them, however many calls they made. If a rank drops its team early, even before any call, the
/// calls that it has not made fail on the other ranks with [`Error::Aborted`]. Ranks that have yet to
/// open the key get that error, or that of an abort, if they come within `UNISONO_DEADLINE`.
///
/// # Failures
/// A call that some rank never makes ends at its [deadline](crate::Op::deadline), or else at
/// `UNISONO_DEADLINE`, with an [`Error::Timeout`] that names the late ranks. That use is then over on all
/// ranks that have opened it. The others keep no trace of it, so if they open the key afterwards, that
/// counts as its next use. Give a retry a new key if they may still come for the first attempt.
///
/// A timeout, a mismatch or an abort fails one key's team only. A lost rank or a failed parent fails all
/// keys. The parent's [`close`](Comm::close) waits for none, and their calls fail from then on.
#[derive(Clone)]
pub struct Keyed(Arc<Comm>);

/// What makes a [`Comm`] a keyed team.
#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    pub key: u64,
    /// The number of this use in the parent's table. `None` if the key could not be opened.
    pub opening: Option<u64>,
}

impl Comm {
    /// The maker of this team's [keyed teams](Keyed). Not collective. All of a team's `Keyed`s share
    /// their keys, and that of a keyed team is its parent's.
    pub fn keyed(&self) -> Keyed {
        Keyed(Arc::new(self.with_key(Key { key: 0, opening: None })))
    }

    #[inline]
    fn with_key(&self, key: Key) -> Comm {
        Comm {
            vacancies: Vec::new(),
            engine: self.engine.clone(),
            progress_thread: None,
            heap: self.heap.clone(),
            members: self.members.clone(),
            attributed_to: None,
            succession: None,
            key: Some(key),
            ..*self
        }
    }

    /// Ends this handle on a keyed team.
    pub(super) fn release(&self, opening: u64) {
        self.engine.with(|context| {
            parent(context, self.id).inspect(|parent| parent.keyed.release(opening));
        });
    }
}

impl Keyed {
    /// The team for `key`. This does not communicate.
    ///
    /// If the key is open on this rank already, all calls of the new team give
    /// [`Error::InvalidArgument`], and the first team is unharmed.
    pub fn team(&self, key: u64) -> Comm {
        let Comm { engine, id, .. } = &*self.0;
        let open = || engine.with(|context| parent(context, *id)?.keyed.open(key));
        let opening = if engine.generation.is_inherited() { None } else { open() };
        self.0.with_key(Key { key, opening })
    }
}

impl fmt::Debug for Keyed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyed").field("rank", &self.0.rank).field("size", &self.0.size).finish()
    }
}

/// The team with that id, unless this rank has left it.
#[inline]
pub(super) fn parent(context: &RankContext, id: u64) -> Option<Rc<Team>> {
    context.teams.by_id(id).filter(|team| !team.keyed.is_closed())
}

pub(super) fn parent_has_gone() -> Error {
    let problem = "this rank has left it. Keep that Comm for as long as its keys are used";
    Error::unavailable("the parent of this keyed team", problem)
}

/// Why a call that is no collective on host memory is refused.
pub(super) const UNSUPPORTED: &str =
    "a keyed team has only the collectives on host memory. Make this call on its parent";
