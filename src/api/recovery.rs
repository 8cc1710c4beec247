//! Going on with fewer ranks, and taking new ones in.
//!
//! `shrink` is one agreement on who has survived. `grow` is a collective that
//! [finds joiners](super::recruiting), and then an agreement that admits them.
//!
//! `recover` is a `shrink` to an *interim* team, which the user never sees, and then a `grow` of that.
//! A collective can succeed on one rank and fail on another, so the interim team always ends in an
//! agreement, even if nobody came. All ranks then choose their next step from its decision alone: they
//! start over if it has lost a rank and admitted nobody, and otherwise they return. So joiners are
//! admitted only by the last step, and need know nothing of the others.

use std::any::Any;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::future::LocalBoxFuture;

use super::issue::unbox;
use super::recruiting::{Search, recruit};
use super::succession::vacancies;
use super::{Comm, Op, Succession};
use crate::bootstrap::{PeerInfo, Survivors};
use crate::call::{OperationKind, Signature};
use crate::engine::AnyOutput;
use crate::error::{Error, Result};
use crate::fault::{Origin, Successor, successor_id};
use crate::team::{Admission, Job, Task, Team};
use crate::transport::Peer;

/// For how long at least `recover` waits when it starts over, so that refused joiners can come back.
const SECOND_CHANCE: Duration = Duration::from_secs(2);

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
    /// Such a team gives [`Error::PeerLost`] if the lost rank was in it, and otherwise [`Error::Aborted`].
    /// A wait in any other team is aborted once it and this call have waited for each other for
    /// [`timeout`](crate::Config::timeout). `SharedBuf`s stay valid.
    ///
    /// It waits for ranks that are alive but late until the [deadline](Op::deadline). Leaving out a
    /// rank that may still be running takes a majority. A rank that dies meanwhile may be in the new
    /// team, which then fails in turn and can be shrunk again.
    ///
    /// The majority is more than half of the team, not counting ranks that are known to have ended before
    /// they called this. It is counted in one team, so two teams of the same ranks that are shrunk apart
    /// may come to different results. A rank that was left out is cut off from all teams that it shared
    /// with the survivors. It may wake and read shared memory, so each survivor keeps the failed team's
    /// part of that, up to about 5 MiB, until that rank has ended.
    ///
    /// # Errors
    /// [`Error::Expelled`] if the others have gone on without this rank, or may have.
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches it, and this rank then leaves the new team at once.
    #[track_caller]
    pub fn shrink(&mut self) -> Op<Comm> {
        let places = self.places();
        self.issue_recovery("shrink", |team, job| {
            Box::pin(async { Ok(made(replace(team, job, &[], places).await?)) })
        })
    }

    /// Admits restarted ranks, and processes with [`Config::join`](crate::Config::join) set, until the team
    /// has `size` ranks or `wait` has run out. Collective.
    ///
    /// If none came, it gives `None` and this team goes on. Otherwise it ends this team and returns
    /// the new one, in which the joiners have the highest ranks. Joiners dial every 10 ms, so allow
    /// a few times that. If a rank is lost meanwhile, it may return what `shrink` would.
    /// A joiner that freezes just as it is admitted holds this up for [`timeout`](crate::Config::timeout).
    ///
    /// On several machines, the one that the rendezvous names needs a rank of the team, a new rank 0, or a
    /// joiner without a `RANK`. If the team has no rank there and that machine does not answer, the call
    /// takes half a second longer. Teams from [`local`](Self::local) and
    /// [`connect_through`](Self::connect_through) have no rendezvous.
    ///
    /// # Errors
    /// [`Error::Unavailable`], which leaves the team usable, if the team has no rendezvous or cannot
    /// listen at it.
    /// Otherwise as any collective, and as [`shrink`](Self::shrink).
    ///
    /// # Cancel safety
    /// As for [`shrink`](Self::shrink).
    #[track_caller]
    pub fn grow(&mut self, size: usize, wait: Duration) -> Op<Option<Comm>> {
        let (room, places) = (size.saturating_sub(self.size), self.places());
        let search = Search { room, wait, vacancies: self.vacancies.clone(), survivors: None };
        self.issue_recovery("grow", move |team, job| {
            Box::pin(async move {
                Ok(made(match &recruit(team, job, search).await?[..] {
                    [] => None,
                    joiners => Some(replace(team, job, joiners, places).await?),
                }))
            })
        })
    }

    /// [Shrinks](Self::shrink) the team, and then admits replacements until it is whole again or `wait`
    /// has run out. The ranks of the new team come in the job's order, so once the job's team is whole,
    /// each rank's number is its [number in the job](super::Job::rank).
    ///
    /// A team is whole when it has all the ranks of the job that it, or any team that it has replaced,
    /// ever had. So a team that comes back short can call this again, as when
    /// [`membership`](super::Job::membership) reports that a replacement is waiting. It works on a
    /// healthy team too, and does not wait if that is whole.
    ///
    /// A replacement gets the same team and the same [`succession`](Self::succession) from
    /// [`from_env`](Self::from_env), and goes on with the next collective. If a rank is lost during the
    /// wait, the others wait for its replacement too. One that is lost at the very end may be in the new
    /// team, which then fails in turn and can be recovered again. If the team has no rendezvous, or
    /// a frozen rank still holds its address, this warns and returns the shrunk team.
    ///
    /// A team from [`split`](Self::split) takes in only its own ranks of the job, and is then its
    /// replacements' first `Comm`. A joiner keeps its `RANK` if that is vacant, and otherwise gets the lowest
    /// vacancy. One for which the team has no vacancy goes on waiting.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use unisono::{Comm, Error, Reduce, Result};
    /// async fn total(comm: &mut Comm, part: u64) -> Result<u64> {
    ///     loop {
    ///         match comm.allreduce(vec![part], Reduce::Sum).await {
    ///             Err(Error::PeerLost { .. }) => *comm = comm.recover(Duration::from_secs(10)).await?,
    ///             sums => return Ok(sums?[0]),
    ///         }
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    /// As [`shrink`](Self::shrink).
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches it, and this rank then leaves the new team at once. In `select!` or
    /// under a timeout, give them `&mut op`.
    #[track_caller]
    pub fn recover(&mut self, wait: Duration) -> Op<Comm> {
        let places = self.places();
        self.issue_recovery("recover", move |team, job| {
            Box::pin(async move { Ok(made(recover(team, job, places, wait).await?)) })
        })
    }

    /// How this team came from an earlier one, if [`shrink`](Self::shrink), [`grow`](Self::grow) or
    /// [`recover`](Self::recover) returned it. A joiner has this only if `recover` admitted it.
    pub fn succession(&self) -> Option<&Succession> {
        self.succession.as_deref()
    }

    /// How many collectives this rank has finished in this team, refused ones included.
    pub fn collectives(&self) -> u64 {
        self.with_team(|team| team.group.recorder.borrow().completed).unwrap_or(0)
    }

    #[track_caller]
    fn issue_recovery<T: 'static>(
        &mut self,
        name: &'static str,
        work: impl for<'a> FnOnce(&'a Team, &'a Job) -> LocalBoxFuture<'a, Result<AnyOutput>>
        + Send
        + 'static,
    ) -> Op<T> {
        let signature = Signature::new(OperationKind::Named(name));
        self.issue_computing(unbox, |call| call.enqueue(signature, Task::Recover(Box::new(work))))
    }
}

