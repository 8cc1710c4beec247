//! The messages of keyed teams, and their way between ranks.
//!
//! All messages between two ranks share one ordered [`Link`]. A rank reads its links only while it
//! waits for something. So a sender that needs to be heard *nudges* the receiver over the control
//! channel, with the number of messages that it has sent, and the receiver's progress thread reads
//! that many. A rank nudges at once for a message about a failure, and at each tick for the others.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::digest;
use crate::engine::progress_thread::WATCH;
use crate::error::{Fallible, Fault, WireError};
use crate::fault::Layer;
use crate::group::Group;
use crate::p2p::Link;

pub(super) type Data = SmallVec<[u8; 32]>;

/// A message about the round with this key and nonce.
pub(super) struct Message {
    pub key: u64,
    pub nonce: u64,
    pub body: Body,
    /// The input or the result of a short allreduce.
    pub data: Data,
}

/// `opening` is a member's own number for one use of a key, and `round` is the coordinator's for a round.
#[derive(Serialize, Deserialize)]
pub(super) enum Body {
    /// To the coordinator: the member has made a call whose signature has this digest.
    Arrive { opening: u64, digest: u64 },
    /// To the coordinator: the member wants the round to fail, whether it `has_arrived` in it or not.
    GiveUp { opening: u64, has_arrived: bool, error: Box<WireError> },
    /// To the coordinator: whether the member has opened the key, and has yet to make a call.
    Answer { round: u64, is_open: bool },
    /// To the coordinator: the member has no opening that will come with this nonce.
    Dropped,
    /// To a member: all ranks have arrived. The message's nonce is that of the next round.
    Go { opening: u64, is_mismatch: bool },
    /// To a member that has arrived: the round has failed.
    Failed { opening: u64, error: Box<WireError> },
    /// To a member that has not arrived: the round has failed. It must answer.
    Ask { round: u64, error: Box<WireError> },
    /// To a member that has not arrived: others are waiting with this nonce, which is not 0.
    Awaited,
}

impl Message {
    #[inline]
    pub fn new(key: u64, nonce: u64, body: Body) -> Message {
        Message { key, nonce, body, data: Data::new() }
    }
}

struct Connection {
    /// `None` once the link has broken.
    link: Option<Link>,
    sent: u64,
    nudged: u64,
    received: u64,
    /// The number of messages that the peer has asked this rank to read.
    wanted: u64,
}

pub(super) struct Mailbox {
    group: Rc<Group>,
    /// By rank. A connection is made on first use.
    connections: Vec<Option<Connection>>,
    /// The messages that have yet to be handled, with their senders.
    pub inbox: VecDeque<(usize, Message)>,
    encoded: Vec<u8>,
    /// Links that have broken, and when.
    faults: VecDeque<(Duration, usize, Box<Fault>)>,
}

/// The id of the links of a team's keyed teams.
pub(super) fn link_id(group: &Group) -> u64 {
    digest::chain(group.id, "keyed")
}

impl Mailbox {
    pub fn new(group: Rc<Group>) -> Mailbox {
        let (connections, inbox, encoded, faults) = Default::default();
        Mailbox { group, connections, inbox, encoded, faults }
    }

    pub fn send(&mut self, rank: usize, message: Message) {
        if rank == self.group.rank {
            return self.inbox.push_back((rank, message));
        }
        if self.group.is_gone(rank) {
            return;
        }
        let Message { key, nonce, body, data } = message;
        let mut encoded = std::mem::take(&mut self.encoded);
        encoded.clear();
        postcard::to_io(&(nonce, &body), &mut encoded).expect("a message can be encoded");
        encoded.extend_from_slice(&data);
        self.on_link(rank, |link, group, _| link.send(&group.executor().requests, key, &encoded));
        self.encoded = encoded;
        self.connection(rank).sent += 1;
        if matches!(body, Body::Ask { .. } | Body::Dropped) {
            self.nudge(rank);
        }
    }

