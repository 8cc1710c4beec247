//! A rank's table of peers: how they are added, connected and lost.
//!
//! All of this runs under the engine's lock and does no waiting. The [`Connector`](super::Connector)
//! does the waiting on the progress thread, and reports here what its sockets bring.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::TRANSPORTS;
use super::interface::{ENDPOINT_TOPIC, EndpointAddress, Resources};
use super::peer::Peer;
use super::probe::ProbeMessage;
use super::registry::Transports;
use crate::bootstrap::{AddressBook, PeerInfo};
use crate::control::{Channel, Connection, ControlMessage, Message, PeerId, Reply, Tasks, Topic};
use crate::engine::until;
use crate::error::{Error, Loss, Result, WireResult};

/// What the layers above hear about a rank's peers. All calls come under the engine's lock.
pub(crate) trait PeerEvents {
    /// The table that these events come from.
    fn peers(&self) -> &Peers;

    /// The control channel to `peer` has opened. What this tells the peer arrives before this rank's
    /// address does, and so before any data can pass.
    fn on_connected(&self, peer: &Peer);

    /// A control message has come under a topic of theirs. An error means that the message cannot be read,
    /// and breaks the connection.
    fn on_message(&self, peer: &Peer, message: &Message) -> io::Result<()>;

    /// No more will be heard from `peer`.
    fn on_lost(&self, peer: &Peer, loss: Loss, reason: &str);

    /// This rank cannot make or accept a connection that a running team may need.
    fn on_connect_failure(&self, error: &Error);
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ConnectionMessage {
    /// The bytes of the sender's [`EndpointAddress`], or why the sender's transport cannot connect.
    Address(WireResult<Vec<u8>>),
    /// The sender goes on without the receiver, so the end of their connection is no death.
    Expelled,
}

impl ControlMessage for ConnectionMessage {
    const TOPIC: Topic = Topic(b'c');
}

pub(crate) struct Peers {
    pub transports: Transports,
    /// The rank's tasks on the progress thread, which end with [`shut_down`](Self::shut_down).
    pub tasks: Rc<Tasks>,
    /// Unset for ranks on one machine that met without a rendezvous.
    pub addresses: OnceCell<AddressBook>,
    pub events: OnceCell<Weak<dyn PeerEvents>>,
    /// Rises whenever a control channel is dialed or opened.
    pub links: Rc<Cell<u64>>,
    table: RefCell<FxHashMap<PeerId, Rc<Peer>>>,
    /// Former peers that may still be running, and so may dial this rank.
    cut_off: RefCell<FxHashSet<PeerId>>,
    /// Signals each peer that gets its endpoint or is lost, and holds the last failure to connect.
    pub(super) changes: watch::Sender<Result<()>>,
}

impl Peers {
    pub fn new(resources: Resources) -> Peers {
        Peers {
            tasks: resources.tasks.clone(),
            transports: Transports::new(resources, TRANSPORTS),
            addresses: OnceCell::new(),
            events: OnceCell::new(),
            links: Rc::default(),
            table: RefCell::default(),
            cut_off: RefCell::default(),
            changes: watch::Sender::new(Ok(())),
        }
    }

    pub fn get(&self, identity: PeerId) -> Option<Rc<Peer>> {
        self.table.borrow().get(&identity).cloned()
    }

    /// All peers, including the lost ones that have not been [forgotten](Self::forget_lost).
    pub fn all(&self) -> Vec<Rc<Peer>> {
        self.table.borrow().values().cloned().collect()
    }

    pub fn own_info(&self) -> PeerInfo {
        self.transports.resources.info.borrow().clone()
    }

    fn get_alive(&self, identity: PeerId) -> Option<Rc<Peer>> {
        self.get(identity).filter(|peer| !peer.is_lost())
    }

    fn events(&self) -> Rc<dyn PeerEvents> {
        self.events.get().and_then(Weak::upgrade).expect("the table's owner takes its events")
    }

    /// Returns the peer with `info`, which is added with `channel` if it is new.
    pub(super) fn add(&self, info: &PeerInfo, channel: Channel) -> Result<Rc<Peer>> {
        if self.tasks.have_stopped() {
            return Err(Error::system("connecting", "the rank has left"));
        }
        if let Some(peer) = self.get(info.identity) {
            return Ok(peer);
        }
        let (transport, executor) =
            (self.transports.towards(info)?, &self.transports.resources.executor);
        let peer = Peer::new(info.clone(), channel, transport, executor.clone());
        self.table.borrow_mut().insert(info.identity, peer.clone());
        Ok(peer)
    }

    /// The reply to the rank `from`, which has dialed this rank's listener and wants the rank `to`.
    ///
    /// The dialer may have got the member list before this rank did. It is then unknown here, and is
    /// added with `channel`.
    pub(super) fn reply_to(&self, from: &PeerInfo, to: PeerId, channel: Channel) -> Reply {
        let own = self.transports.resources.info.borrow().identity;
        if to != own {
            return Reply::WrongRank;
        }
        if self.cut_off.borrow().contains(&from.identity) {
            // `attach` tells the dialer that it is expelled.
            return Reply::Accepted;
        }
        match self.add(from, channel) {
            Ok(peer) if peer.channel.accepts(own, from.identity) => return Reply::Accepted,
            Ok(_) => {}
            Err(error) => self.signal(Err(error)),
        }
        Reply::NotNow
    }

