//! A collective's place in the order of its team.
//!
//! Every collective takes the same three steps, on the fast path and in the engine alike. It finds
//! its [`Place`], which gives it a number and a fingerprint. It [begins](Place::begin), which enters
//! it in the flight recorder and makes its fingerprint the start of the next one. And it
//! [completes](Place::complete), which peers in shared memory can see. The fast path tries the call
//! between the first two steps, so a call that it gives up has left no mark, and the engine finds the
//! same place again.

use crate::call::{Caller, OperationKind, Signature};
use crate::coll::Backends;
use crate::group::Group;

#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    group: &'a Group,
    signature: &'a Signature,
    /// Collectives count from 1.
    pub number: u64,
    pub fingerprint: u64,
    /// Whether the call is on host memory and has no elements, so that there is nothing to run.
    pub is_empty: bool,
    /// Whether a barrier must come first. The flight recorder asks for one after many collectives in
    /// which this rank has not heard from all others. An empty call gets one too, so that a count of
    /// 0 against a count of 8 is noticed on both sides.
    pub needs_barrier: bool,
}

impl<'a> Place<'a> {
    /// The place of the team's next collective, if that has `signature`.
    #[inline(always)]
    pub fn next(group: &'a Group, signature: &'a Signature) -> Place<'a> {
        let recorder = group.recorder.borrow();
        let (fingerprint, must_agree) = recorder.next(signature);
        let is_empty = signature.count == Some(0)
            && matches!(signature.kind, OperationKind::Collective(_))
            && !signature.is_on_device;
        let (number, needs_barrier) = (recorder.completed + 1, must_agree || is_empty);
        Place { group, signature, number, fingerprint, is_empty, needs_barrier }
    }

    /// Whether the team has failed so that this collective cannot finish.
    #[inline(always)]
    pub fn is_forbidden(self) -> bool {
        self.group.forbids(self.number)
    }

    #[inline(always)]
    pub fn begin(self, caller: Caller) {
        self.group.recorder.borrow_mut().begin(self.fingerprint, self.signature, caller);
    }

    #[inline(always)]
    pub fn complete(self, backends: &Backends) {
        let mut recorder = self.group.recorder.borrow_mut();
        recorder.complete(self.needs_barrier || self.signature.synchronises());
        if let Some(control_block) = backends.shared_memory.control_block() {
            control_block.record_completed(recorder.completed);
        }
    }
}
