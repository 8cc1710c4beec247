//! Keeping the calls that the library makes for one purpose from pairing with a peer's other calls.

use super::Comm;
use super::issue::unbox;
use crate::call::{OperationKind, Signature};

impl Comm {
    /// Takes a place in the team's order under `name`, and sends nothing. A call's fingerprint
    /// covers all calls before it, so the next collective is a mismatch unless every rank did this.
    #[track_caller]
    pub(crate) fn mark_order(&mut self, name: &'static str) {
        let signature = Signature::new(OperationKind::Named(name));
        let marking: super::Op<()> = self.issue_computing(unbox, |call| {
            call.script(signature, |_| Box::pin(async { Ok(crate::Result::Ok(())) }))
        });
        drop(marking);
    }
}

/// Guards a future that makes several collectives. If the future is dropped before it has ended,
/// the peers go on with the rest of them. The guard then marks the order, so that those calls give
/// a mismatch and do not take the data of this rank's next calls.
pub(crate) struct Sequence<'a> {
    pub comm: &'a mut Comm,
    /// What a mismatch calls the dropped future. `None` once the future has ended.
    name: Option<&'static str>,
}

impl<'a> Sequence<'a> {
    pub fn begin(comm: &'a mut Comm, name: &'static str) -> Sequence<'a> {
        Sequence { comm, name: Some(name) }
    }

    pub fn end(mut self) {
        self.name = None;
    }
}

impl Drop for Sequence<'_> {
    fn drop(&mut self) {
        if let Some(name) = self.name {
            self.comm.mark_order(name);
        }
    }
}
