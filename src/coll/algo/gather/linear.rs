//! Linear gather: every block goes straight to the root, whole, even if it is empty.

use crate::coll::algo::prelude::*;

/// The root receives from `window` ranks at a time.
///
/// One step, in which the root receives `(n - 1) B` bytes.
pub async fn run(lane: &Lane<'_, impl CollectiveContext>, call: &Call) -> Fallible {
    if lane.ring.rank != call.root {
        return lane.send(call.root, call.input.whole).await;
    }
    let receives = lane.ring.others().map(|peer| [lane.recv(peer, call.output.get(peer))]);
    windowed(lane.window, receives, lane.keep(call.input.whole, call.output.get(call.root))).await
}
