//! Another rank, as the layers above see it.

use std::any::Any;
use std::cell::{Cell, OnceCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::interface::{DataPath, Endpoint, EndpointAddress, Transport};
use super::probe::{PROBE_KEY, Probe, ProbeMessage};
use super::queue::TransferQueue;
use super::shm::{self, ShmPeer};
use super::tcp::TcpEndpoint;
use super::transfer::{Transfer, TransferError};
use crate::bootstrap::PeerInfo;
use crate::buffer::{Memory, Span};
use crate::control::{Channel, ControlMessage};
use crate::engine::{Executor, until};
use crate::error::{Loss, Result};

/// Another rank of the job, with the control channel and the data connection to it. All teams that
/// contain both ranks share one `Peer`. Both connections are made on first use.
pub(crate) struct Peer {
    pub info: PeerInfo,
    pub(super) channel: Rc<Channel>,
    pub(super) transport: Rc<dyn Transport>,
    /// Set when the peer's address has arrived.
    pub(super) endpoint: OnceCell<Rc<dyn Endpoint>>,
    /// The same endpoint, if it is one of shared memory. The fast path uses it without a virtual call.
    shm_channel: OnceCell<Rc<shm::Channel>>,
    /// Likewise if it is one of TCP.
    tcp_endpoint: OnceCell<Rc<TcpEndpoint>>,
    /// Set once the endpoint is ready to send, and has been given all queued sends.
    can_send: Cell<bool>,
    queued_sends: TransferQueue,
    queued_receives: TransferQueue,
    probe: Probe,
    executor: Rc<Executor>,
    this: Weak<Peer>,
}

impl Peer {
    pub(super) fn new(
        info: PeerInfo,
        channel: Channel,
        transport: Rc<dyn Transport>,
        executor: Rc<Executor>,
    ) -> Rc<Peer> {
        Rc::new_cyclic(|this| Peer {
            info,
            channel: channel.into(),
            transport,
            endpoint: OnceCell::new(),
            shm_channel: OnceCell::new(),
            tcp_endpoint: OnceCell::new(),
            can_send: Cell::new(false),
            queued_sends: TransferQueue::default(),
            queued_receives: TransferQueue::default(),
            probe: Probe::default(),
            executor,
            this: this.clone(),
        })
    }

    /// Sends a control message. Messages arrive in order, and wait if there is no connection yet.
    pub fn tell(&self, message: &impl ControlMessage) {
        self.channel.tell(message);
    }

    /// Starts to open the control channel, unless that has been done or the peer is lost.
    pub fn connect(&self) {
        self.channel.connect();
    }

    /// Whether the control channel has been opened. It stays so when the peer is lost.
    pub fn is_connected(&self) -> bool {
        self.channel.is_connected()
    }

    pub fn is_dialing(&self) -> bool {
        self.channel.is_dialing()
    }

    /// Whether the control channel has been opened or is being dialed, so that using it adds no socket.
    pub fn is_linked(&self) -> bool {
        self.is_connected() || self.is_dialing()
    }

    pub fn is_in_process(&self) -> bool {
        self.channel.is_in_process()
    }

    /// Whether the peer is of a kind that is connected before any team with it forms.
    pub fn is_near(&self) -> bool {
        self.transport.connects_in_advance() || self.is_in_process()
    }

    /// Whether the peer's address has arrived. A peer sends it last of all that a new control channel
    /// begins with, so this rank has then missed nothing that the peer told others earlier.
    pub fn has_endpoint(&self) -> bool {
        self.endpoint.get().is_some()
    }

    pub fn awaits_endpoint(&self) -> bool {
        !self.has_endpoint() && !self.is_lost()
    }

    /// How and why the peer was lost, if no more will be heard from it.
    pub(super) fn loss(&self) -> Option<&(Loss, String)> {
        self.channel.loss()
    }

    pub fn is_lost(&self) -> bool {
        self.loss().is_some()
    }

    /// Whether the peer was given up while it may be running, and so may yet read this rank's memory.
    pub fn is_cut_off(&self) -> bool {
        matches!(self.loss(), Some((Loss::Silent, _)))
    }

    /// The peer's shared memory, for the collectives that read it directly.
    pub fn shm_peer(&self) -> Option<&Rc<ShmPeer>> {
        self.shm_channel().map(shm::Channel::shm_peer)
    }

    /// The shared-memory endpoint, for the fast path of short messages.
    #[inline]
    pub fn shm_channel(&self) -> Option<&shm::Channel> {
        self.shm_channel.get().map(Rc::as_ref)
    }

    /// The TCP endpoint, for the fast path of short collectives, unless sends are queued for it.
    #[inline]
    pub fn tcp_endpoint(&self) -> Option<&Rc<TcpEndpoint>> {
        self.tcp_endpoint.get().filter(|_| self.can_send.get() || self.start_queued_sends())
    }

    /// See [`Endpoint::route`].
    pub fn route(&self) -> Option<String> {
        self.endpoint.get()?.route()
    }

    /// See [`Transport::reaches_gpus`].
    pub fn reaches_gpus(&self) -> bool {
        self.transport.reaches_gpus()
    }

    /// Starts a send. [`Endpoint`] says how sends and receives match.
    #[inline]
    pub fn send(&self, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer {
        match self.endpoint.get() {
            Some(endpoint) if self.can_send.get() || self.start_queued_sends() => {
                endpoint.clone().send(key, memory, data)
            }
            _ => self.enqueue_send(key, memory, data),
        }
    }

    /// Starts a receive of at most `into.len` bytes.
    #[inline]
    pub fn recv(&self, key: u64, memory: &Rc<Memory>, into: Span) -> Transfer {
        match self.endpoint.get() {
            Some(endpoint) => endpoint.clone().recv(key, memory, into),
            None => self.enqueue(&self.queued_receives, key, memory, into),
        }
    }

    /// Drops the messages under `key` that the peer sent to a team that has failed.
    pub fn discard(&self, key: u64) {
        self.endpoint.get().inspect(|endpoint| endpoint.discard(key));
    }

    #[cold]
    fn enqueue(
        &self,
        queue: &TransferQueue,
        key: u64,
        memory: &Rc<Memory>,
        span: Span,
    ) -> Transfer {
        if let Some((_, reason)) = self.loss() {
            return Transfer::ended(Err(TransferError::Lost(reason.clone())));
        }
        self.connect();
        queue.push(key, memory, span)
    }

    /// While sends are queued, a task asks the endpoint in each pass whether they can start.
    #[cold]
    fn enqueue_send(&self, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer {
        if !self.queued_sends.is_awaited() {
            let this = self.this.clone();
            let is_done =
                |peer: Rc<Peer>| !peer.queued_sends.is_awaited() || peer.start_queued_sends();
            let task = until(move || this.upgrade().is_none_or(is_done));
            self.executor.resume(self.executor.spawn(task));
        }
        self.enqueue(&self.queued_sends, key, memory, data)
    }

    /// Returns false if the endpoint is not ready to send.
    #[cold]
    fn start_queued_sends(&self) -> bool {
        let Some(endpoint) = self.endpoint.get().filter(|it| it.is_ready_to_send()) else {
            return false;
        };
        self.can_send.set(true);
        self.queued_sends.start_all(|key, memory, data| endpoint.clone().send(key, memory, data));
        true
    }

    /// Makes the endpoint from the address that the peer has sent.
    pub(super) fn open_endpoint(&self, address: EndpointAddress) -> Result<()> {
        let endpoint = self.transport.clone().connect(&self.info, address, &self.channel)?;
        if let Ok(shm_channel) = (endpoint.clone() as Rc<dyn Any>).downcast() {
            self.shm_channel.get_or_init(|| shm_channel);
        }
        if let Ok(tcp_endpoint) = (endpoint.clone() as Rc<dyn Any>).downcast() {
            self.tcp_endpoint.get_or_init(|| tcp_endpoint);
        }
        self.endpoint.get_or_init(|| endpoint);
        self.queued_receives.start_all(|key, memory, into| self.recv(key, memory, into));
        self.executor.note_progress();
        Ok(())
    }

    pub(super) fn mark_lost(&self, loss: Loss, reason: &str) {
        for queue in [&self.queued_sends, &self.queued_receives] {
            queue.start_all(|_, _, _| Transfer::ended(Err(TransferError::Lost(reason.into()))));
        }
        self.channel.mark_lost(loss, reason.into());
        self.endpoint.get().inspect(|endpoint| endpoint.fail(loss));
    }

    /// Lets the shared memory for a peer that was cut off go with this value, as that peer has ended.
    pub fn retire(&self) {
        self.shm_channel().inspect(|channel| channel.fail(Loss::Ended));
    }

    /// The endpoint, if probes may pass through it.
    fn endpoint_to_probe(&self) -> Option<&Rc<dyn Endpoint>> {
        self.endpoint.get().filter(|endpoint| !endpoint.is_closing() && !self.is_lost())
    }

    /// Asks the peer for a [probe](super::probe), unless one is under way or there is nothing to probe.
    pub fn request_probe(&self) {
        if self.endpoint_to_probe().is_some_and(|it| it.data_path().is_some())
            && !self.probe.is_awaited()
        {
            self.probe.expect(self.recv(
                PROBE_KEY,
                &self.executor.requests.new_memory(),
                Span::EMPTY,
            ));
            self.tell(&ProbeMessage::Send);
        }
    }

    /// The state of the connection that carries the peer's data, and whether the requested probe is lost. The
    /// watchdog asks at each tick while an operation waits for the peer.
    pub fn check_data_path(&self, now: Duration, timeout: Duration) -> Option<(DataPath, bool)> {
        let path = self.endpoint_to_probe()?.data_path()?;
        let is_lost = self.probe.is_lost(&path, now, timeout);
        Some((path, is_lost))
    }

    pub(super) fn on_probe_message(&self, message: ProbeMessage) {
        match message {
            ProbeMessage::Send if self.endpoint_to_probe().is_some() => {
                let memory = self.executor.requests.new_memory();
                self.probe.keep_outgoing(self.send(PROBE_KEY, &memory, Span::EMPTY));
                self.tell(&ProbeMessage::Sent);
            }
            ProbeMessage::Send => {}
            ProbeMessage::Sent => self.probe.note_sent(),
        }
    }

    /// Whether control messages, an address or a probe are under way, so that it is too soon to close.
    pub(super) fn is_unsettled(&self) -> bool {
        self.channel.has_unsent_messages()
            || self.is_connected() && self.awaits_endpoint()
            || self.endpoint_to_probe().is_some() && self.probe.is_awaited()
    }
}
