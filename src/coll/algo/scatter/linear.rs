//! Linear scatter: every block comes straight from the root, whole, even if it is empty.

use crate::coll::algo::prelude::*;

/// The root sends to `window` ranks at a time.
///
/// One step, in which the root sends `(n - 1) B` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    if lane.ring.rank != call.root {
        return lane.recv(call.root, call.output.whole).await;
    }
    let sends = lane.ring.others().map(|peer| [lane.send(peer, call.input.get(peer))]);
    windowed(lane.window, sends, lane.keep(call.input.get(call.root), call.output.whole)).await
}
