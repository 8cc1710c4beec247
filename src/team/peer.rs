//! Another rank, and the ways to it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::Either;

use super::cycles::Wait;
use super::parting::Parting;
use super::probe::Probing;
use super::remote::{self, Remote, Way};
use super::{Line, Loss};
use crate::bootstrap::PeerInfo;
use crate::buffer::{Memory, Span};
use crate::engine::Doorbell;
use crate::os::Segment;
use crate::transport::Wire;
use crate::transport::shm::{self, Channel, Introduction, ShmPeer};
use crate::transport::ucx::Endpoint;

/// How many lanes the algorithms use.
const LANES: u8 = 2;

/// What a rank gives another on its host so that it can pass data.
pub(crate) struct Offer {
    pub segment: Arc<Segment>,
    pub doorbell: Arc<Doorbell>,
    pub introduction: Introduction,
}

pub(super) enum Route {
    Shared(Rc<ShmPeer>, Rc<Channel>),
    Ucx(Remote),
}

pub(crate) struct Peer {
    pub info: PeerInfo,
    pub(super) line: RefCell<Line>,
    pub(super) route: Route,
    /// Why its link ended, once it has.
    pub(super) gone: RefCell<Option<(Loss, String)>>,
    /// When, by the rank context's clock, it was asked something that it has not answered.
    pub(super) asked_at: Cell<Option<Duration>>,
    pub(super) parting: Parting,
    /// What it last said that it is waiting for.
    pub(super) waits: RefCell<Vec<Wait>>,
    pub(super) probing: Probing,
}

impl Peer {
    /// The key of a collective's messages on one lane.
    #[inline]
    pub fn key(fingerprint: u64, lane: u8) -> u64 {
        fingerprint.wrapping_add(lane.into())
    }

    pub fn is_gone(&self) -> bool {
        self.gone.borrow().is_some()
    }

    /// Whether data can pass. A peer that has [vanished](super::relay) was never met.
    pub(super) fn is_met(&self) -> bool {
        self.shm_peer().is_some() || self.endpoint().is_some()
    }

    pub fn is_yet_to_meet(&self) -> bool {
        !self.is_met() && !self.is_gone()
    }

    pub fn has_vanished(&self) -> bool {
        !self.is_met() && self.is_gone() && !self.is_cut_off()
    }

    /// Whether it was given up while it may be running, and so may yet read this rank's memory.
    pub(super) fn is_cut_off(&self) -> bool {
        matches!(*self.gone.borrow(), Some((Loss::Silent, _)))
    }

    /// Takes in, into nothing, what it sent through UCX for a collective that has failed.
    pub(super) fn discard(&self, fingerprint: u64) {
        if let Some(endpoint) = self.endpoint() {
            (0..LANES).for_each(|lane| endpoint.discard(Peer::key(fingerprint, lane)));
        }
    }

    pub fn shm_peer(&self) -> Option<&Rc<ShmPeer>> {
        let Route::Shared(shm_peer, _) = &self.route else { return None };
        Some(shm_peer)
    }

    #[inline]
    pub(super) fn channel(&self) -> Option<&Channel> {
        let Route::Shared(_, channel) = &self.route else { return None };
        Some(channel)
    }

    pub(super) fn remote(&self) -> Option<&Remote> {
        let Route::Ucx(remote) = &self.route else { return None };
        Some(remote)
    }

    pub(super) fn endpoint(&self) -> Option<&Endpoint> {
        self.remote()?.endpoint()
    }
}

impl Wire for Peer {
    type Transfer = Either<shm::Transfer, remote::Transfer>;

    #[inline]
    fn send(&self, key: u64, memory: &Rc<Memory>, data: Span) -> Self::Transfer {
        match &self.route {
            Route::Shared(_, channel) => Either::Left(channel.send(key, memory, data)),
            Route::Ucx(remote) => {
                Either::Right(self.through(remote, Way::Send, (key, memory, data)))
            }
        }
    }

    #[inline]
    fn recv(&self, key: u64, memory: &Rc<Memory>, into: Span) -> Self::Transfer {
        match &self.route {
            Route::Shared(_, channel) => Either::Left(channel.recv(key, memory, into)),
            Route::Ucx(remote) => {
                Either::Right(self.through(remote, Way::Receive, (key, memory, into)))
            }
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
