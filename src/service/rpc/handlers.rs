//! The table through which a cancellation finds its handler.
//!
//! Any server of a rank may receive a call's cancellation, even one that was started from another
//! [`Rpc`](super::Rpc) with the same name. So the whole process has one table. That server may also
//! see the cancellation before the server with the request has started the handler. The table
//! therefore remembers the latest cancellations that found no handler.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use futures::future::AbortHandle;
use parking_lot::Mutex;

use crate::api::Job;
use crate::bootstrap::PeerId;

/// Most cancellations that find no handler came after it had finished, so old ones can be forgotten.
const KEPT_CANCELLATIONS: usize = 4096;

static TABLE: Mutex<Table> = Mutex::new(Table {
    running: BTreeMap::new(),
    cancelled: BTreeSet::new(),
    cancelled_in_order: VecDeque::new(),
});

struct Table {
    running: BTreeMap<CallId, AbortHandle>,
    cancelled: BTreeSet<CallId>,
    cancelled_in_order: VecDeque<CallId>,
}

/// Names a call among all that the ranks of this process serve.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CallId {
    pub server: PeerId,
    /// The caller's rank in the job.
    pub rank: usize,
    pub caller: PeerId,
    pub reply_tag: u64,
}

/// Adds a call's handler, or aborts it if the call has already been cancelled.
pub(super) fn insert(call: CallId, handler: AbortHandle) {
    let mut table = TABLE.lock();
    match table.cancelled.remove(&call) {
        // The handler has not been polled, so this wakes nobody under the lock.
        true => handler.abort(),
        false => _ = table.running.insert(call, handler),
    }
}

/// Takes a call's handler out. Returns false if the call has been cancelled.
pub(super) fn remove(call: CallId) -> bool {
    let handler = TABLE.lock().running.remove(&call);
    handler.is_some()
}

pub(super) fn cancel(call: CallId) {
    let mut table = TABLE.lock();
    if let Some(handler) = table.running.remove(&call) {
        drop(table);
        return handler.abort();
    }
    table.cancelled.insert(call);
    table.cancelled_in_order.push_back(call);
    if table.cancelled_in_order.len() > KEPT_CANCELLATIONS {
        table.cancelled_in_order.pop_front().inspect(|oldest| _ = table.cancelled.remove(oldest));
    }
}

/// Cancels the calls to the rank of `job` from processes that no longer have `rank`.
pub(super) fn cancel_orphans(job: &Job, rank: usize) {
    let bound = |id| CallId { server: job.identity(), rank, caller: id, reply_tag: id };
    let calls =
        Vec::from_iter(TABLE.lock().running.range(bound(0)..=bound(u64::MAX)).map(|it| *it.0));
    // This comes second, or another server might just have begun a call from a later holder.
    let holder = job.holder_of(rank);
    calls.into_iter().filter(|call| Some(call.caller) != holder).for_each(cancel);
}
