//! What the launcher's processes tell each other, and the socket between a supervisor and its parent.
//!
//! A frame is a 32-bit length, then a value in postcard's encoding.

use std::io;
use std::marker::PhantomData;
use std::os::unix::net::UnixStream;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::hosts::Hosts;
use super::job::Job;
use crate::os::{Signal, descriptors};

/// What a supervisor is told.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Run(Box<Job>),
    RunOnHosts(Box<Job>, Hosts),
    /// The launcher has received the signal of this number.
    Signal(i32),
    /// The job has failed on another host.
    End,
    /// No host has anything left but replacements that wait to join.
    NoTeamIsLeft {
        has_succeeded: bool,
    },
}

/// What the supervisor of one host tells the [coordinator](super::ssh) of several.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Failed(Failure),
    /// Whether all that runs on the host is replacements that wait to join, and whether one of its
    /// ranks has succeeded.
    Waiting {
        is_waiting: bool,
        has_succeeded: bool,
    },
}

/// The first failure on a host.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub description: String,
    pub status: u8,
    /// A rank that the failed one had lost, and that is not known to have failed itself.
    pub lost_rank: Option<usize>,
}

impl Failure {
    pub fn message(&self) -> String {
        let loss = self.lost_rank.map(|rank| format!(" after it had lost rank {rank}"));
        format!("{}{}", self.description, loss.unwrap_or_default())
    }
}

/// One end of the socket, which sends `S` and receives `R`.
pub struct Link<S, R> {
    socket: UnixStream,
    incoming: BoxStream<'static, R>,
    has_ended: bool,
    sends: PhantomData<S>,
}

impl<S: Serialize, R: DeserializeOwned + 'static> Link<S, R> {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let reader = tokio::net::UnixStream::from_std(socket.try_clone()?)?;
        let next = async |mut reader| Some((read_frame(&mut reader).await.ok()?, reader));
        let incoming = stream::unfold(reader, next).fuse().boxed();
        Ok(Link { socket, incoming, has_ended: false, sends: PhantomData })
    }

    /// The other end always reads, so this hardly blocks. If it has gone, `receive` shows that.
    pub fn send(&self, message: &S) {
        let _ = descriptors::write_all(&self.socket, &frame(message));
    }

    /// Returns `None` once the other end has gone. It is safe to cancel.
    pub async fn receive(&mut self) -> Option<R> {
        self.incoming.next().await
    }
}

impl Link<Report, Order> {
    /// The link closes only if the parent is killed, which counts as one SIGKILL.
    pub async fn next_order(&mut self) -> Order {
        match self.receive().await {
            Some(order) => order,
            None if std::mem::replace(&mut self.has_ended, true) => std::future::pending().await,
            None => Order::Signal(Signal::KILL.as_raw()),
        }
    }
}

impl Order {
    pub fn signal(&self) -> Option<Signal> {
        let Order::Signal(number) = self else { return None };
        Signal::from_named_raw(*number)
    }
}

pub fn frame(value: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(value).expect("the launcher's messages can be encoded");
    [&(body.len() as u32).to_be_bytes(), &body[..]].concat()
}

pub async fn read_frame<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let (length, mut body) = (from.read_u32().await?, Vec::new());
    from.take(length.into()).read_to_end(&mut body).await?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}
