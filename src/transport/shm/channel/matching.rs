//! What a packet that has come does to the transfers of a channel.

use std::io;
use std::task::Waker;

use bytemuck::try_pod_read_unaligned;

use super::{Early, Entry, Kind, Name, Offer, Stage, State, Words};
use crate::buffer::{Regions, Span};
use crate::transport::shm::ring::Header;
use crate::transport::transfer::{Outcome, TransferError};

impl State {
    /// `None` if the transfer was given up.
    pub(super) fn entry(&mut self, name: Name) -> Option<&mut Entry> {
        self.entries.get_mut(name.0 as u32 as usize).filter(|entry| entry.name == name)
    }

    pub(super) fn receive(
        &mut self,
        Header { kind, carried, word, .. }: Header,
        data: *const u8,
    ) -> io::Result<()> {
        let carried = carried as usize;
        // SAFETY: the ring checked the length, and the sender leaves the data alone.
        let bytes = unsafe { std::slice::from_raw_parts(data, carried) };
        let words = || try_pod_read_unaligned::<Words>(bytes).or(Err(io::ErrorKind::InvalidData));
        match Kind::from_repr(kind).ok_or(io::ErrorKind::InvalidData)? {
            Kind::Whole => match self.unmatched.pop(word) {
                Some(name) => self.accept_whole(name, data, carried),
                None => self.early.push(word, Early::Whole(bytes.to_vec())),
            },
            Kind::Offer => {
                let [len, send, offset, recalls] = words()?;
                let in_place = (offset != 0).then_some([offset, recalls]);
                let offer = Offer { send: Name(send), len: len as usize, in_place };
                match self.unmatched.pop(word) {
                    Some(name) => self.accept_offer(name, offer),
                    None => self.early.push(word, Early::Offer(offer)),
                }
            }
            Kind::Ready => {
                if let Some(entry) = self.entry(Name(word)) {
                    entry.stage = Stage::Streaming { receive: Name(words()?[0]) };
                    self.runnable.push_back(Name(word));
                }
            }
            Kind::Fragment => {
                if let Some(entry) = self.entry(Name(word)) {
                    // SAFETY: the ring checked the length, and the bytes are another rank's.
                    unsafe { entry.memory.fill(entry.span.slice(0..carried), data) };
                    entry.moved_all_but(entry.span.slice(carried..entry.span.len));
                }
            }
            Kind::Taken => self.entry(Name(word)).into_iter().for_each(Entry::succeed),
        }
        Ok(())
    }

    pub(super) fn accept_whole(&mut self, name: Name, data: *const u8, len: usize) {
        let Some(entry) = self.entry(name) else { return };
        if entry.fit_to(len) {
            // SAFETY: both callers pass `len` readable bytes that are not the operation's.
            unsafe { entry.memory.fill(entry.span, data) };
            entry.succeed();
        }
    }

    pub(super) fn accept_offer(&mut self, name: Name, offer: Offer) {
        if let Some(entry) = self.entry(name)
            && entry.fit_to(offer.len)
        {
            entry.stage = match offer.in_place {
                Some(_) => Stage::Pulling { offer, whole: entry.span },
                None => Stage::Answering { send: offer.send, has_taken: false },
            };
            self.runnable.push_back(name);
        }
    }
}

impl Entry {
    /// Narrows a receive to a message of `sent` bytes. If the message is too long, this fails the
    /// receive and returns false.
    fn fit_to(&mut self, sent: usize) -> bool {
        if sent > self.len {
            self.finish(Err(TransferError::TooLong { sent, capacity: self.len }));
            return false;
        }
        (self.len, self.span) = (sent, self.span.slice(0..sent));
        true
    }

    pub(super) fn succeed(&mut self) {
        self.finish(Ok(self.len));
    }

    pub(super) fn moved_all_but(&mut self, rest: Span) {
        self.span = rest;
        if rest.is_empty() {
            self.succeed();
        }
    }

    pub(super) fn finish(&mut self, outcome: Outcome) {
        self.stage = Stage::Done(outcome);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}