fn made<T: Send + 'static>(value: T) -> Option<Box<dyn Any + Send>> {
    Some(Box::new(Ok::<T, Error>(value)))
}

/// The members of a team, with `None` for this rank.
type Members = Vec<Option<Rc<Peer>>>;

/// Ends the team, and agrees on its successor. Returns that team's members, with the joiners last.
async fn agree(old: &Team, job: &Job, joiners: &[PeerInfo]) -> Result<(Members, Survivors)> {
    let identities = joiners.iter().map(|it| it.identity).collect();
    let Successor { old_ranks, admits_joiners, completed } =
        old.group.recover(job.describe(), identities).await?;
    let old_ranks = Vec::from_iter(old_ranks.find(0..old.group.size(), true));
    let mut members = Vec::from_iter(old_ranks.iter().map(|&rank| old.group.peer(rank).cloned()));
    match admits_joiners {
        true => members.extend(old.context.members_of(joiners)?),
        false => Admission(&old.context).refuse(joiners),
    }
    Ok((members, Survivors { old_ranks, completed }))
}

/// Forms the successor of `old`, and returns its key.
fn form(old: &Team, members: Members) -> Result<usize> {
    let id = old.group.id;
    old.context.form_announced(successor_id(id), members, Origin::Replaces(id))
}

