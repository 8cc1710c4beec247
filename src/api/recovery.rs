//! Going on with fewer ranks, and taking new ones in.

use std::any::Any;
use std::time::Duration;

use futures::future::LocalBoxFuture;

use super::issue::downcast_output;
use super::{Comm, Op};
use crate::bootstrap::{MemberList, PeerInfo};
use crate::call::{OperationKind, Signature};
use crate::coll::Operation;
use crate::engine::AnyOutput;
use crate::error::{Error, Fallible, Reason, Result, WireResult};
use crate::fault::{Origin, Successor, successor_id};
use crate::team::{Admission, Job, RankContext, Task, Team};

/// How a team follows from the one that it replaced. All of its old ranks have the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Succession {
    /// The number that each rank had in the old team. Joiners follow these ranks.
    pub old_ranks: Vec<usize>,
    /// How many collectives every one of these ranks finished in the old team. Some may have
    /// finished more. [`Comm::collectives`] counts in the same way.
    pub completed: u64,
}

/// # Recovery
///
/// ```
/// # use unisono::{Comm, Reduce};
/// # futures::executor::block_on(async {
/// let mut comms = Comm::local(3)?;
/// drop(comms.remove(0));
/// let survivors = comms.into_iter().map(async |mut comm| {
///     assert!(comm.barrier().await.is_err());
///     comm = comm.shrink().await?;
///     assert_eq!(comm.succession().unwrap().old_ranks, [1, 2]);
///     comm.allreduce(vec![1], Reduce::Sum).await
/// });
/// assert_eq!(futures::future::try_join_all(survivors).await?, [[2], [2]]);
/// # unisono::Result::<()>::Ok(()) }).unwrap();
/// ```
impl Comm {
    /// Ends this team, whether or not it has failed, and returns a new one of the ranks that call
    /// this too, in their old order. [`succession`](Self::succession) tells who they are.
    ///
    /// All teams that derive from this one fail too, on every rank, so that no rank goes on waiting
    /// in one of those. Derive new ones from the team that this returns.
    ///
    /// It waits for ranks that are alive but late until the [deadline](Op::deadline). Leaving out a
    /// rank that may still be running takes a majority. A rank that dies meanwhile may be in the new
    /// team, which then fails in turn and can be shrunk again.
    ///
    /// # Errors
    /// [`Error::Expelled`] if the others have gone on without this rank, or may have.
    ///
    /// # Dropping
    /// Dropping the [`Op`] detaches it, and this rank then leaves the new team at once.
    #[track_caller]
    pub fn shrink(&mut self) -> Op<Comm> {
        self.regroup("shrink", |team, job| {
            Box::pin(async { Ok(made(recover(team, job, &[]).await?)) })
        })
    }

    /// Admits processes that connect with [`Config::join`](crate::Config::join) set, until the team
    /// has `size` ranks or `wait` has run out. Collective.
    ///
    /// If none came, it gives `None` and this team goes on. Otherwise it ends this team and returns
    /// the new one, in which the joiners have the highest ranks. Joiners dial every 10 ms, so allow
    /// a few times that. If a rank is lost meanwhile, it may return what `shrink` would.
    ///
    /// # Errors
    /// [`Error::Unavailable`], which leaves the team usable, if no rank can hold the rendezvous.
    /// Otherwise as any collective, and as [`shrink`](Self::shrink).
    ///
    /// # Dropping
    /// As for [`shrink`](Self::shrink).
    #[track_caller]
    pub fn grow(&mut self, size: usize, wait: Duration) -> Op<Option<Comm>> {
        let room = size.saturating_sub(self.size);
        self.regroup("grow", move |team, job| {
            Box::pin(async move { Ok(made(grow(team, job, room, wait).await?)) })
        })
    }

    /// How this team came from an earlier one, if [`shrink`](Self::shrink) or [`grow`](Self::grow)
    /// returned it.
    pub fn succession(&self) -> Option<&Succession> {
        self.succession.as_deref()
    }

    /// How many collectives this rank has finished in this team, refused ones included.
    pub fn collectives(&self) -> u64 {
        self.with_team(|team| team.group.recorder.borrow().completed).unwrap_or(0)
    }

    #[track_caller]
    fn regroup<T: 'static>(
        &mut self,
        name: &'static str,
        work: impl for<'a> FnOnce(&'a Team, &'a Job) -> LocalBoxFuture<'a, Result<AnyOutput>>
        + Send
        + 'static,
    ) -> Op<T> {
        let signature = Signature::new(OperationKind::Named(name));
        self.issue_computing(downcast_output, |call| {
            call.enqueue(signature, Task::Recover(Box::new(work)))
        })
    }
}

