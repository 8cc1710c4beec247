//! A [`Connection`] behind the transport interface, with what its two ends say over the control channel.
//!
//! Of the two ranks, the one that dialed the control channel dials all streams, since its dials are known
//! to get through. The other asks it to. So two ranks that start at once make no connection twice.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::RemoteHandle;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::dialing::{Arrival, Dialer};
use super::outgoing::is_striped;
use super::readiness::Readiness;
use super::stream::Stream;
use crate::bootstrap::{PeerInfo, StreamAddress};
use crate::buffer::{Memory, Span};
use crate::control::{Channel, ControlMessage, Message, PeerId, Tasks, Topic};
use crate::engine::{Executor, until};
use crate::error::{Fault, Loss};
use crate::os::socket::is_shortage;
use crate::transport::interface::{DataPath, ENDPOINT_TOPIC, Endpoint};
use crate::transport::probe::PROBE_KEY;
use crate::transport::transfer::{Outcome, Transfer, TransferError, TransferTable};

/// A rank that has this many streams beside its main ones opens no more. They keep its interfaces
/// busy, and descriptors are scarce.
const MOST_EXTRA_STREAMS: usize = 64;

#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Asks the rank that dials to have so many streams.
    Connect { streams: usize },
    /// The sender has left its last team. It receives no more, and waits for its `streams` to be read.
    Closing { streams: usize },
}

impl ControlMessage for Notice {
    const TOPIC: Topic = ENDPOINT_TOPIC;
}

/// What all endpoints of a rank share.
pub(super) struct Shared {
    pub executor: Rc<Executor>,
    pub tasks: Rc<Tasks>,
    pub dialer: Arc<Dialer>,
    pub readiness: Rc<Readiness>,
    /// The endpoints that wait for their sockets. Only those are polled, so idle peers cost nothing.
    pub busy: RefCell<Vec<Weak<TcpEndpoint>>>,
    pub extra_streams: Cell<usize>,
    /// The peer of the last send that was long enough for several streams.
    pub last_long_peer: Cell<Option<PeerId>>,
    /// Whether the model of the link gives it the delay of a local network.
    pub is_local_network: bool,
}

pub(crate) struct TcpEndpoint {
    connection: RefCell<Connection>,
    shared: Rc<Shared>,
    channel: Rc<Channel>,
    peer: PeerInfo,
    address: StreamAddress,
    is_dialer: bool,
    /// How many streams long messages should have, and how many have been dialed or asked for.
    most_streams: usize,
    requested: Cell<usize>,
    /// Dropping one stops its dial.
    dials: RefCell<Vec<RemoteHandle<()>>>,
    dial_failure: RefCell<Option<io::Error>>,
    /// The keys whose next sends the fast path has made already.
    sent_early: RefCell<Vec<u64>>,
    is_listed: Cell<bool>,
    has_writing_task: Cell<bool>,
    is_closing: Cell<bool>,
    /// Why the peer receives no more, if the control channel has said so.
    departure: OnceCell<String>,
}

impl TcpEndpoint {
    pub(super) fn new(
        shared: Rc<Shared>,
        channel: Rc<Channel>,
        (peer, address): (PeerInfo, StreamAddress),
        is_dialer: bool,
        most_streams: usize,
    ) -> Rc<TcpEndpoint> {
        let (connection, requested, dials, dial_failure, sent_early) = Default::default();
        let (is_listed, has_writing_task, is_closing, departure) = Default::default();
        Rc::new(TcpEndpoint {
            connection,
            shared,
            channel,
            peer,
            address,
            is_dialer,
            most_streams,
            requested,
            dials,
            dial_failure,
            sent_early,
            is_listed,
            has_writing_task,
            is_closing,
            departure,
        })
    }

    /// Sees to it that there will be that many `streams`, or at least the main one.
    #[inline]
    fn request(&self, streams: usize) {
        if streams > self.requested.get() && !self.is_closing() {
            let room = MOST_EXTRA_STREAMS.saturating_sub(self.shared.extra_streams.get());
            let streams = if streams - 1 <= room { streams } else { 1 };
            self.open(self.requested.get()..streams);
        }
    }

    /// Decides how many streams carry the long message that is about to be sent. A rank that sends to
    /// several peers in turn has a flow to each already, and more would only overflow the switch.
    fn choose_streams(&self) -> usize {
        let last = self.shared.last_long_peer.replace(Some(self.peer.identity));
        let is_one_of_several = last.is_some_and(|it| it != self.peer.identity);
        let keeps_to_main = is_one_of_several && self.address.rails.len() <= 1;
        self.connection.borrow_mut().keeps_to_main_stream = keeps_to_main;
        if keeps_to_main { 1 } else { self.most_streams }
    }

