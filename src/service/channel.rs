//! [`Channel`]: typed messages between any ranks of a job, under a name.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::future::FusedFuture;
use futures::{FutureExt, Sink, Stream};
use parking_lot::Mutex;
use pin_project::pin_project;

use super::message::{Message, encoded, raw_name};
use super::names;
use crate::api::{Address, Job, Op, Payload, encoding};
use crate::call::Caller;
use crate::error::{Error, Result};
use crate::p2p::{Delivery, TypeRefusal, short_code};

/// One rank's end of a named channel, on which any rank of the job can send values of type `T` to
/// any other. Get it from [`Job::channel`].
///
/// It is `Clone + Send + Sync`. Each message goes to one receive, on whichever clone. One sender's
/// messages arrive in order, and senders that have messages waiting take turns. The channel is also a
/// [`Stream`] of what [`recv`](Self::recv) gives, which ends when the rank's last `Comm` has gone.
/// Dropping a call of `next` loses nothing, but its receive stays posted: that clone gets the next
/// message, and keeps it until the clone is read again or dropped.
///
/// ```
/// # futures::executor::block_on(async {
/// let comms = unisono::Comm::local(2)?;
/// let [first, second] = [0, 1].map(|rank| comms[rank].job().channel::<String>("greetings"));
/// first.send(1, &"hello".to_owned()).await?;
/// assert_eq!(second.recv().await?, (0, "hello".to_owned()));
/// # unisono::Result::<()>::Ok(()) }).unwrap();
/// ```
pub struct Channel<T> {
    end: Arc<End>,
    /// The receive of the stream's next item.
    next: Mutex<Option<Op<Delivery>>>,
    message: PhantomData<fn(T) -> T>,
}

/// What the clones of a channel share.
struct End {
    job: Job,
    address: Address,
    type_name: String,
}

impl Job {
    /// This rank's end of the channel with that name. Not collective: messages that come before the
    /// channel is opened, or after it is dropped, wait for its next receive.
    #[track_caller]
    pub fn channel<T: Message>(&self, name: &str) -> Channel<T> {
        let element = short_code(&T::element());
        let is_encoded = element == short_code(&encoded());
        let type_name = if is_encoded { encoding::name_of::<T>() } else { raw_name(element) };
        let end = End { job: self.clone(), address: names::address("channel", name), type_name };
        Channel { end: end.into(), next: Mutex::default(), message: PhantomData }
    }
}

impl<T: Message> Channel<T> {
    /// Sends `value` to rank `to` of the job, which may be this one. The send starts at once, and
    /// ends when there is room for the message: see [the allowance](crate::Comm#messages). That does
    /// not mean that the message has been received.
    ///
    /// # Errors
    /// [`Error::PeerLost`] if that rank has gone, and [`Error::TooLarge`] above
    /// [`max_message`](crate::Config::max_message). [`Error::Undecodable`] once that rank has found
    /// that it expects another type. The channel stays usable.
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches the send: the message still goes, and is kept until it can. A
    /// send that still waits for its receiver when this rank's last `Comm` closes is given up.
    #[track_caller]
    pub fn send(&self, to: usize, value: &T) -> Op<()> {
        self.end.send::<T>(to, value.lend(&self.end.type_name), Caller::here())
    }

    /// Receives the next message from any rank, and tells which rank sent it. It has no deadline,
    /// and goes on waiting when ranks are lost.
    ///
    /// # Errors
    /// [`Error::Undecodable`] for a message of another type, which is then gone.
    /// [`Error::Unavailable`] once this rank's last `Comm` has gone.
    ///
    /// # Cancel safety
    /// It is safe in `select!` and under `timeout`: a dropped receive takes no message.
    pub fn recv(&self) -> Recv<T> {
        // An abandoned call of `next` may hold an earlier message.
        let op = self.next.lock().take().unwrap_or_else(|| self.end.recv());
        Recv { op, end: self.end.clone(), message: PhantomData }
    }

    /// A [`Sink`] that sends to rank `to`. It takes values by value, so ranks on this host read a
    /// [`SharedBuf`](crate::SharedBuf) where it lies.
    ///
    /// # Cancel safety
    /// A value that the sink has accepted still goes if the sink or a call on it is dropped.
    pub fn sink(&self, to: usize) -> ChannelSink<T> {
        ChannelSink { end: self.end.clone(), to, sending: None, message: PhantomData }
    }
}

