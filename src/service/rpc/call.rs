//! The caller's side of a remote call.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, Stream, StreamExt};
use pin_project::pin_project;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{self, Procedure, Reply, Request, Sending};
use crate::api::{Address, Op, encoding};
use crate::call::Caller;
use crate::engine::Timer;
use crate::error::{Error, Result};
use crate::p2p::Delivery;

/// A message from the server, and the offset in it at which the reply's value starts.
type EncodedReply = (Vec<u8>, usize);

/// A call that is under way, without its types. Dropping it cancels the call.
struct Pending {
    procedure: Arc<Procedure>,
    to: usize,
    /// Its tag is that of the replies.
    address: Address,
    /// Whether the tag is open, so that replies are kept between receives.
    is_streaming: bool,
    request: Sending,
    next_reply: Option<Op<Delivery>>,
    /// Whether the server has nothing to cancel: it has finished, or never got the request.
    is_over: bool,
    started_at: Instant,
    /// The limit for the whole call. Without one, each reply has the default deadline.
    deadline: Option<Duration>,
    /// It is started only if the call has to wait.
    timer: Option<Pin<Box<Timer>>>,
}

impl Pending {
    /// Is ready with the next encoded reply, or with `None` after the last.
    fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<EncodedReply>>> {
        if let Some(Poll::Ready(sent)) = self.request.op.as_mut().map(|op| op.poll_unpin(cx)) {
            self.request.op = None;
            self.is_over = sent.is_err();
            sent?;
        }
        // A slow reader always finds a reply waiting, and so never gets as far as the timer.
        if self.is_streaming && self.deadline.is_some_and(|it| self.started_at.elapsed() > it) {
            return Poll::Ready(Err(self.timed_out()));
        }
        let (job, address, to) = (&self.procedure.job, self.address, self.to);
        let next_reply = self.next_reply.get_or_insert_with(|| job.recv(address, Some(to)));
        let Poll::Ready(delivery) = next_reply.poll_unpin(cx) else {
            return self.poll_deadline(cx).map(Err);
        };
        self.next_reply = None;
        self.timer.take_if(|_| self.deadline.is_none());
        let message = delivery?.allocated;
        let (reply, value) = postcard::take_from_bytes(&message)
            .map_err(|error| Error::undecodable(&self.procedure.types, error))?;
        self.is_over = !matches!(reply, Reply::Value { is_last: false });
        Poll::Ready(match reply {
            Reply::Value { .. } => {
                let start = message.len() - value.len();
                Ok(Some((message, start)))
            }
            Reply::End => Ok(None),
            Reply::Failed(reason) => Err(self.handler_failed(reason)),
            Reply::WrongTypes(served) => {
                let problem = format!("rank {to} serves {} for {served}", address.label);
                Err(Error::undecodable(&self.procedure.types, problem))
            }
        })
    }

    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        if self.timer.is_none() {
            let spent = self.deadline.map_or(Duration::ZERO, |_| self.started_at.elapsed());
            self.timer = self.procedure.job.timer(self.limit().saturating_sub(spent)).map(Box::pin);
        }
        ready!(self.timer.as_mut().map_or(Poll::Pending, |timer| timer.as_mut().poll(cx)));
        Poll::Ready(self.timed_out())
    }

    fn limit(&self) -> Duration {
        self.deadline.unwrap_or(self.procedure.job.default_deadline())
    }

    fn timed_out(&self) -> Error {
        let operation = format!("{} on rank {}", self.describe(), self.procedure.job.rank());
        let setting = self.deadline.map_or("UNISONO_DEADLINE", |_| "the call's deadline");
        Error::late(vec![self.to], &operation, self.limit(), setting)
    }

    fn handler_failed(&self, reason: String) -> Error {
        Error::HandlerFailed { rank: self.to, operation: self.describe(), reason }
    }

    fn describe(&self) -> String {
        format!("{} at {}", self.address.label, self.address.caller)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let (Procedure { job, address, .. }, reply_tag) = (&*self.procedure, self.address.tag);
        self.next_reply = None;
        if self.is_streaming {
            job.close_tag(self.to, reply_tag);
        }
        if !self.is_over && !self.request.withdraw() {
            let cancel = protocol::begin(&Request {
                caller: job.identity(),
                reply_tag,
                is_cancellation: true,
            });
            drop(protocol::send(job, *address, self.to, cancel));
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly every call is pending")]
enum State {
    Pending(Pending),
    Refused(Error),
    Ended,
}

/// The stream of [`Rpc::call_streaming`](super::Rpc::call_streaming).
#[must_use = "dropping a call cancels it"]
pub struct Replies<R> {
    state: State,
    reply: PhantomData<fn() -> R>,
}

impl<R: DeserializeOwned> Replies<R> {
    pub(super) fn start<Q: Serialize>(
        procedure: &Arc<Procedure>,
        (to, caller): (usize, Caller),
        query: &Q,
        is_streaming: bool,
    ) -> Replies<R> {
        let reply_tag = protocol::new_reply_tag();
        let header =
            Request { caller: procedure.job.identity(), reply_tag, is_cancellation: false };
        let request = encoding::encode(protocol::begin(&header), &procedure.types, query);
        let state = begin(procedure, (to, caller), reply_tag, request, is_streaming);
        Replies { state, reply: PhantomData }
    }

    /// Limits the whole call, from its start until the last reply has been read. Without this, each
    /// reply has [`Config::deadline`](crate::Config::deadline).
    pub fn deadline(mut self, deadline: Duration) -> Replies<R> {
        self.set_deadline(deadline);
        self
    }

    fn set_deadline(&mut self, deadline: Duration) {
        if let State::Pending(pending) = &mut self.state {
            (pending.deadline, pending.timer) = (Some(deadline), None);
        }
    }
}

fn begin(
    procedure: &Arc<Procedure>,
    (to, caller): (usize, Caller),
    reply_tag: u64,
    request: Result<Vec<u8>, String>,
    is_streaming: bool,
) -> State {
    let (job, address) = (&procedure.job, Address { caller, ..procedure.address });
    let request = match request {
        Ok(request) => request,
        Err(problem) => {
            let (rank, operation) = (job.rank(), format!("{} at {caller}", address.label));
            return State::Refused(Error::InvalidArgument { rank, operation, problem });
        }
    };
    // A reply that arrives while neither of these holds would be thrown away.
    let replies = Address { tag: reply_tag, ..address };
    if is_streaming {
        job.open_tag(reply_tag);
    }
    let next_reply = Some(job.recv(replies, Some(to)));
    State::Pending(Pending {
        request: Sending::start(job, address, to, request),
        procedure: procedure.clone(),
        to,
        address: replies,
        is_streaming,
        next_reply,
        is_over: false,
        started_at: Instant::now(),
        deadline: None,
        timer: None,
    })
}

impl<R: DeserializeOwned> Stream for Replies<R> {
    type Item = Result<R>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        let state = &mut self.get_mut().state;
        let State::Pending(pending) = state else {
            let State::Refused(error) = std::mem::replace(state, State::Ended) else {
                return Poll::Ready(None);
            };
            return Poll::Ready(Some(Err(error)));
        };
        let reply = match ready!(pending.poll_reply(cx)) {
            Ok(Some((message, start))) => Some(encoding::decode(&message[start..], "")),
            Ok(None) if pending.is_streaming => None,
            Ok(None) => Some(Err(pending.handler_failed("it ended without a reply".into()))),
            Err(error) => Some(Err(error)),
        };
        if pending.is_over || !pending.is_streaming || !matches!(reply, Some(Ok(_))) {
            *state = State::Ended;
        }
        Poll::Ready(reply)
    }
}

/// The future of [`Rpc::call`](super::Rpc::call). Dropping it cancels the call.
#[pin_project]
#[must_use = "dropping a call cancels it"]
pub struct Call<R> {
    #[pin]
    replies: Replies<R>,
}

impl<R: DeserializeOwned> Call<R> {
    pub(super) fn new(replies: Replies<R>) -> Call<R> {
        Call { replies }
    }

    /// Replaces [`Config::deadline`](crate::Config::deadline) for this call, counting from its start.
    /// When it runs out, the call is cancelled and gives [`Error::Timeout`].
    pub fn deadline(self, deadline: Duration) -> Call<R> {
        Call { replies: self.replies.deadline(deadline) }
    }
}

impl<R: DeserializeOwned> Future for Call<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let reply = ready!(self.project().replies.poll_next(cx));
        Poll::Ready(reply.expect("a call was polled after it had finished"))
    }
}

/// A call that also gives the rank that it went to.
#[pin_project]
struct RankedCall<R>(usize, #[pin] Call<R>);

impl<R: DeserializeOwned> Future for RankedCall<R> {
    type Output = (usize, Result<R>);

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.1.poll(cx).map(|result| (*this.0, result))
    }
}

/// The stream of [`Rpc::call_all`](super::Rpc::call_all).
#[must_use = "dropping a call cancels it"]
pub struct CallAll<R> {
    calls: FuturesUnordered<RankedCall<R>>,
}

impl<R: DeserializeOwned> CallAll<R> {
    pub(super) fn new(calls: impl Iterator<Item = (usize, Call<R>)>) -> CallAll<R> {
        CallAll { calls: calls.map(|(rank, call)| RankedCall(rank, call)).collect() }
    }

    /// Gives each of the calls a [deadline](Call::deadline).
    pub fn deadline(self, deadline: Duration) -> CallAll<R> {
        CallAll::new(self.calls.into_iter().map(|it| (it.0, it.1.deadline(deadline))))
    }
}

impl<R: DeserializeOwned> Stream for CallAll<R> {
    type Item = (usize, Result<R>);

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().calls.poll_next_unpin(cx)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.calls.size_hint()
    }
}
