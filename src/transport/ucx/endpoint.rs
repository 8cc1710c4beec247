//! UCX behind the transport interface, with the two protocols that keep UCX from failing.
//!
//! A message's tag is its key mixed with the sender's identity, so one worker serves all peers.
//!
//! **Connecting.** A first long send begins UCX's own wireup exchange. UCX 1.13 aborts a receiver that
//! loses the sender while the receiver's answer still waits for a connection in the other direction.
//! So with that version a rank first asks the peer to [`Connect`](Notice::Connect), and sends nothing
//! until the peer has connected back and says so.
//!
//! **Closing.** Closing a worker too soon can fail a peer's receive that is still taking data in, and
//! UCX logs errors when it sends to a worker that has closed. So the rank that leaves sends an empty
//! FIN message behind its data, flushes its worker, and says [`Closing`](Notice::Closing) over the
//! control channel. The peer answers in kind once the FIN has arrived, and sends nothing more. Two
//! ranks that leave at the same time take each other's notice for the answer.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::{io, ptr};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all, select};
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::request::Owner;
use super::worker::Worker;
use crate::bootstrap::PeerInfo;
use crate::buffer::{Memory, Span};
use crate::config::{Config, TransportChoice};
use crate::control::{Channel, ControlMessage, Message, PeerId, Topic};
use crate::engine::{Executor, until};
use crate::error::{Loss, Result};
use crate::transport::interface::{
    DataPath, ENDPOINT_TOPIC, Endpoint, EndpointAddress, Resources, Transport,
};
use crate::transport::transfer::Transfer;

/// The key of the last message from one rank to another.
const FIN_KEY: u64 = 0;
/// The key of a message that only makes UCX connect. It is never received.
const WIREUP_KEY: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Asks the receiver to connect to the sender through UCX.
    Connect,
    /// The answer to `Connect`.
    Connected,
    /// One of the two ranks is about to close its worker, and the sender will send no more data.
    Closing { has_sent_fin: bool },
}

impl ControlMessage for Notice {
    const TOPIC: Topic = ENDPOINT_TOPIC;
}

pub(crate) struct Ucx {
    worker: Rc<Worker>,
    identity: PeerId,
    endpoints: RefCell<Vec<Weak<UcxEndpoint>>>,
}

impl Transport for Ucx {
    fn reaches(own: &PeerInfo, peer: &PeerInfo, config: &Config) -> bool {
        config.transport == TransportChoice::Ucx || own.uses_rdma && peer.uses_rdma
    }

    fn start(Resources { config, info, executor, .. }: &Resources) -> Result<Rc<Ucx>> {
        config.check_network()?;
        let worker = Worker::new(config, executor.alarm.clone())?;
        executor.add_source(worker.clone());
        if worker.has_rdma {
            executor.requests.keep_long_staging();
        }
        Ok(Rc::new(Ucx { worker, identity: info.borrow().identity, endpoints: RefCell::default() }))
    }

    fn address(&self, _: &PeerInfo) -> Result<EndpointAddress> {
        Ok(EndpointAddress { bytes: self.worker.address()?, shared_memory: None })
    }

    fn connect(
        self: Rc<Self>,
        peer: &PeerInfo,
        address: EndpointAddress,
        channel: &Rc<Channel>,
    ) -> Result<Rc<dyn Endpoint>> {
        let wireup = if self.worker.has_fragile_wireup() { Wireup::Needed } else { Wireup::Done };
        // SAFETY: there are no bytes.
        let incoming_fin =
            unsafe { self.worker.recv(FIN_KEY ^ peer.identity, ptr::null_mut(), 0, Owner::Caller) };
        let endpoint = Rc::new(UcxEndpoint {
            connection: Connection::new(self.worker.clone(), address.bytes),
            channel: channel.clone(),
            own: self.identity,
            peer: peer.identity,
            wireup: wireup.into(),
            is_used: Cell::new(false),
            incoming_fin: incoming_fin.into(),
            has_announced_closing: Cell::new(false),
            has_peer_closed: Cell::new(false),
        });
        let endpoints = &mut *self.endpoints.borrow_mut();
        endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        endpoints.push(Rc::downgrade(&endpoint));
        Ok(endpoint)
    }

    fn reaches_gpus(&self) -> bool {
        self.worker.reaches_gpus()
    }

    fn close<'a>(
        &'a self,
        executor: &'a Executor,
        is_overdue: &'a dyn Fn() -> bool,
    ) -> LocalBoxFuture<'a, ()> {
        Box::pin(async move {
            select(until(is_overdue), pin!(self.close_endpoints())).await;
            // A peer that is closing waits for an answer, and no task runs once the rank has shut down.
            self.endpoints(|it| it.has_peer_closed.get())
                .iter()
                .for_each(|it| it.announce_closing(false));
            executor.yield_now().await;
        })
    }
}

impl Ucx {
    fn endpoints(&self, is_wanted: impl Fn(&Rc<UcxEndpoint>) -> bool) -> Vec<Rc<UcxEndpoint>> {
        self.endpoints.borrow().iter().filter_map(Weak::upgrade).filter(is_wanted).collect()
    }

