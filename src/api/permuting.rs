//! Issuing a [`Schedule`]: how the plans of [`pencil`](crate::pencil) enter the engine.

use std::sync::Arc;

use super::buffers::Buffers;
use super::issuing::Issuing;
use super::{Comm, Op};
use crate::buffer::{Buffer, KeepAlive, SendBuffer, Span};
use crate::call::Signature;
use crate::permute::{PeerTransfer, Schedule};
use crate::team::Task;

impl Comm {
    #[track_caller]
    pub(crate) fn permute<I: SendBuffer, O: Buffer>(
        &mut self,
        schedule: &Arc<Schedule>,
        signature: Signature,
        input: I,
        output: O,
    ) -> Op<(I, O)> {
        self.issue_schedule(schedule, signature, (input, output))
    }

    #[track_caller]
    pub(crate) fn permute_in_place<B: Buffer>(
        &mut self,
        schedule: &Arc<Schedule>,
        signature: Signature,
        array: B,
    ) -> Op<B> {
        self.issue_schedule(schedule, signature, array)
    }

    /// A call whose arguments were found wrong before it got here.
    #[track_caller]
    pub(crate) fn refuse<B: Buffer>(&mut self, name: &str, problem: String, buffer: B) -> Op<B> {
        self.issue_with(buffer, |issuing| issuing.refuse(name, problem))
    }

    #[track_caller]
    fn issue_schedule<B: Buffers>(
        &mut self,
        schedule: &Arc<Schedule>,
        signature: Signature,
        buffers: B,
    ) -> Op<B> {
        self.issue_with(buffers, |issuing| {
            // A codec may own anything, so the schedule's last handle must be dropped as a guard is.
            issuing
                .memory
                .keep(schedule.codec.is_some().then(|| Box::new(schedule.clone()) as KeepAlive));
            match arrays(schedule, &issuing) {
                Ok(arrays) => issuing.enqueue(signature, Task::Permute(schedule.clone(), arrays)),
                Err(problem) => issuing.refuse(signature.kind.name(), problem),
            }
        })
    }
}

/// The parts of a call's buffers that hold its input and its output.
fn arrays(schedule: &Schedule, issuing: &Issuing) -> Result<[Span; 2], String> {
    let (rank, size) = (issuing.team.group.rank, issuing.team.group.size());
    if (schedule.rank, schedule.size) != (rank, size) {
        return Err(format!(
            "the plan is for rank {} of {}, but this is rank {rank} of {size}. \
             Make a plan for this team",
            schedule.rank, schedule.size
        ));
    }
    // The two ends of a transfer must agree on whether it is coded.
    let has_moved =
        |it: &&PeerTransfer| it.leaves_host != issuing.team.group.is_on_another_host(it.peer);
    if schedule.codec.is_some()
        && let Some(PeerTransfer { peer, .. }) = schedule.transfers().find(has_moved)
    {
        return Err(format!(
            "the plan has rank {peer} on the wrong host. Make a plan for this team"
        ));
    }
    (0..2).try_for_each(|index| schedule.check_len(index, issuing.spans[index].len))?;
    Ok([0, 1].map(|index| issuing.spans[index].slice(0..schedule.lens[index])))
}
