//! A team as the scope of messages. Any fault fails the whole team.

use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::{Incident, Messages, Notice, P2pCall, Scope};
use crate::error::{Error, Fault, Rank};
use crate::fault::Layer;
use crate::group::{Group, LocalRank};
use crate::observe::{Counters, Timeline};
use crate::transport::Peer;

impl Scope for Group {
    fn id(&self) -> u64 {
        self.id
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        Group::size(self)
    }

    fn local(&self) -> &Rc<LocalRank> {
        &self.local
    }

    fn peer(&self, rank: usize) -> Option<Rc<Peer>> {
        Group::peer(self, rank).cloned()
    }

    fn is_gone(&self, rank: usize) -> bool {
        Group::is_gone(self, rank)
    }

    fn has_left(&self, rank: usize) -> bool {
        self.has_left_in_order(rank)
    }

    fn named(&self, rank: usize) -> Rank {
        Group::named(self, rank)
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }

    fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    fn notify(&self, rank: usize, notice: Notice) {
        self.send_control(rank, Layer::P2p, &notice);
    }

    fn has_failed(&self) -> bool {
        self.has_fault()
    }

    fn abort(&self, call: &P2pCall) -> Error {
        self.abort_locally(call)
    }

    fn handle<'a>(&'a self, messages: &'a Messages, incident: Incident) -> LocalBoxFuture<'a, ()> {
        let Incident { rank, fault, call } = incident;
        // A rank that leaves in good order may break its connections. That is no fault if this rank
        // has all of its messages, and was only listening in case more came.
        let is_harmless = move |fault: &Fault| {
            let has_left = matches!(fault, Fault::Lost { .. }) && self.has_left_in_order(rank);
            has_left && call.is_none() && messages.matcher.borrow_mut().has_all_from(rank)
        };
        let handle = async move {
            self.await_explanation(&fault, || self.has_fault() || is_harmless(&fault)).await;
            if !is_harmless(&fault) {
                self.record_fault(*fault, call.map_or("a message".into(), |it| it.to_string()));
            }
        };
        handle.boxed_local()
    }
}
