//! Another rank, and the ways to it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::Either;
use tokio::sync::mpsc::UnboundedSender;

use super::parting::Parting;
use super::{Loss, Message};
use crate::bootstrap::{Card, Identity, Link};
use crate::buffer::{Memory, Span};
use crate::engine::Doorbell;
use crate::shm::{self, Channel, Introduction, Neighbour};
use crate::sys::Segment;
use crate::transport::Wire;
use crate::ucx::{self, Endpoint};

/// How many lanes the algorithms use.
const LANES: u8 = 2;

/// How control messages reach a peer.
pub(crate) enum Line {
    Link(Arc<Link>),
    /// It shares this process. Messages go with this rank's identity.
    Local(Identity, UnboundedSender<(Identity, Message)>),
}

/// What one rank gives another so that it can pass data.
pub(crate) enum Offer {
    Shared(SharedOffer),
    Ucx(Vec<u8>),
}

pub(crate) struct SharedOffer {
    pub segment: Arc<Segment>,
    pub doorbell: Arc<Doorbell>,
    pub introduction: Introduction,
}

pub(super) enum Route {
    Shared(Rc<Neighbour>, Rc<Channel>),
    Ucx(Endpoint),
}

pub(crate) struct Peer {
    pub card: Card,
    pub(super) line: Line,
    pub(super) route: Route,
    /// Why its link ended, once it has.
    pub(super) gone: RefCell<Option<(Loss, String)>>,
    /// When, by the world's clock, it was asked something that it has not answered.
    pub(super) asked_at: Cell<Option<Duration>>,
    pub(super) parting: Parting,
}

impl Peer {
    /// The key of a collective's messages on one lane.
    #[inline]
    pub(super) fn key(fingerprint: u64, lane: u8) -> u64 {
        fingerprint.wrapping_add(lane.into())
    }

    pub fn tell(&self, message: Message) {
        match &self.line {
            Line::Link(link) => link.send(&message),
            // It fails only if the peer has gone.
            Line::Local(from, inbox) => drop(inbox.send((*from, message))),
        }
    }

    pub(super) fn hang_up(&self) {
        if let Line::Link(link) = &self.line {
            link.hang_up();
        }
    }

    pub fn is_gone(&self) -> bool {
        self.gone.borrow().is_some()
    }

    /// Whether it was given up while it may be running, and so may yet read this rank's memory.
    pub(super) fn is_cut_off(&self) -> bool {
        matches!(*self.gone.borrow(), Some((Loss::Silent, _)))
    }

    /// Takes in, into nothing, what it sent through UCX for a collective that has failed.
    pub(super) fn discard(&self, fingerprint: u64) {
        if let Route::Ucx(endpoint) = &self.route {
            (0..LANES).for_each(|lane| endpoint.discard(Peer::key(fingerprint, lane)));
        }
    }

    pub fn neighbour(&self) -> Option<&Rc<Neighbour>> {
        let Route::Shared(neighbour, _) = &self.route else { return None };
        Some(neighbour)
    }
}

impl Wire for Peer {
    type Transfer = Either<shm::Transfer, ucx::Transfer>;

    #[inline]
    fn send(&self, key: u64, memory: &Rc<Memory>, data: Span) -> Self::Transfer {
        match &self.route {
            Route::Shared(_, channel) => Either::Left(channel.send(key, memory, data)),
            Route::Ucx(endpoint) => Either::Right(endpoint.send(key, memory, data)),
        }
    }

    #[inline]
    fn recv(&self, key: u64, memory: &Rc<Memory>, into: Span) -> Self::Transfer {
        match &self.route {
            Route::Shared(_, channel) => Either::Left(channel.recv(key, memory, into)),
            Route::Ucx(endpoint) => Either::Right(endpoint.recv(key, memory, into)),
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Route::Shared(_, channel) = &self.route
            && self.is_gone()
            && !self.is_cut_off()
        {
            channel.retire();
        }
    }
}
