//! One collective on device memory, and the handshake that decides who launches it.
//!
//! By default the engine launches a call on the team's own stream, once all ranks have their data.
//! The caller may instead *enqueue* it on the buffers' stream. To do so the caller first reserves
//! the call, which succeeds until the engine has taken it, and then either enqueues it or leaves it
//! to the engine after all. A call on borrowed buffers starts out reserved, because only the order
//! of its stream protects those buffers once the call has returned.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdeviceptr;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::cuda::{DeferredDrop, DeviceLocation, Fold};
use super::nccl::{Plan, SCRATCH};
use super::permute::GpuPermute;
use super::timeline::{Enqueued, TimelinePoint};
use crate::call::{Call, Collective, Signature};
use crate::element::Kind;
use crate::engine::{RequestId, until};
use crate::error::Fallible;
use crate::group::Group;
use crate::reduce::{OperatorName, Reduce};
use crate::select::Implementation;

/// The locations of the one or two buffers of a call, in the order of their regions. Those of
/// its [`DeviceCounts`] come before them.
pub(super) type Locations = Arc<DeferredDrop<SmallVec<[DeviceLocation; 2]>>>;

/// The address and the length of each of a call's buffers, by region.
#[derive(Clone, Copy)]
pub(super) struct Extents(pub [(CUdeviceptr, usize); SCRATCH.0]);

/// The counts of an alltoall that lie on the device. Each counts rows of `row_len` bytes.
#[derive(Clone, Copy)]
pub(super) struct DeviceCounts {
    /// Those of the send counts and of the receive counts.
    pub addresses: [CUdeviceptr; 2],
    pub row_len: usize,
}

/// A collective that the engine, the launch thread and the caller's thread share.
pub(super) struct GpuCall {
    pub request: RequestId,
    pub extents: Extents,
    pub locations: Locations,
    /// For a permute this is only a placeholder.
    pub call: Call,
    pub permute: Option<Arc<GpuPermute>>,
    /// No rank has any data.
    pub is_empty: bool,
    /// `None` if it will be known only when the engine reaches the call.
    pub fingerprint: Option<u64>,
    pub operator: Option<(Kind, Reduce)>,
    pub device_counts: Option<DeviceCounts>,
    pub rank: usize,
    size: usize,
    state: Mutex<LaunchState>,
    /// What the caller has enqueued the call for, and where it ends on its stream.
    on_stream: OnceLock<(Implementation, TimelinePoint)>,
}

enum LaunchState {
    Undecided,
    /// The caller may enqueue the call. If the engine is already waiting for that, it must be
    /// woken.
    Reserved {
        is_engine_waiting: bool,
    },
    /// The caller has enqueued the call. The engine takes the outcome out.
    Enqueued(Option<Fallible<Enqueued>>),
    LeftToEngine,
    Ended,
}

impl GpuCall {
    pub fn new(
        group: &Group,
        (request, fingerprint): (RequestId, Option<u64>),
        signature: &Signature,
        (call, permute): (Call, Option<Arc<GpuPermute>>),
        (extents, locations, device_counts): (Extents, Locations, Option<DeviceCounts>),
    ) -> GpuCall {
        let operator = match (signature.element.and_then(|it| it.kind), signature.operator) {
            (Some(kind), Some(OperatorName::BuiltIn(reduce))) => Some((kind, reduce)),
            _ => None,
        };
        let state = Mutex::new(match locations.iter().all(DeviceLocation::is_owned) {
            true => LaunchState::Undecided,
            false => LaunchState::Reserved { is_engine_waiting: false },
        });
        let (rank, size, is_empty) = (group.rank, group.size(), signature.count == Some(0));
        GpuCall {
            request,
            extents,
            locations,
            call,
            permute,
            is_empty,
            fingerprint,
            operator,
            device_counts,
            rank,
            size,
            state,
            on_stream: OnceLock::new(),
        }
    }

    pub fn nccl_plan(&self) -> Plan {
        self.nccl_plan_for(&self.call, self.rank, self.size)
    }

