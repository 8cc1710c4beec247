//! Bytes and serde values, whose length the receiver does not know.

use std::any::Any;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::{self, Header, name_of};
use super::issue::unbox;
use super::issuing::{Issued, Issuing};
use super::messages::submit_bytes;
use super::{Comm, Op};
use crate::buffer::Span;
use crate::call::{Caller, OperationKind, Route, Signature, Source, check_rank};
use crate::error::Result;
use crate::p2p::Delivery;

/// # Data of unknown length
///
/// Values are encoded with [postcard], so their types must not need a self-describing format, as
/// `serde_json::Value` and untagged enums do.
///
/// Errors are as described [above](Comm#errors). Data above [`Config::max_message`] is refused on
/// both sides with [`Error::TooLarge`](crate::Error::TooLarge) before any of it moves. A value that cannot be encoded gives
/// both sides [`Error::InvalidArgument`](crate::Error::InvalidArgument), and one of another type gives its receiver
/// [`Error::Undecodable`](crate::Error::Undecodable). Those leave the team usable.
/// Dropping the [`Op`] of a collective or a send [detaches](Op#cancel-safety) it.
///
/// [`Config::max_message`]: crate::Config::max_message
impl Comm {
    /// Gives every rank the root's `bytes`. The others' are ignored.
    #[track_caller]
    pub fn broadcast_bytes(&mut self, bytes: impl Into<Bytes>, root: usize) -> Op<Bytes> {
        let bytes = bytes.into();
        self.issue_computing(unbox, |call| broadcast(call, "broadcast_bytes", bytes, root))
    }

