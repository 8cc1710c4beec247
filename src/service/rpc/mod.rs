//! [`Rpc`]: remote calls between any ranks of a job, under a name.

mod call;
mod handlers;
mod protocol;
mod server;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::call::{Call, CallAll, Replies};
use self::protocol::Procedure;
use super::names;
use crate::api::{Job, encoding};
use crate::call::Caller;
use crate::error::{Error, Result};

/// One rank's handle on a named remote call, which takes a `Q` and gives an `R`. Get it from
/// [`Job::rpc`]. Any rank can [`serve`](Self::serve) it and [`call`](Self::call) it, also at once.
///
/// It is `Clone + Send + Sync`. Queries and replies are encoded as a [`Message`](super::Message) is.
/// To let a handler fail, make `R` a `Result`.
pub struct Rpc<Q, R> {
    procedure: Arc<Procedure>,
    types: PhantomData<Invariant<(Q, R)>>,
}

/// Marks a type that is both sent and received, but never held.
type Invariant<T> = fn(T) -> T;

impl Job {
    /// This rank's handle on the remote call with that name. Not collective: a call to a rank that
    /// does not serve it yet waits until that rank does.
    #[track_caller]
    pub fn rpc<Q, R>(&self, name: &str) -> Rpc<Q, R>
    where
        Q: Serialize + DeserializeOwned,
        R: Serialize + DeserializeOwned,
    {
        let (address, types) = (names::address("rpc", name), encoding::name_of::<(Q, R)>());
        let procedure = Procedure { job: self.clone(), address, types };
        Rpc { procedure: procedure.into(), types: PhantomData }
    }
}

impl<Q: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned> Rpc<Q, R> {
    /// Calls rank `to` of the job, which may be this one. The request goes out at once.
    ///
    /// # Errors
    /// [`Error::PeerLost`] if that rank goes or falls silent, and [`Error::Timeout`] at the call's
    /// [deadline](Call::deadline). [`Error::HandlerFailed`] if its handler panics or its server
    /// stops, and [`Error::Undecodable`] if it serves other types. Other calls are not affected.
    ///
    /// # Cancel safety
    /// Dropping the call cancels it: the server drops the handler's future, unless that has finished.
    #[track_caller]
    pub fn call(&self, to: usize, query: &Q) -> Call<R> {
        Call::new(Replies::start(&self.procedure, (to, Caller::here()), query, false))
    }

    /// Calls every rank of the job, this one included, and gives each rank with its result as they
    /// come. A rank that has gone gives its error at once.
    ///
    /// # Cancel safety
    /// Dropping a call of `next` loses nothing. Dropping the stream cancels the unfinished calls.
    #[track_caller]
    pub fn call_all(&self, query: &Q) -> CallAll<R> {
        let (caller, size) = (Caller::here(), self.procedure.job.size());
        let start =
            |to| (to, Call::new(Replies::start(&self.procedure, (to, caller), query, false)));
        CallAll::new((0..size).map(start))
    }

    /// As [`call`](Self::call), for a server that [streams](Self::serve_streaming) its replies. The
    /// stream ends after the last reply or the first error. A slow reader holds the handler back.
    ///
    /// # Cancel safety
    /// Dropping a call of `next` loses nothing. Dropping the stream cancels the call.
    #[track_caller]
    pub fn call_streaming(&self, to: usize, query: &Q) -> Replies<R> {
        Replies::start(&self.procedure, (to, Caller::here()), query, true)
    }

    /// A tower [`Service`](tower_service::Service) that calls rank `to`, for the usual layers. Its
    /// futures are those of [`call`](Self::call), so a layer that drops one cancels its call.
    #[track_caller]
    pub fn client(&self, to: usize) -> Client<Q, R> {
        Client { rpc: self.clone(), to, caller: Caller::here() }
    }

    /// Answers calls until this rank's last `Comm` has gone. `handler` gets the caller's rank and
    /// the query.
    ///
    /// The handlers run concurrently, inside this future. Spawn the work of one that computes for
    /// long, or run `serve` in several tasks, which then share the calls. A handler is dropped if its
    /// call is cancelled or its caller is lost, and its panic becomes its caller's error. So there
    /// are never more handlers than calls that are still wanted. To limit how many work at once, let
    /// each wait for a semaphore.
    ///
    /// # Cancel safety
    /// Dropping this future fails the calls that it has begun. The others wait for the next `serve`.
    pub fn serve<H, F>(&self, mut handler: H) -> impl Future<Output = ()> + use<Q, R, H, F>
    where
        H: FnMut(usize, Q) -> F,
        F: Future<Output = R>,
    {
        server::serve(self.procedure.clone(), move |from, query| {
            futures::stream::once(handler(from, query)).map(|reply| (reply, true))
        })
    }

    /// As [`serve`](Self::serve), for a handler that gives any number of replies, such as tokens.
    /// A plain [`call`](Self::call) takes the first and cancels the rest.
    ///
    /// # Cancel safety
    /// As for `serve`. A stream that has begun gives its reader an error after the replies so far.
    pub fn serve_streaming<H, S>(
        &self,
        mut handler: H,
    ) -> impl Future<Output = ()> + use<Q, R, H, S>
    where
        H: FnMut(usize, Q) -> S,
        S: Stream<Item = R>,
    {
        server::serve(self.procedure.clone(), move |from, query| {
            handler(from, query).map(|reply| (reply, false))
        })
    }
}

impl<Q, R> Clone for Rpc<Q, R> {
    fn clone(&self) -> Self {
        Rpc { procedure: self.procedure.clone(), types: PhantomData }
    }
}

impl<Q, R> fmt::Debug for Rpc<Q, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.procedure.address.label, self.procedure.types)
    }
}

/// The tower service of [`Rpc::client`]. It is always ready, so put a concurrency limit over it to
/// bound the calls in flight.
#[derive(Debug)]
pub struct Client<Q, R> {
    rpc: Rpc<Q, R>,
    to: usize,
    caller: Caller,
}

impl<Q, R> Clone for Client<Q, R> {
    fn clone(&self) -> Self {
        Client { rpc: self.rpc.clone(), ..*self }
    }
}

impl<Q: Serialize, R: DeserializeOwned> tower_service::Service<Q> for Client<Q, R> {
    type Response = R;
    type Error = Error;
    type Future = Call<R>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, query: Q) -> Call<R> {
        Call::new(Replies::start(&self.rpc.procedure, (self.to, self.caller), &query, false))
    }
}