    /// Ends when all peers are ready for the worker to close.
    async fn close_endpoints(&self) {
        // A peer that was asked to connect may be doing so.
        let is_connecting =
            |it: &Rc<UcxEndpoint>| it.wireup.get() == Wireup::Requested && !it.is_peer_lost();
        until(|| self.endpoints(is_connecting).is_empty()).await;
        let open = self.endpoints(|it| it.is_used.get() && !it.has_peer_closed.get());
        let has_sent = Vec::from_iter(open.iter().map(|it| it.connection.has_sent()));
        let fins =
            open.iter().filter(|it| it.connection.has_sent()).map(|it| it.send_empty(FIN_KEY));
        // A flush cannot be cancelled, and UCX warns if it is destroyed during one. So the flush starts
        // only when the FINs have left, and no peer is holding data up.
        let flush = join_all(fins).then(|_| self.worker.flush());
        let all_closed = || until(|| open.iter().all(|it| it.has_peer_closed.get()));
        select(flush, all_closed()).await;
        for (endpoint, has_sent_fin) in open.iter().zip(has_sent) {
            endpoint.announce_closing(has_sent_fin);
        }
        all_closed().await;
    }
}

/// How far the peer is with connecting to this rank, which must come before this rank sends.
#[derive(Clone, Copy, PartialEq)]
enum Wireup {
    Needed,
    Requested,
    Done,
}

struct UcxEndpoint {
    connection: Connection,
    channel: Rc<Channel>,
    own: PeerId,
    peer: PeerId,
    wireup: Cell<Wireup>,
    /// Whether anything has been sent or awaited. If not, there is nothing to probe or to close.
    is_used: Cell<bool>,
    incoming_fin: RefCell<Transfer>,
    has_announced_closing: Cell<bool>,
    /// Whether the peer has announced that it is closing, or is lost.
    has_peer_closed: Cell<bool>,
}

impl UcxEndpoint {
    fn is_peer_lost(&self) -> bool {
        self.channel.loss().is_some()
    }

    /// An empty message asks for no answer through UCX, and so begins no wireup exchange. UCX 1.13
    /// trips an assertion if it is closed in the middle of one.
    fn send_empty(&self, key: u64) -> Transfer {
        self.is_used.set(true);
        // SAFETY: there are no bytes.
        unsafe { self.connection.send(key ^ self.own, ptr::null(), 0, Owner::Caller) }
    }

    fn announce_closing(&self, has_sent_fin: bool) {
        if !self.has_announced_closing.replace(true) && !self.is_peer_lost() {
            self.channel.tell(&Notice::Closing { has_sent_fin });
        }
    }

    /// Answers whether or not connecting succeeds, since the peer's own sends will tell it more.
    async fn answer_connect(self: Rc<Self>, wireup: Option<Transfer>) {
        if let Some(wireup) = wireup {
            select(wireup, until(|| self.is_peer_lost())).await;
        }
        self.channel.tell(&Notice::Connected);
    }

    async fn answer_closing(self: Rc<Self>, has_sent_fin: bool) {
        let has_all_data =
            || !has_sent_fin || (&mut *self.incoming_fin.borrow_mut()).now_or_never().is_some();
        until(|| has_all_data() || self.has_announced_closing.get() || self.is_peer_lost()).await;
        self.announce_closing(false);
    }
}

impl Endpoint for UcxEndpoint {
    fn send(self: Rc<Self>, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer {
        self.is_used.set(true);
        match memory.fixed_address(data) {
            // SAFETY: the address is that of so many bytes of `memory`.
            Ok(address) => unsafe {
                self.connection.send(key ^ self.own, address, data.len, Owner::Operation(memory))
            },
            Err(fault) => Transfer::ended(Err(fault.into())),
        }
    }

    fn recv(self: Rc<Self>, key: u64, memory: &Rc<Memory>, into: Span) -> Transfer {
        self.is_used.set(true);
        let worker = &self.connection.worker;
        match memory.fixed_address(into) {
            // SAFETY: the address is that of so many bytes of `memory`.
            Ok(address) => unsafe {
                worker.recv(key ^ self.peer, address, into.len, Owner::Operation(memory))
            },
            Err(fault) => Transfer::ended(Err(fault.into())),
        }
    }

    fn is_ready_to_send(&self) -> bool {
        if self.wireup.get() == Wireup::Needed && !self.is_peer_lost() {
            self.wireup.set(Wireup::Requested);
            self.is_used.set(true);
            self.channel.tell(&Notice::Connect);
        }
        self.wireup.get() == Wireup::Done
    }

    fn on_message(self: Rc<Self>, message: &Message, executor: &Executor) -> io::Result<()> {
        match message.decode()? {
            Notice::Connect => {
                let wireup = (!self.is_closing()).then(|| self.send_empty(WIREUP_KEY));
                executor.resume(executor.spawn(self.answer_connect(wireup)));
            }
            Notice::Connected => self.wireup.set(Wireup::Done),
            Notice::Closing { has_sent_fin } => {
                self.has_peer_closed.set(true);
                executor.resume(executor.spawn(self.answer_closing(has_sent_fin)));
            }
        }
        Ok(())
    }

    fn data_path(&self) -> Option<DataPath> {
        let worker = &self.connection.worker;
        self.is_used.get().then(|| DataPath {
            network: worker.requests.network.clone(),
            has_failed: self.connection.has_failed(),
            activity: worker.activity.get(),
        })
    }

    fn route(&self) -> Option<String> {
        Some(format!("ucx on {}, plain", self.connection.worker.requests.network))
    }

    fn is_closing(&self) -> bool {
        self.has_announced_closing.get() || self.has_peer_closed.get()
    }

    fn discard(&self, key: u64) {
        self.connection.worker.discard_unexpected(key ^ self.peer, !0);
    }

    fn fail(&self, loss: Loss) {
        self.has_peer_closed.set(true);
        if loss == Loss::Silent {
            self.connection.give_up();
        }
    }
}
