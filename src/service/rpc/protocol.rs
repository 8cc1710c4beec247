//! The messages of a remote call.
//!
//! A caller sends its request under the tag of the call's name, and the server answers under a tag
//! that the caller has drawn for this one call. That tag is ephemeral: replies that nobody waits for
//! any more are thrown away when they arrive. A cancellation travels under the name's tag too, so it
//! cannot overtake its request. If the request is still waiting for room when its call is dropped, it
//! is withdrawn, and nothing is sent at all.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::api::{Address, Job, Op, Payload};
use crate::bootstrap::PeerId;
use crate::call::ElementType;
use crate::p2p::EPHEMERAL;

/// What the callers and the servers of one remote call share on a rank.
pub(super) struct Procedure {
    pub job: Job,
    pub address: Address,
    /// The name of the pair of the query's and the reply's types, on which both ends must agree.
    pub types: String,
}

/// What a message to a server starts with. Unless it is a cancellation, the encoded query follows.
#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    /// A request may be read after its caller's rank has passed to a replacement.
    #[serde(with = "postcard::fixint::le")]
    pub caller: PeerId,
    #[serde(with = "postcard::fixint::le")]
    pub reply_tag: u64,
    pub is_cancellation: bool,
}

/// What a message to a caller starts with.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// An encoded value follows.
    Value {
        is_last: bool,
    },
    End,
    /// The handler has failed for this reason.
    Failed(String),
    /// The server expects these types for the query and the reply.
    WrongTypes(String),
}

/// A tag that no other call of this process has had. The first is random, so that a replacement does
/// not take a reply that was meant for the process before it.
pub(super) fn new_reply_tag() -> u64 {
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| {
        let unique = (std::process::id(), std::time::SystemTime::now());
        AtomicU64::new(std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), unique))
    });
    NEXT.fetch_add(1, Ordering::Relaxed) | EPHEMERAL
}

/// The start of a message.
pub(super) fn begin(header: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(header, Vec::with_capacity(256)).expect("a header can be encoded")
}

/// A send that is withdrawn if it is dropped while it still waits for room.
pub(super) struct Sending {
    job: Job,
    pub op: Option<Op<()>>,
}

impl Sending {
    pub fn start(job: &Job, address: Address, to: usize, message: Vec<u8>) -> Sending {
        Sending { job: job.clone(), op: Some(send(job, address, to, message)) }
    }

    /// Returns whether the message has been kept from going out.
    pub fn withdraw(&mut self) -> bool {
        self.op.take().is_some_and(|op| self.job.withdraw(op))
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.withdraw();
    }
}

pub(super) fn send(job: &Job, address: Address, to: usize, message: Vec<u8>) -> Op<()> {
    job.send((address, to), (ElementType::of::<u8>(), ""), Payload::Bytes(message.into()))
}
