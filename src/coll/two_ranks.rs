//! The fast path of a short collective between two ranks over TCP.
//!
//! With two ranks, the usual algorithms for short data all send at most one message each way. Sending
//! and receiving those inside the call saves the request, the task and the algorithm's future, which
//! on loopback take a sixth of the time. The messages are the algorithm's own, so the peer may take
//! either way. If the peer's message is late, the call is issued as usual, with its buffers untouched,
//! and the transport skips the send that has been made.

use super::backends::Backends;
use super::host_context::{message_key, query};
use crate::buffer::{CallerBuffers, Regions};
use crate::call::{Call, Collective};
use crate::group::Group;
use crate::reduce::Reducer;
use crate::select::{Implementation, Method};

/// Returns whether the call has finished.
#[inline]
pub(crate) fn try_two_ranks(
    (group, backends): (&Group, &Backends),
    call: &Call,
    (reducer, memory): (Option<&Reducer>, &CallerBuffers),
    fingerprint: u64,
) -> bool {
    use {Collective::*, Method::*};
    let (own, other, key) = (group.rank, 1 - group.rank, message_key(fingerprint, 0));
    let Some(endpoint) = group.peer(other).and_then(|peer| peer.tcp_endpoint()) else {
        return false;
    };
    let chosen = backends.select(group, query(call, reducer, 2));
    let Implementation::Messages(algorithm) = chosen else { return false };
    let (input, output) = (&call.input, &call.output);
    // What this rank sends, where the peer's data or the fold goes, and this rank's own part.
    let (sent, into, kept) = match (call.collective, algorithm.method) {
        _ if input.whole.len.max(output.whole.len) > algorithm.segment => return false,
        (Barrier | Allreduce, Knomial) => {
            (Some(input.whole), Some(output.whole), Some(input.whole))
        }
        (Broadcast, Knomial | Linear) if call.root == own => (Some(output.whole), None, None),
        (Broadcast, Knomial | Linear) => (None, Some(output.whole), None),
        (ReduceScatter, Pairwise) => {
            (Some(input.get(other)), Some(output.whole), Some(input.get(own)))
        }
        (Allgather, Pairwise) => (Some(input.whole), Some(output.get(other)), Some(input.whole)),
        (Alltoall, Pairwise) => {
            (Some(input.get(other)), Some(output.get(other)), Some(input.get(own)))
        }
        _ => return false,
    };
    // SAFETY: the span is the caller's input, and the call has not returned.
    if sent.is_some_and(|span| !endpoint.try_send(key, unsafe { memory.bytes(span) })) {
        return false;
    }
    if let Some(into) = into {
        let take = |theirs: &[u8]| match reducer.zip(kept) {
            Some((reducer, kept)) => {
                let mut parts = [theirs.as_ptr(); 2];
                parts[own] = memory.address(kept);
                // SAFETY: all three have this length, and `into` is this rank's part or overlaps none.
                unsafe { reducer.fold(&parts, None, memory.address(into), into.len) };
            }
            None => {
                // SAFETY: the message is as long as `into`, and lies in the transport's buffer.
                unsafe { memory.fill(into, theirs.as_ptr()) };
                kept.filter(|it| !it.is_empty())
                    .inspect(|&kept| memory.copy(kept, output.get(own)));
            }
        };
        if !endpoint.try_recv((key, into.len), take) {
            sent.inspect(|_| endpoint.skip_next_send(key));
            return false;
        }
    }
    sent.inspect(|span| group.count_sent(other, span.len));
    group.counters.count_run(call.collective, chosen);
    true
}
