//! The collective in which a team finds joiners and connects with them.
//!
//! The ranks choose one of them, if possible on the rendezvous's machine. That rank waits for joiners and
//! broadcasts who came. Their future neighbours connect with them, and all ranks tell each other whether
//! that has worked. If not, all refuse these joiners, and the chosen rank waits again for the rest of its
//! time. Whether the joiners are admitted is for the [agreement](crate::fault) that follows to settle.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::issue::unbox;
use crate::bootstrap::joiners::Offer;
use crate::bootstrap::{MemberList, PeerInfo, Survivors};
use crate::coll::Operation;
use crate::error::{Error, Fallible, Reason, Result, WireResult};
use crate::fault::successor_id;
use crate::team::{Admission, Job, RankContext, Task, Team};

/// What a team looks for.
pub(super) struct Search {
    pub room: usize,
    pub wait: Duration,
    /// As in the [`MemberList`].
    pub vacancies: Vec<usize>,
    pub survivors: Option<Survivors>,
}

/// Returns the joiners, of which every rank then knows.
///
/// [`Error::Unavailable`] is the same on all ranks, and leaves the team usable.
pub(super) async fn recruit(team: &Team, job: &Job, search: Search) -> Result<Vec<PeerInfo>> {
    let (context, found) = (team.context.clone(), Rc::new(RefCell::default()));
    let joiners = found.clone();
    let script = Task::Script(Box::new(move |operation| {
        Box::pin(async move {
            Ok(Some(Box::new(find(operation, &context, search, &joiners).await?) as _))
        })
    }));
    let outcome = team.run(job, script).await.map_err(|error| *error);
    let outcome = outcome.and_then(|it| unbox(it.expect("the script has an output")));
    let joiners: Vec<PeerInfo> = found.take();
    outcome.inspect_err(|_| Admission(&team.context).refuse(&joiners)).map(|()| joiners)
}

/// Keeps the joiners in `found` from the moment that this rank knows of them, so that they can be
/// refused if the collective is cancelled.
async fn find(
    operation: Operation<'_>,
    context: &RankContext,
    Search { room, wait, vacancies, survivors }: Search,
    found: &RefCell<Vec<PeerInfo>>,
) -> Fallible<Result<()>> {
    let (group, admission) = (operation.group, Admission(context));
    let fitness = operation.allgather(admission.fitness()).await?;
    let Some(recruiter) = [2, 1].iter().find_map(|best| fitness.iter().position(|it| it == best))
    else {
        return Ok(Err(no_rendezvous("the team was formed without one")));
    };
    let infos = group.with_infos(|infos| infos.iter().copied().cloned().collect());
    let list = MemberList { team: successor_id(group.id), infos, vacancies, survivors };
    let (start, mut wait_left) = (Instant::now(), Some(wait));
    loop {
        let mut admitted: WireResult<_> = Ok(Vec::new());
        if let Some(wait) = wait_left.filter(|_| group.rank == recruiter && room > 0) {
            let admitting = admission.admit_joiners(Offer { list: list.clone(), room, wait });
            admitted = admitting.await.map_err(|it| no_rendezvous(it).into());
        }
        let admitted = postcard::to_stdvec(&admitted).expect("peer infos can be encoded");
        let admitted = operation.broadcast_bytes("grow", admitted.into(), recruiter).await?;
        let decode = |bytes: bytes::Bytes| -> Result<Vec<PeerInfo>> {
            Ok(postcard::from_bytes::<WireResult<_>>(&bytes).map_err(no_rendezvous)??)
        };
        let joiners = match admitted.and_then(decode) {
            Ok(joiners) if !joiners.is_empty() => joiners,
            other => return Ok(other.map(drop)),
        };
        found.replace(joiners.clone());

        let infos = [&list.infos[..], &joiners].concat();
        let connected = admission.connect_joiners(infos, group.rank, group.size()).await;
        if let Err(error) = &connected {
            group.executor().log.warn(format!("the team could not admit its joiners: {error}"));
        }
        let is_there =
            |info: &PeerInfo| group.local.peers.get(info.identity).is_some_and(|it| !it.is_lost());
        let is_ready = connected.is_ok() && joiners.iter().all(is_there);
        if !operation.allgather(u8::from(is_ready)).await?.contains(&0) {
            return Ok(Ok(()));
        }
        admission.refuse(&found.take());
        wait_left = wait.checked_sub(start.elapsed());
    }
}

fn no_rendezvous(problem: impl Into<Reason>) -> Error {
    Error::unavailable("the job's rendezvous", problem)
}