    /// The plan for a part of this call that runs among `size` of the ranks.
    pub fn nccl_plan_for(&self, part: &Call, rank: usize, size: usize) -> Plan {
        Plan::new(part, self.operator.filter(|_| part.collective.folds()), rank, size)
    }

    /// Whether this rank meets NCCL's conditions for registered memory: NCCL is given no other
    /// memory, and the offsets are those that all other ranks have too.
    pub fn is_registrable(&self) -> bool {
        use Collective::*;
        let Call { collective, input, output, .. } = &self.call;
        self.locations.iter().all(|location| location.allocation.is_some())
            && matches!(collective, Allreduce | ReduceScatter | Allgather | Broadcast | Alltoall)
            && (input.whole.offset, output.whole.offset) == (0, 0)
            && !self.nccl_plan().needs_scratch
    }

    /// Whether the call has blocks whose length only their two ends know, which the fingerprint
    /// therefore does not cover.
    pub fn has_pairwise_lengths(&self) -> bool {
        use Collective::*;
        matches!(self.call.collective, Gatherv | Scatterv | Alltoallv)
    }

    pub fn is_mean(&self) -> bool {
        matches!(self.operator, Some((_, Reduce::Avg)))
    }

    pub fn fold_of(&self, inputs: usize) -> Fold {
        let (kind, reduce) = self.operator.expect("a call that folds has an operator");
        Fold { kind, reduce, inputs }
    }

    /// Keeps the engine from launching the call. Returns false if it is too late for that.
    pub fn reserve(&self) -> bool {
        self.decide(LaunchState::Reserved { is_engine_waiting: false });
        matches!(*self.state.lock(), LaunchState::Reserved { .. })
    }

    /// Takes the call for the engine. Returns false if the caller has reserved it.
    pub fn take_for_engine(&self) -> bool {
        self.decide(LaunchState::LeftToEngine)
    }

    fn decide(&self, next: LaunchState) -> bool {
        let mut state = self.state.lock();
        matches!(*state, LaunchState::Undecided).then(|| *state = next).is_some()
    }

    /// Ends the reservation: with the outcome of enqueuing the call, or with `None` to leave it to
    /// the engine, for which its borrowed buffers must be ready. Returns whether the engine waits.
    pub fn end_reservation(&self, enqueued: Option<Fallible<Enqueued>>) -> bool {
        let mut state = self.state.lock();
        let LaunchState::Reserved { is_engine_waiting } = *state else { return false };
        if let Some(Ok(Enqueued { chosen, end, .. })) = &enqueued {
            self.on_stream.get_or_init(|| (*chosen, end.clone()));
        }
        *state = enqueued.map_or(LaunchState::LeftToEngine, |it| LaunchState::Enqueued(Some(it)));
        is_engine_waiting
    }

    /// Waits for the reservation to end. Returns the call as it was enqueued, if it was.
    pub async fn wait_for_caller(&self) -> Fallible<Option<Enqueued>> {
        let has_ended = || match &mut *self.state.lock() {
            LaunchState::Reserved { is_engine_waiting } => {
                *is_engine_waiting = true;
                false
            }
            _ => true,
        };
        until(has_ended).await;
        let LaunchState::Enqueued(outcome) = &mut *self.state.lock() else { return Ok(None) };
        outcome.take().transpose()
    }

    pub fn is_undecided(&self) -> bool {
        matches!(*self.state.lock(), LaunchState::Undecided)
    }

    pub fn is_enqueued(&self) -> bool {
        matches!(*self.state.lock(), LaunchState::Enqueued(_))
    }

    /// Whether the caller has enqueued the call for `backend`, and its stream has run it.
    pub fn has_run_through(&self, backend: Implementation) -> bool {
        self.on_stream.get().is_some_and(|(chosen, end)| *chosen == backend && end.is_reached())
    }

    /// Returns the enqueued call if the engine never took it. Dropping that releases its stream.
    pub fn end(&self) -> Option<Enqueued> {
        match std::mem::replace(&mut *self.state.lock(), LaunchState::Ended) {
            LaunchState::Enqueued(outcome) => outcome?.ok(),
            _ => None,
        }
    }
}