fn made<T: Send + 'static>(value: T) -> Option<Box<dyn Any + Send>> {
    Some(Box::new(Ok::<T, Error>(value)))
}

/// Ends the team, and forms the successor on which the survivors agree.
async fn recover(old: &Team, job: &Job, joiners: &[PeerInfo]) -> Result<Comm> {
    let successor =
        old.group.recover(job.describe(), joiners.iter().map(|it| it.identity).collect());
    let Successor { old_ranks, admits_joiners, completed } = successor.await?;
    let mut members = Vec::from_iter(old_ranks.iter().map(|&rank| old.group.peer(rank).cloned()));
    if admits_joiners {
        members.extend(old.context.members_of(joiners)?);
    }
    let communicator = if admits_joiners { None } else { old.gpu.shrink(&old_ranks) };
    let id = old.group.id;
    let key = old.context.form_announced(successor_id(id), members, Origin::Replaces(id))?;
    old.context.teams.get(key).gpu.inherit(communicator);
    let mut comm = Comm::of(&old.context, key);
    comm.succession = Some(Succession { old_ranks, completed }.into());
    Ok(comm)
}

/// Finds joiners in one collective. The agreement then settles whether they are admitted.
async fn grow(team: &Team, job: &Job, room: usize, wait: Duration) -> Result<Option<Comm>> {
    let context = team.context.clone();
    let recruiting = Task::Script(Box::new(move |operation| {
        Box::pin(
            async move { Ok(Some(Box::new(recruit(operation, &context, room, wait).await?) as _)) },
        )
    }));
    let recruited = team.run(job, recruiting).await.map_err(|error| *error)?;
    let joiners: Vec<PeerInfo> = downcast_output(recruited.expect("the script makes a list"))?;
    if joiners.is_empty() { Ok(None) } else { recover(team, job, &joiners).await.map(Some) }
}

/// Returns the joiners, with which every rank has then connected. The inner error is the same on all.
async fn recruit(
    operation: Operation<'_>,
    context: &RankContext,
    room: usize,
    wait: Duration,
) -> Fallible<Result<Vec<PeerInfo>>> {
    let (group, admission) = (operation.group, Admission(context));
    let holders = operation.allgather(u8::from(admission.can_admit_joiners())).await?;
    let Some(holder) = holders.iter().position(|&can| can == 1) else {
        return Ok(Err(no_rendezvous("it has none, or no rank is left on its machine")));
    };
    let own = group.local.info.borrow().clone();
    let info = |rank| group.peer(rank).map_or(&own, |peer| &peer.info).clone();
    let infos = Vec::from_iter((0..group.size()).map(info));

    let mut admitted: WireResult<_> = Ok(Vec::new());
    if group.rank == holder && room > 0 {
        let list = MemberList { team: successor_id(group.id), infos: infos.clone() };
        admitted =
            admission.admit_joiners(list, room, wait).await.map_err(|it| no_rendezvous(it).into());
    }
    let admitted = postcard::to_stdvec(&admitted).expect("peer infos can be encoded");
    let admitted = operation.broadcast_bytes("grow", admitted.into(), holder).await?;
    let decode = |bytes: bytes::Bytes| -> Result<Vec<PeerInfo>> {
        Ok(postcard::from_bytes::<WireResult<_>>(&bytes).map_err(no_rendezvous)??)
    };
    let joiners = match admitted.and_then(decode) {
        Ok(joiners) if !joiners.is_empty() => joiners,
        other => return Ok(other),
    };

    let connected =
        admission.connect_joiners([infos, joiners.clone()].concat(), group.size()).await;
    if let Err(error) = &connected {
        group.executor().log.warn(format!("`grow` admitted nobody: {error}"));
    }
    let is_there =
        |info: &PeerInfo| group.local.peers.get(info.identity).is_some_and(|it| !it.is_lost());
    let is_ready = connected.is_ok() && joiners.iter().all(is_there);
    let are_all_ready = !operation.allgather(u8::from(is_ready)).await?.contains(&0);
    Ok(Ok(if are_all_ready { joiners } else { Vec::new() }))
}

fn no_rendezvous(problem: impl Into<Reason>) -> Error {
    Error::unavailable("the job's rendezvous", problem)
}
