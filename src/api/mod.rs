//! The public interface: [`Comm`], its calls, and the [`Op`]s that they return.
//!
//! A typed method only builds a [`Descriptor`](raw::Descriptor). A short call then finishes on the
//! [fast path](fast_path), inside the method. Any other call is [issued](issue): it gets a request in
//! the engine, and its `Op` wraps the [handle](request) on that request and holds the typed buffers.

mod buffers;
mod connect;
#[cfg(feature = "cuda")]
mod device;
pub(crate) mod encoding;
mod fast_path;
mod issue;
mod issuing;
mod job;
mod keyed;
mod messages;
mod movements;
#[cfg(not(feature = "cuda"))]
mod no_device;
mod op;
mod permuting;
pub mod raw;
mod recovery;
mod recruiting;
mod reductions;
mod request;
pub(crate) mod routes;
mod selection;
mod sequence;
mod signals;
mod status;
mod subteam;
mod succession;
mod teams;
#[cfg(test)]
mod tests;
mod values;
mod window;

use std::fmt::{self, Display};
use std::sync::{Arc, Weak};

pub use job::Job;
pub(crate) use job::{Address, Payload};
pub use keyed::Keyed;
pub use messages::Received;
#[cfg(not(feature = "cuda"))]
use no_device as device;
pub use op::{Failure, Op, Outcome};
pub(crate) use sequence::Sequence;
pub use status::{JobStatus, status};
pub use succession::Succession;
pub use window::Window;

use self::keyed::Key;
use crate::buffer::{Heap, SharedBuf};
use crate::call::Caller;
use crate::element::Element;
use crate::engine::Engine;
use crate::engine::progress_thread::{self, ProgressThread};
use crate::error::{Error, Rank, Result};
use crate::observe::Stats;
use crate::team::{RankContext, Task, Team};

/// What the hook for buffers on a GPU makes of a collective.
enum DeviceTask {
    Queued(Task),
    /// The call's stream is being captured into a graph, so the call has no place in the order.
    Captured(Result<(), String>),
    Refused(String),
}

/// One rank's handle on a team.
///
/// Every call starts its operation at once and returns an [`Op`] that does not borrow the `Comm`.
/// All ranks must make the same collective calls in the same order, and may await them in any.
///
/// # Errors
/// A call whose arguments do not fit gives [`Error::InvalidArgument`] and changes nothing. Any call
/// can give [`Error::PeerLost`], [`Error::Mismatch`], [`Error::Timeout`] or [`Error::Aborted`].
/// Those end the team on every rank, and leave unspecified values in the buffers being written.
/// [`shrink`](Comm::shrink) goes on from there. In a child forked without `exec` every call fails.
///
/// # Dropping
/// Dropping a `Comm` leaves the team, which fails nobody who does not call on it again. Unfinished
/// operations go on for as long as the process does. [`close`](Comm::close) waits for them.
pub struct Comm {
    engine: Arc<Engine<RankContext>>,
    /// This is taken when the rank leaves the team.
    progress_thread: Option<Arc<ProgressThread>>,
    heap: Arc<Heap>,
    /// The team's key in the rank context.
    team: usize,
    /// The team's id, which is the same on all of its ranks.
    id: u64,
    rank: usize,
    size: usize,
    /// Whether the team has two ranks, which share no memory. Such a team has a fast path of its own.
    is_two_ranks_apart: bool,
    members: Arc<[Rank]>,
    /// The user's line, while the library makes calls on this team for one of the user's.
    attributed_to: Option<Caller>,
    succession: Option<Box<Succession>>,
    /// The ranks in the job that the teams before this one have lost, and that nobody has taken.
    vacancies: Vec<usize>,
    /// Present in a keyed team, whose `team` and `id` are those of its parent.
    key: Option<Key>,
}

impl Comm {
    /// The one handle on a team that `context` has just formed.
    fn of(context: &RankContext, team: usize) -> Comm {
        let group = &context.teams.get(team).group;
        let (id, rank, size) = (group.id, group.rank, group.size());
        let engine = context.engine.upgrade().expect("the context is reached through its engine");
        let progress_thread = context
            .progress_thread
            .upgrade()
            .expect("whoever forms a team holds the progress thread");
        Comm {
            engine,
            progress_thread: Some(progress_thread),
            heap: context.local.heap.clone(),
            team,
            id,
            rank,
            size,
            is_two_ranks_apart: size == 2
                && group.peer(1 - rank).is_some_and(|it| it.shm_peer().is_none()),
            members: (0..size).map(|rank| group.named(rank)).collect(),
            attributed_to: None,
            succession: None,
            vacancies: Vec::new(),
            key: None,
        }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the team.
    pub fn size(&self) -> usize {
        self.size
    }

    /// A zeroed buffer that ranks on this host read with no copy. Not collective.
    ///
    /// It takes whole pages and a few system calls, so keep it and use it again.
    ///
    /// # Errors
    /// [`Error::System`] if there is not that much memory.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<SharedBuf<T>> {
        SharedBuf::zeroed(&self.heap, len).map_err(|error| {
            let element = std::any::type_name::<T>();
            Error::system(format_args!("allocating {len} × {element} on rank {}", self.rank), error)
        })
    }