    /// Takes a new control connection into use, on either end, and sends this rank's address over it.
    pub(super) fn attach(&self, identity: PeerId, connection: &Arc<Connection>) {
        if self.tasks.have_stopped() {
            return;
        }
        // A peer that this rank has given up must be told so. It would take a closed connection for a
        // death, and a rank that finds all others dead goes on alone.
        let Some(peer) = self.get_alive(identity) else {
            return connection.send(Message::new(&ConnectionMessage::Expelled));
        };
        peer.channel.attach(connection.clone());
        self.links.update(|count| count + 1);
        self.events().on_connected(&peer);
        match peer.transport.address(&peer.info) {
            Ok(EndpointAddress { bytes, shared_memory }) => {
                let mut message = Message::new(&ConnectionMessage::Address(Ok(bytes)));
                message.shared_memory = shared_memory;
                peer.channel.send(message);
            }
            Err(error) => self.fail_to_open_endpoint(&peer, error),
        }
    }

    /// Handles a control message. An error means that the message cannot be read.
    pub(super) fn deliver(&self, from: PeerId, message: Message) -> io::Result<()> {
        let Some(peer) = self.get_alive(from) else { return Ok(()) };
        match (message.topic, peer.endpoint.get()) {
            (ConnectionMessage::TOPIC, _) => match message.decode()? {
                ConnectionMessage::Address(Ok(bytes)) => {
                    let shared_memory = message.shared_memory;
                    match peer.open_endpoint(EndpointAddress { bytes, shared_memory }) {
                        Ok(()) => self.signal(Ok(())),
                        Err(error) => self.fail_to_open_endpoint(&peer, error),
                    }
                }
                ConnectionMessage::Address(Err(error)) => self.signal(Err(error.into())),
                ConnectionMessage::Expelled => {
                    peer.channel.close();
                    self.lose(from, Loss::Silent, "it has gone on without this rank".into());
                }
            },
            (ProbeMessage::TOPIC, _) => peer.on_probe_message(message.decode()?),
            (ENDPOINT_TOPIC, Some(endpoint)) => {
                endpoint.clone().on_message(&message, &self.transports.resources.executor)?
            }
            // This rank has failed to make the endpoint, and has reported that.
            (ENDPOINT_TOPIC, None) => {}
            _ => self.events().on_message(&peer, &message)?,
        }
        Ok(())
    }

    fn fail_to_open_endpoint(&self, peer: &Peer, error: Error) {
        peer.tell(&ConnectionMessage::Address(Err(error.clone().into())));
        self.fail_to_connect(Some(peer), error);
    }

    /// Reports that this rank cannot connect with `peer`, or cannot accept a connection at all.
    pub fn fail_to_connect(&self, peer: Option<&Peer>, error: Error) {
        // A peer that connects in advance is in no team yet, so only the forming team fails.
        if !peer.is_some_and(Peer::is_near) {
            self.events().on_connect_failure(&error);
        }
        self.signal(Err(error));
    }

    /// Wakes whoever waits for peers to connect. An error makes them give up.
    pub(super) fn signal(&self, outcome: Result<()>) {
        self.changes.send_modify(|last| *last = outcome.and(last.clone()));
    }

    /// Forgets an earlier failure to connect, which says nothing about the next peers.
    pub fn clear_failure(&self) {
        self.changes.send_modify(|last| *last = Ok(()));
    }

    /// Breaks with a peer that may still be running, for all teams.
    pub fn expel(&self, peer: &Peer, reason: String) {
        peer.tell(&ConnectionMessage::Expelled);
        self.lose(peer.info.identity, Loss::Silent, reason);
    }

    /// Takes another rank's word that a peer without a connection has ended.
    pub fn note_ended(&self, identity: PeerId) {
        self.lose(identity, Loss::Reset, "its process has ended, or has left the job".into());
    }

    /// Records that no more will be heard from a peer. The first reason stays.
    pub(super) fn lose(&self, identity: PeerId, loss: Loss, reason: String) {
        let Some(peer) = self.get_alive(identity) else { return };
        if loss == Loss::Silent {
            self.cut_off.borrow_mut().insert(identity);
        }
        peer.mark_lost(loss, &reason);
        self.signal(Ok(()));
        self.events().on_lost(&peer, loss, &reason);
    }

    /// Removes the lost peers. Call it only while no team is forming, as that team may name them.
    pub fn forget_lost(&self) {
        self.table.borrow_mut().retain(|_, peer| !peer.is_lost());
    }

    /// Waits until shutting down can no longer harm a peer, or until `is_overdue`.
    pub async fn close(&self, is_overdue: &dyn Fn() -> bool) {
        // This rank's last messages may still be waiting for their control channel.
        let peers = self.all();
        until(|| !peers.iter().any(|peer| peer.is_unsettled()) || is_overdue()).await;
        let started = self.transports.started.borrow().clone();
        for transport in started {
            transport.close(&self.transports.resources.executor, is_overdue).await;
        }
    }

    /// Closes all connections, and lets go of the peers and the transports.
    pub fn shut_down(&self) {
        self.tasks.stop();
        self.transports.resources.streams.close();
        self.table.take().values().for_each(|peer| peer.channel.close());
        self.transports.started.take();
    }
}