    #[cold]
    fn open(&self, numbers: Range<usize>) {
        if numbers.is_empty() {
            return;
        }
        self.requested.set(numbers.end);
        self.shared.extra_streams.update(|count| count + numbers.end - numbers.start.max(1));
        if !self.is_dialer {
            return self.channel.tell(&Notice::Connect { streams: numbers.end });
        }
        for number in numbers {
            let (dialer, address) = (self.shared.dialer.clone(), self.address.clone());
            let (dial, handle) =
                dialer.dial(self.peer.clone(), address, number as u64).remote_handle();
            self.shared.tasks.spawn(dial);
            self.dials.borrow_mut().push(handle);
        }
    }

    pub(super) fn take_arrival(self: &Rc<Self>, Arrival { number, stream, .. }: Arrival) {
        if let Ok(stream) = &stream
            && (self.shared.is_local_network || stream.interface == "lo")
        {
            // BBR paces each stream at the rate that it last had. A collective's streams take turns
            // on the link, so that leaves a fifth of it idle. A sandbox may lack the option.
            let _ = crate::os::tcp::replace_bbr(stream.socket.as_fd());
        }
        self.update(|connection| match stream {
            Ok(stream) => connection
                .add_stream(Stream::new(stream, self.shared.readiness.clone()), number == 0),
            Err(error) if number > 0 => self.shared.executor.log.debug(|| {
                format!("cannot open stream {number} to rank {}: {error}", self.peer.rank)
            }),
            Err(error) if is_shortage(&error) => self.report_shortage(connection, error),
            Err(error) => drop(self.dial_failure.replace(Some(error))),
        });
    }

    /// The peer is not to blame, so the probe must not be left to find that there is no stream.
    fn report_shortage(&self, connection: &mut Connection, error: io::Error) {
        let fault = Fault::system(format_args!("connect to rank {}", self.peer.rank), error);
        connection.outgoing.fail_all(|| TransferError::Fault(fault.clone()));
        connection.incoming.fail_all(|| TransferError::Fault(fault.clone()));
    }

    /// Changes the connection, and has it polled for as long as that is needed.
    #[inline]
    fn update<T>(self: &Rc<Self>, change: impl FnOnce(&mut Connection) -> T) -> T {
        let connection = &mut *self.connection.borrow_mut();
        let result = change(connection);
        self.shared.executor.note_progress();
        if self.is_busy(connection) && !self.is_listed.replace(true) {
            self.shared.busy.borrow_mut().push(Rc::downgrade(self));
        }
        result
    }

    /// The engine stops when it has no task. Answers, probes and the rest of a cancelled send belong to
    /// no operation, so a task stands for the output until it has been written.
    #[inline]
    fn is_busy(self: &Rc<Self>, connection: &Connection) -> bool {
        let has_output = connection.has_output();
        if has_output && !connection.outgoing.is_awaited() && !self.has_writing_task.replace(true) {
            self.keep_engine_until(|it| {
                it.has_writing_task.set(it.connection.borrow().has_output());
                !it.has_writing_task.get()
            });
        }
        has_output || connection.wants_input()
    }

    #[cold]
    fn keep_engine_until(
        self: &Rc<Self>,
        is_done: impl Fn(&TcpEndpoint) -> bool + Unpin + 'static,
    ) {
        let (this, executor) = (Rc::downgrade(self), &self.shared.executor);
        executor
            .resume(executor.spawn(until(move || this.upgrade().is_none_or(|it| is_done(&it)))));
    }

    /// Moves the transfers on, and sets `has_moved` if any did. Returns how many streams are still to
    /// be polled, or `None` if the endpoint is no longer busy.
    #[inline(always)]
    pub(super) fn progress(self: &Rc<Self>, has_moved: &mut bool) -> Option<usize> {
        let connection = &mut *self.connection.borrow_mut();
        *has_moved |= connection.write() | connection.read();
        self.is_listed.set(self.is_busy(connection));
        self.is_listed.get().then(|| connection.streams())
    }

    /// Ends when the peer has all that was sent to it, or needs it no more.
    pub(super) async fn close(self: Rc<Self>) {
        self.is_closing.set(true);
        let streams = self.connection.borrow().streams();
        if streams == 0 || self.departure.get().is_some() {
            return;
        }
        self.channel.tell(&Notice::Closing { streams });
        let has_departed = || self.departure.get().is_some();
        self.update(|connection| connection.is_draining = true);
        until(|| has_departed() || !self.connection.borrow().has_output()).await;
        // The peer answers the end of the streams in kind, which wakes this rank. An acknowledgement would not.
        self.update(Connection::stop_writing);
        until(|| has_departed() || self.connection.borrow().is_delivered()).await;
    }

    fn note_departure(&self, connection: &mut Connection, reason: &str) {
        let reason = self.departure.get_or_init(|| reason.into());
        connection.fail_sends(|| TransferError::Lost(reason.clone()));
    }
}

/// # The [fast path](super::fast_path)
impl TcpEndpoint {
    #[inline]
    pub fn try_send(self: &Rc<Self>, key: u64, data: &[u8]) -> bool {
        self.shared.readiness.begin_pass(true);
        self.update(|connection| connection.try_send(key, data))
    }

