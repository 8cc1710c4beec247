//! The control channel to one peer, whose connection is made on first use.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;

use tokio::sync::mpsc::UnboundedSender;

use super::connection::Connection;
use super::message::{ControlMessage, Message, PeerId};
use crate::error::Loss;

/// Where a rank takes messages from the other ranks of its process, each with its sender.
pub(crate) type Inbox = UnboundedSender<(PeerId, Message)>;

/// Sends control messages to one peer, in order. Sending never blocks and never fails: if the peer
/// has gone, the channel's owner learns that from the end of the connection.
pub(crate) struct Channel {
    state: RefCell<State>,
    has_dialed: Cell<bool>,
    loss: OnceCell<(Loss, String)>,
}

enum State {
    /// Nothing has been sent yet. The closure starts dialing.
    Idle(Box<dyn Fn()>),
    /// These messages wait for the connection.
    Dialing(Vec<Message>),
    Connected(Arc<Connection>),
    /// The peer is in this process. The identity is this rank's.
    InProcess(PeerId, Inbox),
}

impl Channel {
    /// A channel that calls `start_dialing` when it is first used.
    pub fn new(start_dialing: impl Fn() + 'static) -> Channel {
        Channel {
            state: State::Idle(Box::new(start_dialing)).into(),
            has_dialed: false.into(),
            loss: OnceCell::new(),
        }
    }

    /// A channel from the rank `own` to the rank of this process that reads `inbox`.
    pub fn in_process(own: PeerId, inbox: Inbox) -> Channel {
        Channel {
            state: State::InProcess(own, inbox).into(),
            has_dialed: false.into(),
            loss: OnceCell::new(),
        }
    }

    /// Starts dialing, unless that has been done or the peer is lost.
    pub fn connect(&self) {
        let state = &mut *self.state.borrow_mut();
        if let State::Idle(start_dialing) = state
            && self.loss().is_none()
        {
            start_dialing();
            *state = State::Dialing(Vec::new());
        }
    }

    pub fn tell(&self, message: &impl ControlMessage) {
        self.send(Message::new(message));
    }

    pub fn send(&self, message: Message) {
        self.connect();
        match &mut *self.state.borrow_mut() {
            State::Idle(_) => {}
            State::Dialing(waiting) => waiting.push(message),
            State::Connected(connection) => connection.send(message),
            // The inbox is closed only if the peer has shut down.
            State::InProcess(own, inbox) => drop(inbox.send((*own, message))),
        }
    }

    /// Whether to accept the peer's dial. If both ranks are dialing, the higher identity accepts.
    pub fn accepts(&self, own: PeerId, peer: PeerId) -> bool {
        !self.is_connected() && self.loss().is_none() && (!self.is_dialing() || own > peer)
    }

    /// Takes `connection` into use, and sends the messages that have waited for it.
    pub fn attach(&self, connection: Arc<Connection>) {
        if let State::Dialing(waiting) = self.state.replace(State::Connected(connection)) {
            waiting.into_iter().for_each(|message| self.send(message));
        }
    }

    /// Records that the connection comes from this rank's dial, and not from the peer's.
    pub fn note_dialed(&self) {
        self.has_dialed.set(true);
    }

    pub fn has_dialed(&self) -> bool {
        self.has_dialed.get()
    }

    pub fn is_dialing(&self) -> bool {
        matches!(*self.state.borrow(), State::Dialing(_)) && self.loss().is_none()
    }

    /// Whether the channel has a connection, even one that has ended since, or needs none.
    pub fn is_connected(&self) -> bool {
        matches!(*self.state.borrow(), State::Connected(_) | State::InProcess(..))
    }

    /// Whether the peer is still there, and would miss messages if this process exited now.
    pub fn has_unsent_messages(&self) -> bool {
        let is_backed_up =
            matches!(&*self.state.borrow(), State::Connected(it) if !it.is_flushed());
        self.is_dialing() || is_backed_up && self.loss().is_none()
    }

    pub fn is_in_process(&self) -> bool {
        matches!(*self.state.borrow(), State::InProcess(..))
    }

    /// How and why the peer was lost, if it was.
    pub fn loss(&self) -> Option<&(Loss, String)> {
        self.loss.get()
    }

    /// Records that no more will be heard from the peer. The first reason stays.
    pub fn mark_lost(&self, loss: Loss, reason: String) {
        let _ = self.loss.set((loss, reason));
    }

    /// Tells the peer at once that this rank has gone.
    pub fn close(&self) {
        if let State::Connected(connection) = &*self.state.borrow() {
            connection.close();
        }
    }
}