impl End {
    fn send<T: Message>(
        &self,
        to: usize,
        payload: Result<Payload, String>,
        caller: Caller,
    ) -> Op<()> {
        let address = Address { caller, ..self.address };
        match payload {
            Ok(payload) => self.job.send((address, to), (T::element(), &self.type_name), payload),
            Err(problem) => {
                let (rank, operation) = (self.job.rank(), format!("{} at {caller}", address.label));
                Op::failed(Error::InvalidArgument { rank, operation, problem })
            }
        }
    }

    fn recv(&self) -> Op<Delivery> {
        self.job.recv(self.address, None)
    }

    /// Reads a message. If its type is wrong, the sender is told so too.
    fn read<T: Message>(&self, delivery: Delivery) -> Result<(usize, T)> {
        let (from, element, bytes) =
            (delivery.receipt.source, delivery.receipt.element, delivery.allocated);
        let name =
            (element == short_code(&encoded())).then(|| encoding::sent_name(&bytes)).flatten();
        if element == short_code(&T::element())
            && name.is_none_or(|name| encoding::are_alike(name, &self.type_name))
        {
            return Ok((from, T::read(bytes, &self.type_name, &self.job)?));
        }
        let (sent, label) =
            (name.map_or_else(|| raw_name(element), Into::into), self.address.label);
        let problem = format!("rank {from} sends a {sent} on {label}");
        let (tag, expected) = (self.address.tag, self.type_name.clone());
        self.job.refuse_type(from, TypeRefusal { tag, sent, expected });
        Err(Error::undecodable(&self.type_name, problem))
    }
}

impl<T> Clone for Channel<T> {
    fn clone(&self) -> Self {
        Channel { end: self.end.clone(), next: Mutex::default(), message: PhantomData }
    }
}

impl<T: Message> Stream for Channel<T> {
    type Item = Result<(usize, T)>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Channel { end, next, .. } = self.get_mut();
        let delivery = ready!(next.get_mut().get_or_insert_with(|| end.recv()).poll_unpin(cx));
        *next.get_mut() = None;
        // A receive from any rank fails only when the rank has no job any more.
        Poll::Ready(delivery.ok().map(|delivery| end.read(delivery)))
    }
}

impl<T> fmt::Debug for Channel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.end.address.label, self.end.type_name)
    }
}

/// The future of [`Channel::recv`]. Dropping it loses no message.
#[pin_project]
#[must_use = "a receive that is dropped takes no message"]
pub struct Recv<T> {
    #[pin]
    op: Op<Delivery>,
    end: Arc<End>,
    message: PhantomData<fn() -> T>,
}

impl<T: Message> Recv<T> {
    /// Blocks this thread until a message has come. For synchronous code.
    ///
    /// # Errors
    /// As awaiting it.
    pub fn wait(self) -> Result<(usize, T)> {
        self.end.read(self.op.wait()?)
    }
}

impl<T: Message> Future for Recv<T> {
    type Output = Result<(usize, T)>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        Poll::Ready(this.end.read(ready!(this.op.poll(cx))?))
    }
}

impl<T: Message> FusedFuture for Recv<T> {
    fn is_terminated(&self) -> bool {
        self.op.is_terminated()
    }
}

/// The [`Sink`] of [`Channel::sink`]. It is ready when its previous send has ended. Dropping it
/// detaches that send.
#[pin_project]
#[must_use = "a sink does nothing until it is given values"]
pub struct ChannelSink<T> {
    end: Arc<End>,
    to: usize,
    #[pin]
    sending: Option<Op<()>>,
    message: PhantomData<fn(T)>,
}

impl<T: Message> Sink<T> for ChannelSink<T> {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }

    fn start_send(self: Pin<&mut Self>, value: T) -> Result<()> {
        let mut this = self.project();
        let end = this.end;
        this.sending.set(Some(end.send::<T>(
            *this.to,
            value.give(&end.type_name),
            end.address.caller,
        )));
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let mut sending = self.project().sending;
        let sent =
            ready!(sending.as_mut().as_pin_mut().map_or(Poll::Ready(Ok(())), |it| it.poll(cx)));
        sending.set(None);
        Poll::Ready(sent)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }
}
