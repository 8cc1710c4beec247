//! Telling members that connect late that this rank has left their team.
//!
//! A rank that leaves a sparse team tells only the members with which it is connected. It keeps the
//! message for the others, and sends it if they ever open a channel.

use rustc_hash::FxHashSet;

use super::context::Context;
use super::interface::PeerAction;
use super::members::Scope;
use super::message::{Message, TeamMessage};
use crate::bootstrap::PeerId;

/// How many messages are kept. Beyond that, the peers that have yet to get them are dialed.
const MOST_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct Departures {
    messages: Vec<Message>,
    uninformed: FxHashSet<PeerId>,
}

impl Departures {
    pub fn keep(&mut self, scope: &mut Scope, left: TeamMessage) {
        let peers = scope.others().filter(|&rank| !scope.is_connected(rank)).map(|it| scope.id(it));
        let peers = Vec::from_iter(peers.filter(|&peer| scope.cx.can_reach(peer)));
        if !peers.is_empty() {
            self.messages.push(scope.wrap(left));
            self.uninformed.extend(peers);
        }
        if self.messages.len() >= MOST_KEPT {
            self.uninformed.iter().for_each(|&peer| scope.cx.act(peer, PeerAction::Dial));
        }
    }

    /// Settles with a peer that has connected or been lost. A lost peer is sent nothing.
    pub fn inform(&mut self, cx: &mut Context, peer: PeerId) {
        if self.uninformed.remove(&peer) {
            self.messages.iter().for_each(|message| cx.send(peer, message.clone()));
        }
        if self.uninformed.is_empty() {
            self.messages.clear();
        }
    }
}
