//! Closing a UCX worker without hurting its peers.
//!
//! Closing too soon can fail a receive that is still taking data in, and UCX complains loudly when
//! it sends to a worker that has closed. So the rank that leaves sends a farewell behind its data,
//! flushes, and says [`Message::Parting`] over its links. A peer answers in kind once it has the
//! farewell, and sends nothing more. Two ranks that leave at once take each other's for the answer.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;

use futures::future::select;

use super::{Message, Peer};
use crate::engine::{Executor, until};
use crate::transport::ucx::{Endpoint, Worker};

#[derive(Default)]
pub(super) struct Parting {
    is_said: Cell<bool>,
    is_heard: Cell<bool>,
}

/// Ends when all peers are ready for `worker` to close, or with `patience`.
pub(super) async fn part(
    worker: &Rc<Worker>,
    peers: &[Rc<Peer>],
    patience: impl Future + Unpin,
    executor: &Executor,
) {
    select(pin!(ask_all(worker, peers)), patience).await;
    // An answer that is due holds its peer, and nothing is polled after the end.
    peers.iter().filter(|peer| peer.has_parted()).for_each(|peer| peer.say_parting(false));
    executor.yield_now().await;
}

async fn ask_all(worker: &Rc<Worker>, peers: &[Rc<Peer>]) {
    // Last words may be waiting for their link.
    let is_meeting = |it: &Rc<Peer>| it.is_being_called() || it.is_linked() && it.is_yet_to_meet();
    until(|| !peers.iter().any(|peer| is_meeting(peer) || peer.is_connecting())).await;
    until(|| peers.iter().all(|peer| peer.has_parted() || !peer.probing.is_awaited())).await;
    let is_concerned =
        |peer: &&Rc<Peer>| !peer.has_parted() && peer.endpoint().is_some_and(|it| it.is_used.get());
    let peers: Vec<_> = peers.iter().filter(is_concerned).collect();
    let farewells: Vec<_> =
        peers.iter().map(|peer| peer.endpoint().and_then(Endpoint::farewell)).collect();
    let have_all_parted = || until(|| peers.iter().all(|peer| peer.has_parted()));
    select(worker.flush(), have_all_parted()).await;
    for (peer, farewell) in peers.iter().zip(&farewells) {
        peer.say_parting(farewell.is_some());
    }
    have_all_parted().await;
}

impl Peer {
    pub(super) fn hear_parting(self: Rc<Self>, has_farewell: bool, executor: &Executor) {
        self.parting.is_heard.set(true);
        let is_due = move |peer: &Peer| {
            let has_all = !has_farewell || peer.endpoint().is_none_or(Endpoint::has_left);
            has_all || peer.parting.is_said.get() || peer.is_gone()
        };
        executor.resume(executor.spawn(async move {
            until(|| is_due(&self)).await;
            self.say_parting(false);
        }));
    }

    fn say_parting(&self, has_farewell: bool) {
        if !self.parting.is_said.replace(true) && !self.is_gone() {
            self.tell(Message::Parting { has_farewell });
        }
    }

    /// Whether this rank is to send it nothing more through UCX.
    pub(super) fn is_parting(&self) -> bool {
        self.parting.is_said.get() || self.has_parted()
    }

    fn has_parted(&self) -> bool {
        self.parting.is_heard.get() || self.is_gone()
    }
}
