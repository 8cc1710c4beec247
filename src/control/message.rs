//! What a control channel carries: bytes under a topic.

use std::io;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::socket::decode;
use crate::engine::Doorbell;
use crate::os::Segment;

/// A random number that names a rank for as long as the rank lives, whatever its place in any team.
pub(crate) type PeerId = u64;

/// Says which layer a message is for. Each layer picks a letter that no other uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Topic(pub u8);

/// The type of all messages under one topic.
pub(crate) trait ControlMessage: Serialize + DeserializeOwned {
    const TOPIC: Topic;
}

/// An encoded [`ControlMessage`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Message {
    pub topic: Topic,
    body: Vec<u8>,
    /// Travels beside the bytes, and only to a rank on the same machine.
    #[serde(skip)]
    pub shared_memory: Option<SharedMemory>,
}

/// What a rank on the same machine needs to read the sender's shared memory and to wake the sender.
/// It crosses a Unix socket as two descriptors. Ranks in one process share the objects themselves.
pub(crate) struct SharedMemory {
    pub segment: Arc<Segment>,
    pub doorbell: Arc<Doorbell>,
}

impl Message {
    pub fn new<T: ControlMessage>(message: &T) -> Message {
        let body = postcard::to_stdvec(message).expect("a control message can be encoded");
        Message { topic: T::TOPIC, body, shared_memory: None }
    }

    pub fn decode<T: ControlMessage>(&self) -> io::Result<T> {
        decode(&self.body)
    }
}