    /// Waits for about as long as a round trip over loopback takes.
    #[inline]
    pub fn try_recv(self: &Rc<Self>, message: (u64, usize), take: impl FnOnce(&[u8])) -> bool {
        let polls = 1 + self.shared.executor.pace.get().spins();
        self.shared.readiness.begin_pass(true);
        self.update(|connection| {
            let has_taken = connection.try_recv(message, polls, take);
            connection.write();
            has_taken
        })
    }

    /// Has the next send under `key` end at once, because `try_send` has sent its message.
    pub fn skip_next_send(&self, key: u64) {
        self.sent_early.borrow_mut().push(key);
    }
}

/// A transfer's id is its index among the sends or the receives, with a low bit that is set for a send.
impl TransferTable for TcpEndpoint {
    fn poll(&self, id: u64, cx: &mut Context<'_>) -> Poll<Outcome> {
        let (connection, index) = (&mut *self.connection.borrow_mut(), id as usize / 2);
        match id % 2 {
            1 => connection.outgoing.completion(index).poll(cx),
            _ => connection.incoming.completion(index).poll(cx),
        }
    }

    fn release(&self, id: u64) {
        let (connection, index) = (&mut *self.connection.borrow_mut(), id as usize / 2);
        match id % 2 {
            1 => connection.release_send(index),
            _ => connection.incoming.release(index),
        }
    }
}

impl Endpoint for TcpEndpoint {
    fn send(self: Rc<Self>, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer {
        if self.sent_early.borrow_mut().extract_if(.., |it| *it == key).next().is_some() {
            return Transfer::ended(Ok(data.len));
        }
        if let Some(reason) = self.departure.get() {
            return Transfer::ended(Err(TransferError::Lost(reason.clone())));
        }
        self.request(if is_striped(data.len, self.most_streams) {
            self.choose_streams()
        } else {
            1
        });
        if key == PROBE_KEY {
            self.update(Connection::send_probe);
            return Transfer::ended(Ok(0));
        }
        let index = self.update(|connection| connection.send(key, memory, data));
        Transfer::running(self, 2 * index as u64 + 1)
    }

    fn recv(self: Rc<Self>, key: u64, memory: &Rc<Memory>, into: Span) -> Transfer {
        self.request(1);
        let index = self.update(|connection| {
            // A listener cannot tell whose stream it has had no descriptor for.
            if key == PROBE_KEY
                && connection.streams() == 0
                && let Err(error) = self.shared.readiness.as_fd().try_clone_to_owned()
            {
                self.report_shortage(connection, error);
            }
            let index = connection.incoming.post(key, memory, into);
            connection.write();
            index
        });
        Transfer::running(self, 2 * index as u64)
    }

    fn on_message(self: Rc<Self>, message: &Message, _: &Executor) -> io::Result<()> {
        match message.decode()? {
            Notice::Connect { streams } => self.request(streams),
            Notice::Closing { streams } => {
                self.update(|connection| {
                    self.note_departure(connection, "it has left the job");
                    connection.is_draining = true;
                });
                self.keep_engine_until(move |it| {
                    it.channel.loss().is_some() || it.connection.borrow().ended_streams() >= streams
                });
            }
        }
        Ok(())
    }

    fn data_path(&self) -> Option<DataPath> {
        let unconnected = || {
            let rail = self.address.rails.first();
            let name =
                rail.map_or_else(|| format!("to {}", self.peer.hostname), |it| it.name.clone());
            let network = match &*self.dial_failure.borrow() {
                Some(error) => format!("{name}, where connecting fails: {error}"),
                None => name,
            };
            (self.requested.get() > 0).then_some(DataPath {
                network,
                has_failed: false,
                activity: 0,
            })
        };
        self.connection.borrow().data_path().or_else(unconnected)
    }

    fn route(&self) -> Option<String> {
        self.connection.borrow().route()
    }

    fn is_closing(&self) -> bool {
        self.is_closing.get() || self.departure.get().is_some()
    }

    fn discard(&self, key: u64) {
        let connection = &mut *self.connection.borrow_mut();
        connection.incoming.discard(key);
        connection.write();
    }

    /// What the peer has sent is taken in now, so that a receive which is polled only once finds it.
    fn fail(&self, loss: Loss) {
        let connection = &mut *self.connection.borrow_mut();
        let reason = self.channel.loss().map_or("it is lost", |(_, reason)| reason);
        self.note_departure(connection, reason);
        if loss == Loss::Silent || self.dial_failure.borrow().is_some() {
            self.dials.take();
        }
        self.shared.readiness.begin_pass(true);
        connection.is_draining = loss != Loss::Silent;
        while connection.is_draining && connection.read() {}
        connection.is_draining = false;
    }
}

impl Drop for TcpEndpoint {
    fn drop(&mut self) {
        self.shared.extra_streams.update(|count| count - self.requested.get().saturating_sub(1));
    }
}