    /// Gives every rank the root's `value`. The others' is ignored, and may be `None`.
    ///
    /// ```
    /// # let mut comm = unisono::Comm::local(1)?.remove(0);
    /// let settings = (comm.rank() == 0).then(|| ("adam".to_owned(), 0.001));
    /// let settings = comm.broadcast_value(settings.as_ref(), 0).wait()?;
    /// assert_eq!(settings, ("adam".to_owned(), 0.001));
    /// # unisono::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &mut self,
        value: Option<&T>,
        root: usize,
    ) -> Op<T> {
        let name = "broadcast_value";
        let bytes = match value {
            _ if self.rank != root => Ok(Bytes::new()),
            Some(value) => encode(value),
            None => Err("the root has no value. Give it `Some`".into()),
        };
        let bytes = self.bytes_or_failure(name, bytes);
        self.issue_computing(decode_one, |call| broadcast(call, name, bytes, root))
    }

    /// Gives every rank all ranks' `bytes`, in rank order.
    #[track_caller]
    pub fn allgather_bytes(&mut self, bytes: impl Into<Bytes>) -> Op<Vec<Bytes>> {
        let bytes = bytes.into();
        self.issue_computing(unbox, |call| allgather(call, "allgather_bytes", bytes))
    }

    /// Gives every rank all ranks' `value`, in rank order.
    #[track_caller]
    pub fn allgather_value<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Op<Vec<T>> {
        let bytes = self.bytes_or_failure("allgather_value", encode(value));
        let finish = |output| unbox::<Result<Vec<Bytes>>>(output)?.iter().map(decode).collect();
        self.issue_computing(finish, |call| allgather(call, "allgather_value", bytes))
    }

    /// Sends `bytes` to rank `to`, for its [`recv_bytes`](Self::recv_bytes).
    #[track_caller]
    pub fn send_bytes(&mut self, bytes: impl Into<Bytes>, to: usize, tag: u64) -> Op<()> {
        let bytes = bytes.into();
        self.issue_with((), |call| {
            let data = call.memory.hold(bytes);
            submit_bytes(call, Route { to: Some(to), from: None, tag }, data)
        })
    }

    /// Sends `value` to rank `to`, for its [`recv_value`](Self::recv_value). A `str` is received as a
    /// `String`, and a slice as a `Vec`.
    #[track_caller]
    pub fn send_value<T: Serialize + ?Sized>(&mut self, value: &T, to: usize, tag: u64) -> Op<()> {
        let bytes = encode(value);
        let sent = self.send_bytes(self.bytes_or_failure("send_value", bytes.clone()), to, tag);
        match bytes {
            Ok(_) => sent,
            Err(problem) => self.issue_with((), |call| call.dismiss("send_value", problem)),
        }
    }

    /// Receives a message of bytes from rank `from`, however long.
    ///
    /// # Cancel safety
    /// As for [`recv`](Self::recv): a dropped receive takes no message.
    #[track_caller]
    pub fn recv_bytes(&mut self, from: usize, tag: u64) -> Op<Bytes> {
        self.recv_unsized(Source::UpTo(from), tag, |output| Ok(delivered(output).1))
    }

    /// As [`recv_bytes`](Self::recv_bytes), from [any rank](Self::recv_any), which it also gives.
    ///
    /// # Cancel safety
    /// It is safe in `select!` and under `timeout`: a dropped receive takes no message.
    #[track_caller]
    pub fn recv_bytes_any(&mut self, tag: u64) -> Op<(usize, Bytes)> {
        self.recv_unsized(Source::Any, tag, |output| Ok(delivered(output)))
    }

    /// Receives a value from rank `from`.
    ///
    /// # Cancel safety
    /// As for [`recv`](Self::recv): a dropped receive takes no message.
    #[track_caller]
    pub fn recv_value<T: DeserializeOwned>(&mut self, from: usize, tag: u64) -> Op<T> {
        self.recv_unsized(Source::UpTo(from), tag, |output| decode(&delivered(output).1))
    }

    /// As [`recv_value`](Self::recv_value), from [any rank](Self::recv_any), which it also gives.
    ///
    /// # Cancel safety
    /// It is safe in `select!` and under `timeout`: a dropped receive takes no message.
    #[track_caller]
    pub fn recv_value_any<T: DeserializeOwned>(&mut self, tag: u64) -> Op<(usize, T)> {
        self.recv_unsized(Source::Any, tag, |output| {
            let (from, bytes) = delivered(output);
            Ok((from, decode(&bytes)?))
        })
    }

    #[track_caller]
    fn recv_unsized<T>(
        &mut self,
        source: Source,
        tag: u64,
        finish: fn(Box<dyn Any + Send>) -> Result<T>,
    ) -> Op<T> {
        let route = Route { to: None, from: Some(source), tag };
        self.issue_computing(finish, |call| submit_bytes(call, route, Span::EMPTY))
    }

    /// The bytes to send for a value. A rank that has no value to give still takes part, and sends the
    /// reason, so that the others get the same error.
    #[track_caller]
    fn bytes_or_failure(&self, name: &str, bytes: Result<Bytes, String>) -> Bytes {
        let caller = Caller::here();
        bytes.unwrap_or_else(|problem| {
            let operation = format!("{name} at {caller}");
            let header = Header::Failed { rank: self.rank, operation, problem };
            postcard::to_stdvec(&header).expect("a header can be encoded").into()
        })
    }
}

fn broadcast(call: Issuing, name: &'static str, bytes: Bytes, root: usize) -> Issued {
    // The owner of the bytes may run any code when its last handle is dropped, so that must be a guard.
    call.memory.hold(bytes.clone());
    if let Err(problem) = check_rank("root", root, call.team.group.size()) {
        return call.refuse(name, problem);
    }
    let signature = Signature { root: Some(root), ..Signature::new(OperationKind::Named(name)) };
    call.script(signature, move |it| {
        Box::pin(async move { it.broadcast_bytes(name, bytes, root).await })
    })
}

fn allgather(call: Issuing, name: &'static str, bytes: Bytes) -> Issued {
    call.memory.hold(bytes.clone());
    call.script(Signature::new(OperationKind::Named(name)), move |it| {
        Box::pin(async move { it.allgather_bytes(name, bytes).await })
    })
}

/// The source and the data of a receive that allocated its own room.
fn delivered(output: Box<dyn Any + Send>) -> (usize, Bytes) {
    let delivery = unbox::<Delivery>(output);
    (delivery.receipt.source, delivery.allocated.into())
}

fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Bytes, String> {
    encoding::encode(Vec::new(), &name_of::<T>(), value).map(Bytes::from)
}

fn decode<T: DeserializeOwned>(bytes: &Bytes) -> Result<T> {
    encoding::decode(bytes, &name_of::<T>())
}

fn decode_one<T: DeserializeOwned>(output: Box<dyn Any + Send>) -> Result<T> {
    decode(&unbox::<Result<Bytes>>(output)?)
}