    /// Reads one packet from `rank` into the inbox, and returns whether there was one. With `spins`,
    /// this looks so often into a shared-memory ring, and posts no receive.
    pub fn read(&mut self, rank: usize, spins: Option<u32>) -> bool {
        let before = self.inbox.len();
        self.on_link(rank, |link, group, inbox| {
            let visit = |key, frame: &[u8]| {
                if let Ok(((nonce, body), data)) = postcard::take_from_bytes(frame) {
                    let data = Data::from_slice(data);
                    inbox.push_back((rank, Message { key, nonce, body, data }));
                }
            };
            match spins {
                Some(spins) => _ = link.try_read(spins, visit),
                None => _ = link.read(&group.executor().requests, visit)?,
            }
            Ok(())
        });
        let count = self.inbox.len() - before;
        self.connection(rank).received += count as u64;
        count > 0
    }

    pub fn flush(&mut self, rank: usize) {
        self.on_link(rank, |link, group, _| {
            if link.flush(&group.executor().requests)? {
                group.executor().note_progress();
            }
            Ok(())
        });
    }

    pub fn nudge_all(&mut self) {
        (0..self.connections.len()).for_each(|rank| self.nudge(rank));
    }

    /// Asks `rank` to read all that this rank has sent it.
    pub fn nudge(&mut self, rank: usize) {
        if let Some(Some(connection)) = self.connections.get_mut(rank)
            && std::mem::replace(&mut connection.nudged, connection.sent) < connection.sent
        {
            self.group.send_control(rank, Layer::Keyed, &connection.sent);
        }
    }

    pub fn hear_nudge(&mut self, rank: usize, sent: u64) {
        self.connection(rank).wanted = sent;
    }

    pub fn is_flushed(&self) -> bool {
        self.usable().all(|(_, link)| link.is_flushed())
    }

    /// Whether nothing is left to write, to read after a nudge, or to report.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.faults.is_empty()
            && self.usable().all(|(it, link)| link.is_flushed() && it.received >= it.wanted)
    }

    /// Nudges every peer, and fails the parent for a link that has broken. A rank that leaves in good
    /// order may break its links too, so its message that it has left gets a moment to arrive.
    pub fn tick(&mut self) {
        self.nudge_all();
        let now = self.group.local.now();
        while let Some((_, rank, fault)) = self.faults.pop_front_if(|it| now > it.0 + 3 * WATCH) {
            if !self.group.is_gone(rank) {
                self.group.record_fault(*fault, "a call on a keyed team");
            }
        }
    }

    /// Gives up all links.
    pub fn clear(&mut self) {
        self.connections.iter_mut().flatten().for_each(|connection| connection.link = None);
        self.faults.clear();
        self.inbox.clear();
    }

    #[inline]
    fn usable(&self) -> impl Iterator<Item = (&Connection, &Link)> {
        self.connections.iter().enumerate().filter_map(|(rank, connection)| {
            let connection = connection.as_ref().filter(|_| !self.group.is_gone(rank))?;
            Some((connection, connection.link.as_ref()?))
        })
    }

    #[inline]
    fn on_link(
        &mut self,
        rank: usize,
        work: impl FnOnce(&mut Link, &Group, &mut VecDeque<(usize, Message)>) -> Fallible,
    ) {
        self.connection(rank);
        if let Some(Connection { link: slot, .. }) = &mut self.connections[rank]
            && let Some(link) = slot
            && let Err(fault) = work(link, &self.group, &mut self.inbox)
        {
            *slot = None;
            self.faults.push_back((self.group.local.now(), rank, fault));
        }
    }

    #[inline]
    fn connection(&mut self, rank: usize) -> &mut Connection {
        let group = &self.group;
        if self.connections.is_empty() {
            self.connections.resize_with(group.size(), || None);
        }
        self.connections[rank].get_or_insert_with(|| {
            let peer = group.peer(rank).filter(|_| !group.is_gone(rank));
            let link = peer.map(|peer| Link::new(peer.clone(), rank, link_id(group)));
            Connection { link, sent: 0, nudged: 0, received: 0, wanted: 0 }
        })
    }
}
