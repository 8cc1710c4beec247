//! What a matcher needs to know about the ranks that it serves.

use std::rc::Rc;

use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use super::{Messages, P2pCall};
use crate::error::{Error, Fault, Rank};
use crate::group::LocalRank;
use crate::observe::{Counters, Timeline};
use crate::transport::Peer;

/// A numbered set of ranks whose messages pair up only with each other's.
pub(crate) trait Scope {
    /// The same on all of the ranks, and different for each scope.
    fn id(&self) -> u64;

    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    fn local(&self) -> &Rc<LocalRank>;

    /// `None` for this rank.
    fn peer(&self, rank: usize) -> Option<Rc<Peer>>;

    /// Whether that rank has left or been lost, so that nothing may be sent to it any more.
    fn is_gone(&self, rank: usize) -> bool;

    /// Whether that rank has left in good order. All of its notices have then arrived.
    fn has_left(&self, rank: usize) -> bool;

    /// A rank as errors name it.
    fn named(&self, rank: usize) -> Rank;

    fn counters(&self) -> &Counters;

    fn timeline(&self) -> &Timeline;

    /// Sends `notice` to the same scope's matcher on that rank, over the control channel.
    fn notify(&self, rank: usize, notice: Notice);

    /// Whether a message with `tag` is kept if no receive is posted for it.
    fn keeps_unexpected(&self, _tag: u64) -> bool {
        true
    }

    /// Whether a fault has ended the whole scope.
    fn has_failed(&self) -> bool;

    /// The error of a call in a scope that has failed.
    fn abort(&self, call: &P2pCall) -> Error;

    /// Decides what fails after a fault. The matcher has stopped its traffic with that rank, and is
    /// not polled until this ends.
    fn handle<'a>(&'a self, messages: &'a Messages, incident: Incident) -> LocalBoxFuture<'a, ()>;
}

/// A fault in the traffic with a rank.
pub(crate) struct Incident {
    pub rank: usize,
    pub fault: Box<Fault>,
    /// A pending call that involves the rank, if there is one.
    pub call: Option<P2pCall>,
}

/// What a matcher says over the control channel, which the peer reads even if it makes no call.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The sender's messages are stuck in the transport, because the receiver is not reading.
    Drain,
    /// The sender is about to leave, and has made so many sends to the receiver in all.
    Closing { sends: u64 },
    /// The sender has left.
    Left(Totals),
}

/// One rank's counts for its traffic with another.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    /// The sends that it has made, whether or not they have gone out.
    pub sends: u64,
    /// The frames that it has written.
    pub frames: u64,
    /// The messages that have reached it with all of their data.
    pub received: u64,
}
