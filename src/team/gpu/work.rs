//! A collective on device memory, and who puts it on the GPU.
//!
//! As a rule the engine does, once all ranks have their data. Until then its caller may reserve it,
//! to launch it [ahead](super::ahead) on the caller's own stream.

use std::sync::Arc;

use parking_lot::Mutex;

use super::ahead::Launch;
use super::device::Extents;
use super::{Claims, Permuting};
use crate::call::Signature;
use crate::call::{Call, Collective};
use crate::element::Kind;
use crate::engine::{RequestId, until};
use crate::error::Fallible;
use crate::gpu::cuda::Fold;
use crate::gpu::nccl::Plan;
use crate::reduce::{OperatorName, Reduce};
use crate::team::Team;

pub(crate) struct Work {
    pub request: RequestId,
    pub claims: Claims,
    pub(super) call: Call,
    pub permuting: Option<Arc<Permuting>>,
    /// No rank has any data.
    pub(super) is_empty: bool,
    /// How many splits the team was given before it.
    pub(super) divisions: u64,
    operator: Option<(Kind, Reduce)>,
    rank: usize,
    size: usize,
    stage: Mutex<Stage>,
}

enum Stage {
    Open,
    /// The engine may have come to it already, and then needs waking.
    Reserved {
        is_awaited: bool,
    },
    /// By the caller. The engine takes the outcome.
    Launched(Option<Fallible<Launch>>),
    /// The engine launches it, if it has not yet.
    Driven,
    Ended,
}

impl Work {
    pub fn new(
        team: &Team,
        request: RequestId,
        signature: &Signature,
        (call, permuting): (Call, Option<Arc<Permuting>>),
        claims: Claims,
    ) -> Arc<Work> {
        let operator = match (signature.element.and_then(|it| it.kind), signature.operator) {
            (Some(kind), Some(OperatorName::BuiltIn(reduce))) => Some((kind, reduce)),
            _ => None,
        };
        let stage = if claims.iter().all(|it| it.is_owned()) {
            Stage::Open
        } else {
            Stage::Reserved { is_awaited: false }
        };
        let (rank, size, is_empty) = (team.rank, team.size(), signature.count == Some(0));
        Arc::new(Work {
            request,
            claims,
            call,
            permuting,
            is_empty,
            divisions: team.gpu.divisions.get(),
            operator,
            rank,
            size,
            stage: stage.into(),
        })
    }

    pub(super) fn extents(&self) -> Extents {
        Extents::of(&self.claims)
    }

    pub(super) fn plan(&self) -> Plan {
        self.plan_for(&self.call, self.rank, self.size)
    }

    /// For a call that is a part of this one.
    pub(super) fn plan_for(&self, call: &Call, rank: usize, size: usize) -> Plan {
        Plan::new(call, self.operator.filter(|_| call.collective.folds()), rank, size)
    }

    /// Whether NCCL's terms for registered memory are met, if they are on all ranks: it gets no other
    /// memory, and the offsets agree.
    pub(super) fn is_registrable(&self) -> bool {
        use Collective::*;
        let Call { collective, input, output, .. } = &self.call;
        self.claims.iter().all(|claim| claim.allocation.is_some())
            && matches!(collective, Allreduce | ReduceScatter | Allgather | Broadcast | Alltoall)
            && (input.whole.offset, output.whole.offset) == (0, 0)
            && !self.plan().needs_scratch
    }

    pub(super) fn is_mean(&self) -> bool {
        matches!(self.operator, Some((_, Reduce::Avg)))
    }

    pub(super) fn fold_of(&self, inputs: usize) -> Fold {
        let (kind, reduce) = self.operator.expect("a call that folds has an operator");
        Fold { kind, reduce, inputs }
    }

    /// Keeps the engine from launching it. Returns whether that was in time.
    pub fn reserve(&self) -> bool {
        let mut stage = self.stage.lock();
        if let Stage::Open = *stage {
            *stage = Stage::Reserved { is_awaited: false };
        }
        matches!(*stage, Stage::Reserved { .. })
    }

    /// Leaves a reserved one to the engine after all. Its borrowed buffers must be ready.
    pub fn decline(&self) {
        self.leave_reserve(Stage::Driven);
    }

    /// Returns whether the engine is waiting for this.
    pub(super) fn note_launch(&self, launch: Fallible<Launch>) -> bool {
        self.leave_reserve(Stage::Launched(Some(launch)))
    }

    fn leave_reserve(&self, next: Stage) -> bool {
        let mut stage = self.stage.lock();
        let Stage::Reserved { is_awaited } = *stage else { return false };
        *stage = next;
        is_awaited
    }

    /// Ends when the caller has launched or declined it.
    pub(super) fn await_caller(&self) -> impl Future<Output = ()> {
        until(|| {
            let Stage::Reserved { is_awaited } = &mut *self.stage.lock() else { return true };
            *is_awaited = true;
            false
        })
    }

    pub fn is_launched(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Launched(_))
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Open)
    }

    pub(super) fn is_reserved(&self) -> bool {
        matches!(*self.stage.lock(), Stage::Reserved { .. })
    }

    /// Takes it for the engine, and returns true, unless the caller has reserved it.
    pub(super) fn take_if_open(&self) -> bool {
        let mut stage = self.stage.lock();
        let is_open = matches!(*stage, Stage::Open);
        if is_open {
            *stage = Stage::Driven;
        }
        is_open
    }

    /// The caller's launch, if it made one.
    pub(super) fn take_launch(&self) -> Fallible<Option<Launch>> {
        let Stage::Launched(launch) = &mut *self.stage.lock() else { return Ok(None) };
        launch.take().transpose()
    }

    /// Returns the caller's launch if nobody has taken it. Dropping that releases its stream.
    pub(super) fn end(&self) -> Option<Launch> {
        match std::mem::replace(&mut *self.stage.lock(), Stage::Ended) {
            Stage::Launched(launch) => launch?.ok(),
            _ => None,
        }
    }
}
