//! The unexpected queue, which keeps the sum of its messages' lengths.

use std::collections::BTreeMap;
use std::ops::Deref;

use super::pair::Message;

/// A message's tag, source and order.
type Key = (u64, usize, u64);

/// The messages that have no receive yet. It can be read as a map.
#[derive(Default)]
pub(super) struct Unexpected {
    messages: BTreeMap<Key, Message<'static>>,
    bytes: u64,
}

impl Deref for Unexpected {
    type Target = BTreeMap<Key, Message<'static>>;

    fn deref(&self) -> &Self::Target {
        &self.messages
    }
}

impl Unexpected {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn insert(&mut self, key: Key, message: Message<'static>) {
        self.bytes += message.receipt.len as u64;
        self.messages.insert(key, message);
    }

    pub fn remove(&mut self, key: &Key) -> Option<Message<'static>> {
        self.messages.remove(key).inspect(|message| self.bytes -= message.receipt.len as u64)
    }

    /// The caller must leave the message's length as it is.
    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Message<'static>> {
        self.messages.get_mut(key)
    }

    pub fn retain(&mut self, keep: impl FnMut(&Key, &mut Message<'static>) -> bool) {
        self.messages.retain(keep);
        self.bytes = self.messages.values().map(|message| message.receipt.len as u64).sum();
    }

    pub fn clear(&mut self) {
        *self = Unexpected::default();
    }

    pub fn into_values(self) -> impl Iterator<Item = Message<'static>> {
        self.messages.into_values()
    }
}
