//! The part of a keyed call that follows its handshake. Each such call has a task of its own.

use std::panic::AssertUnwindSafe;
use std::rc::Rc;

use futures::FutureExt;
use futures::future::{AbortHandle, Abortable};

use super::{KeyedTeams, others};
use crate::call::{Collective, OperationKind};
use crate::coll::{Backends, Operation, message_keys};
use crate::engine::AnyOutput;
use crate::error::{Error, Fallible};
use crate::group::Group;
use crate::team::{Job, Task};

/// Whether the call needs more than its handshake, which is a barrier.
pub(super) fn has_work(job: &Job, task: &Task) -> bool {
    use Collective::{Barrier, Fanin, Fanout};
    match job.signature.kind {
        OperationKind::Collective(Barrier | Fanin | Fanout) => false,
        OperationKind::Collective(_) => job.signature.count != Some(0),
        _ => matches!(task, Task::Script(_)),
    }
}

/// Runs `task` under the fingerprint `nonce`. Without a task, the ranks' signatures differ, and they
/// exchange the descriptions of their calls for the error.
pub(super) fn spawn(
    teams: Rc<KeyedTeams>,
    opening: u64,
    nonce: u64,
    job: &Job,
    task: Option<Task>,
) -> AbortHandle {
    let (group, (handle, registration)) = (teams.group.clone(), AbortHandle::new_pair());
    let job = Job { memory: job.memory.clone(), ..*job };
    let run = async move {
        let (group, backends) = (&teams.group, Backends::unordered());
        let width = job.signature.element.map_or(1, |element| element.width);
        let operation = Operation::new(group, &backends, &job.memory, nonce, width);
        let work = AssertUnwindSafe(execute(operation, &job, task)).catch_unwind();
        let outcome = Abortable::new(work, registration).await.ok().map(|outcome| match outcome {
            Ok(outcome) => outcome.map_err(|fault| group.error_for(*fault, job.describe())),
            Err(panic) => Err(group.panicked(&*panic)),
        });
        drop(job);
        teams.update(|member| member.end_run(opening, outcome));
    };
    group.executor().resume(group.executor().spawn(run));
    handle
}

async fn execute(operation: Operation<'_>, job: &Job, task: Option<Task>) -> Fallible<AnyOutput> {
    match task {
        Some(Task::Call(call, reducer)) => {
            operation.with_reducer(reducer.as_ref()).run(&call).await.map(|()| None)
        }
        Some(Task::Script(script)) => script(operation).await,
        _ => {
            let digests = operation.allgather(job.signature.digest()).await?;
            let ranks = [0, digests.iter().position(|&it| it != digests[0]).unwrap_or(0)];
            let calls = operation.allgather_bytes("mismatch", job.describe().into()).await??;
            let calls = ranks.map(|rank| String::from_utf8_lossy(&calls[rank]).into_owned());
            Err(Error::mismatch(ranks.map(|rank| operation.group.named(rank)), calls).into())
        }
    }
}

/// Has the transports drop the data of a call that has failed, so that its senders get their buffers back.
pub(super) fn discard(group: &Group, nonce: u64) {
    for peer in others(group).flat_map(|rank| group.peer(rank)) {
        message_keys(nonce).for_each(|key| peer.discard(key));
    }
}