    /// This rank's counts of calls and bytes in this team, and how long it has waited for each
    /// other rank. Not collective. It includes what the types in [`train`](crate::train) do for the team.
    ///
    /// ```
    /// # let mut comm = unisono::Comm::local(1)?.remove(0);
    /// comm.allreduce(vec![0f32; 100], unisono::Reduce::Sum).wait()?;
    /// let stats = comm.stats();
    /// assert_eq!(stats.calls["allreduce"].bytes, 400);
    /// if let Some(rank) = stats.straggler() {
    ///     println!("waited {:?} for rank {rank}", stats.waited[rank]);
    /// }
    /// # unisono::Result::<()>::Ok(())
    /// ```
    pub fn stats(&self) -> Stats {
        self.with_team(Team::stats).unwrap_or_default()
    }

    /// Runs `ask` on the team, under the engine's lock. It fails in a forked child and in a keyed team.
    fn with_team<T: Send>(&self, ask: impl FnOnce(&Team) -> T + Send) -> Result<T> {
        let engine = self.engine.unless_forked()?;
        match self.key {
            Some(_) => Err(Error::invalid(self.rank, "this call", keyed::UNSUPPORTED)),
            None => Ok(engine.with(|context| ask(&context.teams.get(self.team)))),
        }
    }

    /// The error for two ranks that have found their `calls` to differ.
    pub(crate) fn mismatch(&self, ranks: [usize; 2], calls: [String; 2]) -> Error {
        Error::mismatch(ranks.map(|rank| self.members()[rank]), calls)
    }

    /// Each rank as errors name it.
    pub(crate) fn members(&self) -> &Arc<[Rank]> {
        &self.members
    }

    /// Has errors and reports attribute the next calls to the line that the user called from.
    #[track_caller]
    pub(crate) fn attribute_to_caller(&mut self) {
        self.attributed_to = Some(Caller::here());
    }

    #[track_caller]
    fn caller(&self) -> Caller {
        self.attributed_to.unwrap_or(Caller::here())
    }

    /// A handle by which any thread can end the team.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle { engine: Arc::downgrade(&self.engine), team: self.id, key: self.key }
    }

    /// Finishes this rank's operations and leaves the team.
    ///
    /// If the last collectives were ones in which this rank only sent, it also waits until the
    /// other ranks have begun them: in a large team on several hosts, those near it. It does not wait
    /// for the others to close.
    ///
    /// A receive whose `Op` still exists is waited for as long as its sender might send. Once that
    /// rank is closing too, the receive fails with [`Error::PeerLost`], and the team does not.
    ///
    /// # Errors
    /// The team's failure, if one of this rank's operations had it, awaited or not.
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches it: the rank leaves once its operations have ended.
    #[track_caller]
    pub fn close(mut self) -> Op<()> {
        self.leave(true).0
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if self.engine.generation.is_inherited() {
            return;
        }
        if let Some(Key { opening: Some(opening), .. }) = self.key {
            self.release(opening);
        } else if self.progress_thread.is_some() {
            let (leaving, is_settled) = self.leave(false);
            // The process may be about to exit, and UCX may still hold data for the peers.
            if is_settled && !progress_thread::is_current() {
                let _ = leaving.wait();
            }
        }
    }
}

impl fmt::Debug for Comm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Comm").field("rank", &self.rank).field("size", &self.size).finish()
    }
}

/// Ends a team from any thread. See [`Comm::abort_handle`].
#[derive(Clone, Debug)]
pub struct AbortHandle {
    engine: Weak<Engine<RankContext>>,
    team: u64,
    key: Option<Key>,
}

impl AbortHandle {
    /// Fails the team's pending and later operations, on every rank, with [`Error::Aborted`].
    /// That includes the operations of the [`train`](crate::train) types that were made from the team.
    /// It does nothing to a team that has already ended.
    pub fn abort(&self, reason: impl Display) {
        let reason = reason.to_string();
        if let Some(engine) = self.engine.upgrade().filter(|it| !it.generation.is_inherited()) {
            engine.update(|context| {
                if let Some(team) = context.teams.by_id(self.team).filter(|team| !team.has_left()) {
                    fail(&team, self.key, team.group.aborted(reason));
                }
            });
        }
    }

    /// The team's failure, if it has had one. Long work between two collectives asks this, so that it
    /// does not hold up a recovery.
    #[cfg(feature = "candle")]
    pub(crate) fn check_for_fault(&self, call: &str) -> Result<()> {
        let Some(engine) = self.engine.upgrade().filter(|it| !it.generation.is_inherited()) else {
            return Ok(());
        };
        engine.update(|context| match context.teams.by_id(self.team) {
            Some(team) if team.group.has_fault() => Err(team.group.abort_locally(call)),
            _ => Ok(()),
        })
    }
}

/// Ends `team` on every rank, or only its keyed team if there is a `key`.
fn fail(team: &Team, key: Option<Key>, error: Error) {
    match key {
        None => team.group.fail(error),
        Some(Key { opening: Some(opening), .. }) if !team.keyed.is_closed() => {
            team.keyed.abort(opening, error)
        }
        Some(_) => {}
    }
}
