//! How control messages reach a peer. The link to a rank on another host is made on first use.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedSender;

use super::{Message, Peer};
use crate::bootstrap::{Link, PeerId};

pub(crate) enum Line {
    /// Nothing has had to be said yet. Sending the peer's identity has it called.
    Unused(UnboundedSender<PeerId>),
    /// It is being called, and these messages wait.
    Calling(Vec<Message>),
    Link(Arc<Link>),
    /// It shares this process. Messages go with this rank's identity.
    Local(PeerId, UnboundedSender<(PeerId, Message)>),
}

impl Peer {
    /// Has a link made, unless there is one or the peer has gone.
    pub fn call(&self) {
        let line = &mut *self.line.borrow_mut();
        if let Line::Unused(caller) = line
            && !self.is_gone()
        {
            // It fails only if this rank has shut down.
            let _ = caller.send(self.info.identity);
            *line = Line::Calling(Vec::new());
        }
    }

    pub fn tell(&self, message: Message) {
        self.call();
        match &mut *self.line.borrow_mut() {
            Line::Unused(_) => {}
            Line::Calling(waiting) => waiting.push(message),
            Line::Link(link) => link.send(&message),
            // It fails only if the peer has gone.
            Line::Local(from, inbox) => drop(inbox.send((*from, message))),
        }
    }

    /// Takes `link` into use, and sends what has waited for it.
    pub(super) fn attach(&self, link: Arc<Link>) {
        if let Line::Calling(waiting) = self.line.replace(Line::Link(link)) {
            waiting.into_iter().for_each(|message| self.tell(message));
        }
    }

    pub fn is_being_called(&self) -> bool {
        matches!(*self.line.borrow(), Line::Calling(_)) && !self.is_gone()
    }

    /// Whether a message would go at once.
    pub(super) fn is_linked(&self) -> bool {
        matches!(*self.line.borrow(), Line::Link(_) | Line::Local(..))
    }

    pub fn is_local(&self) -> bool {
        matches!(*self.line.borrow(), Line::Local(..))
    }

    pub(super) fn hang_up(&self) {
        if let Line::Link(link) = &*self.line.borrow() {
            link.hang_up();
        }
    }
}
