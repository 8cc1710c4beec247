//! Bytes and serde values, whose length the receiver does not know.

use std::any::{Any, type_name};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::arguments::check_rank;
use super::issue::{Issued, Issuing, as_made};
use super::messages::errand;
use super::{Comm, Op};
use crate::error::{Error, Result};
use crate::team::{Receipt, Signature, Verb};

type Made = Box<dyn Any + Send>;

/// # Data of unknown length
///
/// Values are encoded with [postcard], so their types must not need a self-describing format, as
/// `serde_json::Value` and untagged enums do.
///
/// Errors are as described [above](Comm#errors). Data above [`Config::max_message`] is refused on
/// both sides with [`Error::TooLarge`] before any of it moves, and a value that cannot be encoded,
/// or is of another type than the receiver's, gives [`Error::InvalidArgument`] or
/// [`Error::Undecodable`]. Those leave the team usable. Dropping the [`Op`] detaches it.
///
/// [`Config::max_message`]: crate::Config::max_message
impl Comm {
    /// Gives every rank the root's `bytes`. The others' are ignored.
    #[track_caller]
    pub fn broadcast_bytes(&mut self, bytes: impl Into<Bytes>, root: usize) -> Op<Bytes> {
        let bytes = Ok(bytes.into());
        self.issue_making(as_made, |call| broadcast(call, "broadcast_bytes", bytes, root))
    }

    /// Gives every rank the root's `value`. The others' is ignored, and may be `None`.
    ///
    /// ```
    /// # let mut comm = unisono::Comm::local(1)?.remove(0);
    /// let settings = (comm.rank() == 0).then(|| ("adam".to_owned(), 0.001));
    /// let settings = comm.broadcast_value(settings.as_ref(), 0).wait()?;
    /// assert_eq!(settings, ("adam".to_owned(), 0.001));
    /// # unisono::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &mut self,
        value: Option<&T>,
        root: usize,
    ) -> Op<T> {
        let bytes = match value {
            _ if self.rank != root => Ok(Bytes::new()),
            Some(value) => encode(value),
            None => Err("the root has no value. Give it `Some`".into()),
        };
        self.issue_making(decode_one, |call| broadcast(call, "broadcast_value", bytes, root))
    }

    /// Gives every rank all ranks' `bytes`, in rank order.
    #[track_caller]
    pub fn allgather_bytes(&mut self, bytes: impl Into<Bytes>) -> Op<Vec<Bytes>> {
        let bytes = Ok(bytes.into());
        self.issue_making(as_made, |call| allgather(call, "allgather_bytes", bytes))
    }

    /// Gives every rank all ranks' `value`, in rank order.
    #[track_caller]
    pub fn allgather_value<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Op<Vec<T>> {
        let bytes = encode(value);
        let finish = |made| as_made::<Vec<Bytes>>(made)?.iter().map(decode).collect();
        self.issue_making(finish, |call| allgather(call, "allgather_value", bytes))
    }

    /// Sends `bytes` to rank `to`, for its [`recv_bytes`](Self::recv_bytes).
    #[track_caller]
    pub fn send_bytes(&mut self, bytes: impl Into<Bytes>, to: usize, tag: u64) -> Op<()> {
        self.send_unsized(Ok(bytes.into()), to, tag)
    }

    /// Sends `value` to rank `to`, for its [`recv_value`](Self::recv_value).
    #[track_caller]
    pub fn send_value<T: Serialize>(&mut self, value: &T, to: usize, tag: u64) -> Op<()> {
        self.send_unsized(encode(value), to, tag)
    }

    /// Receives a message of bytes from rank `from`, however long.
    #[track_caller]
    pub fn recv_bytes(&mut self, from: usize, tag: u64) -> Op<Bytes> {
        self.issue_making(as_made, |call| {
            errand::<u8>(call, None, Some((from, Receipt::Whatever)), tag, true)
        })
    }

    /// Receives a value from rank `from`.
    #[track_caller]
    pub fn recv_value<T: DeserializeOwned>(&mut self, from: usize, tag: u64) -> Op<T> {
        self.issue_making(decode_one, |call| {
            errand::<u8>(call, None, Some((from, Receipt::Whatever)), tag, true)
        })
    }

    #[track_caller]
    fn send_unsized(&mut self, bytes: Result<Bytes, String>, to: usize, tag: u64) -> Op<()> {
        self.issue_making(
            |made| as_made::<Bytes>(made).map(drop),
            |call| match bytes {
                Ok(bytes) => {
                    let send = Some((to, call.memory.hold(bytes)));
                    errand::<u8>(call, send, None, tag, true)
                }
                Err(problem) => call.dismiss("send_value", problem),
            },
        )
    }
}

fn broadcast(
    call: Issuing,
    name: &'static str,
    bytes: Result<Bytes, String>,
    root: usize,
) -> Issued {
    match check_rank("root", root, call.team.size()).and(bytes) {
        Ok(bytes) => {
            // Its owner may run any code when the last handle goes, so that must be a keepsake.
            call.memory.hold(bytes.clone());
            let signature = Signature { root: Some(root), ..Signature::new(Verb::Named(name)) };
            call.script(signature, move |it| {
                Box::pin(async move { it.broadcast_bytes(name, bytes, root).await })
            })
        }
        Err(problem) => call.refuse(name, problem),
    }
}

fn allgather(call: Issuing, name: &'static str, bytes: Result<Bytes, String>) -> Issued {
    match bytes {
        Ok(bytes) => {
            call.memory.hold(bytes.clone());
            let signature = Signature::new(Verb::Named(name));
            call.script(signature, move |it| {
                Box::pin(async move { it.allgather_bytes(name, bytes).await })
            })
        }
        Err(problem) => call.refuse(name, problem),
    }
}

/// postcard does not describe its data, so another type could decode without complaint. The name of
/// the type therefore goes first.
fn encode<T: Serialize>(value: &T) -> Result<Bytes, String> {
    let encoded = postcard::to_stdvec(&(short_name::<T>(), value));
    encoded
        .map(Bytes::from)
        .map_err(|error| format!("{} cannot be encoded: {error}", type_name::<T>()))
}

fn decode<T: DeserializeOwned>(bytes: &Bytes) -> Result<T> {
    let expected = short_name::<T>();
    let undecodable = |problem| Error::Undecodable { expected: type_name::<T>().into(), problem };
    match postcard::take_from_bytes::<&str>(bytes) {
        Ok((name, rest)) if name == expected => {
            postcard::from_bytes(rest).map_err(|it| undecodable(it.to_string()))
        }
        Ok((name, _)) => Err(undecodable(format!("it is a {name}"))),
        Err(_) => Err(undecodable("it was sent as bytes".into())),
    }
}

fn decode_one<T: DeserializeOwned>(made: Made) -> Result<T> {
    decode(&as_made(made)?)
}

/// The type's name without paths, which differ between two programs that share the type.
fn short_name<T>() -> String {
    let words = type_name::<T>().split_inclusive(|it: char| !it.is_alphanumeric() && it != '_');
    words.filter(|word| !word.ends_with(':')).collect()
}