/// Replaces the team with one of its survivors in their old order, and then the joiners.
async fn replace(old: &Team, job: &Job, joiners: &[PeerInfo], places: Vec<usize>) -> Result<Comm> {
    let (members, survivors) = agree(old, job, joiners).await?;
    let succession = survivors.followed_by_joiners(members.len());
    let key = form(old, members)?;
    Ok(Comm::of(&old.context, key).succeeding(Some(succession), places))
}

async fn recover(old: &Team, job: &Job, places: Vec<usize>, wait: Duration) -> Result<Comm> {
    let own_rank = old.group.job_rank(old.group.rank);
    let job_rank = |member: &Option<Rc<Peer>>| member.as_ref().map_or(own_rank, |it| it.info.rank);
    // `step` counts the survivors in the latest team, and `overall` counts them in the user's.
    let (mut members, mut step) = agree(old, job, &[]).await?;
    let (mut overall, mut interim) = (step.clone(), None::<Interim>);
    let (start, mut wait_left) = (Instant::now(), wait);
    let mut is_short = members.len() < places.len();
    while is_short {
        let vacancies = vacancies(&places, members.iter().map(job_rank));
        let key = form(interim.as_ref().map_or(old, |it| &it.team), members)?;
        let team = &interim.insert(Interim::new(old.context.teams.get(key), job)).team;
        let survivors = Some(overall.clone());
        let search = Search { room: vacancies.len(), wait: wait_left, vacancies, survivors };
        let joiners = recruit(team, job, search).await.unwrap_or_else(|error| {
            if let Error::Unavailable { .. } = error {
                team.group.executor().log.warn(format!("`recover` can admit nobody: {error}"));
            }
            Vec::new()
        });
        (members, step) = agree(team, job, &joiners).await?;
        overall.old_ranks = step.old_ranks.iter().map(|&rank| overall.old_ranks[rank]).collect();
        is_short = members.len() < team.group.size();
        wait_left = wait.saturating_sub(start.elapsed()).max(wait.min(SECOND_CHANCE));
    }
    let succession = overall.in_job_order(&mut members, job_rank);
    let key = form(interim.as_ref().map_or(old, |it| &it.team), members)?;
    Ok(Comm::of(&old.context, key).succeeding(Some(succession), places))
}

/// A team that `recover` has formed for its own use. It has no `Comm`, so dropping this leaves it.
struct Interim<'a> {
    team: Rc<Team>,
    recovery: &'a Job,
}

impl<'a> Interim<'a> {
    fn new(team: Rc<Team>, recovery: &'a Job) -> Interim<'a> {
        team.queue.host_recovery(recovery);
        Interim { team, recovery }
    }
}

impl Drop for Interim<'_> {
    fn drop(&mut self) {
        let Team { group, queue, .. } = &*self.team;
        let (request, memory) = group.executor().requests.issue();
        group.executor().requests.detach(request, Vec::new());
        let job = Job { request, memory, issued_at: group.local.now(), ..*self.recovery };
        queue.push(job, Task::Leave { confirms: false, has_panicked: false });
    }
}
