//! The interface that a transport implements, from choosing it to closing it.
//!
//! 1. **Choosing.** When a rank learns of a peer, it takes the first transport that
//!    [`reaches`](Transport::reaches) the peer, and [`start`](Transport::start)s that transport if this
//!    is its first peer. A job therefore never loads a library that it does not need.
//! 2. **Connecting.** The first transfer or control message for the peer opens the control channel.
//!    Each rank then sends its transport's [`address`](Transport::address) over the channel, and
//!    gives the address that it receives to [`connect`](Transport::connect), which makes the
//!    [`Endpoint`]. So two ranks that exchange data always notice each other's death.
//! 3. **Transfers.** The peer queues transfers until there is an endpoint, and sends also until the
//!    endpoint [`is_ready_to_send`](Endpoint::is_ready_to_send). A transport needs no such queue of
//!    its own. Dropping a [`Transfer`] cancels it.
//! 4. **Failing.** A transfer that cannot finish ends with an error. It may also stay pending, since
//!    the watchdog notices a dead peer through the control channel, and a dead network by
//!    [probing](super::probe) the endpoint's [`data_path`](Endpoint::data_path). The endpoint hears
//!    of a lost peer through [`fail`](Endpoint::fail), and of messages that a failed team will never
//!    receive through [`discard`](Endpoint::discard).
//! 5. **Closing.** When the rank leaves its last team, [`close`](Transport::close) lets sent data
//!    reach the peers. Then the endpoints and the transport are dropped.
//!
//! Every method is called under the engine's lock and must not block. A transport that has to poll
//! something adds itself to the executor as a [`Source`](crate::engine::Source) when it starts.
//!
//! The smallest transport implements five methods: `reaches`, `start`, `connect`, `send` and `recv`.
//! It reaches a buffer's bytes through `Memory::read` and `Memory::write`, and returns a
//! [`Transfer::ended`] or a [`Transfer::from_future`]. For a first try it can even send its data over the
//! control channel, in [control messages](crate::control::ControlMessage) of less than 64 MiB whose
//! topic is [`ENDPOINT_TOPIC`]. [`Channel::tell`] sends one, and it comes to the other side's
//! [`on_message`](Endpoint::on_message), where [`Message::decode`] gives the value back. `Memory::write`
//! needs a span exactly as long as the bytes. A fast transport keeps a
//! [`TransferTable`](super::transfer::TransferTable) instead, and allocates nothing for a transfer.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::LocalBoxFuture;

use super::transfer::Transfer;
use crate::bootstrap::{PeerInfo, Streams};
use crate::buffer::{Heap, Memory, Span};
use crate::config::Config;
use crate::control::{Channel, Message, SharedMemory, Tasks, Topic};
use crate::engine::Executor;
use crate::error::{Error, Loss, Result};

/// The topic of the control messages that a pair of endpoints send each other.
pub(crate) const ENDPOINT_TOPIC: Topic = Topic(b'd');

/// What a rank gives its transports to work with.
pub(crate) struct Resources {
    pub config: Config,
    /// What this rank tells the others about itself.
    pub info: Rc<RefCell<PeerInfo>>,
    pub executor: Rc<Executor>,
    /// The memory that ranks on this host can map.
    pub heap: Arc<Heap>,
    /// Opens and accepts authenticated TCP streams.
    pub streams: Streams,
    /// The rank's tasks on the progress thread.
    pub tasks: Rc<Tasks>,
}

impl Resources {
    pub fn system_error(&self, action: &str, cause: io::Error) -> Error {
        Error::system(format_args!("{action} on rank {}", self.info.borrow().rank), cause)
    }
}

/// What a peer's transport needs to make an endpoint to this rank.
#[derive(Default)]
pub(crate) struct EndpointAddress {
    pub bytes: Vec<u8>,
    /// Only for a peer on this machine.
    pub shared_memory: Option<SharedMemory>,
}

/// One way of moving data, with all that a rank keeps for it.
pub(crate) trait Transport: Any {
    /// Whether this transport can carry data between the two ranks. Both must get the same answer.
    fn reaches(own: &PeerInfo, peer: &PeerInfo, config: &Config) -> bool
    where
        Self: Sized;

    /// Called once for a rank, when the transport is first needed.
    fn start(resources: &Resources) -> Result<Rc<Self>>
    where
        Self: Sized;

    /// Whether its peers are connected before their team forms, and not on first use.
    fn connects_in_advance(&self) -> bool {
        false
    }

    /// Called once for a peer, before [`connect`](Self::connect).
    fn address(&self, _peer: &PeerInfo) -> Result<EndpointAddress> {
        Ok(EndpointAddress::default())
    }

    /// Makes the endpoint to `peer`, from the address that the peer's transport gave. The endpoint
    /// may keep `channel`, to send control messages to its counterpart.
    fn connect(
        self: Rc<Self>,
        peer: &PeerInfo,
        address: EndpointAddress,
        channel: &Rc<Channel>,
    ) -> Result<Rc<dyn Endpoint>>;

    /// Whether the library behind the transport can send from and receive into GPU memory.
    fn reaches_gpus(&self) -> bool {
        false
    }

    /// Ends when dropping the transport can no longer harm a peer, or soon after `is_overdue`.
    fn close<'a>(
        &'a self,
        _executor: &'a Executor,
        _is_overdue: &'a dyn Fn() -> bool,
    ) -> LocalBoxFuture<'a, ()> {
        Box::pin(async {})
    }
}

/// One rank's end of the data connection to one peer.
///
/// A send and a receive match if they have the same `key`. Those with one key match in the order in
/// which they were started. The keys below 16 are reserved for this layer and its transports.
pub(crate) trait Endpoint: Any {
    /// Starts sending the bytes of `memory` in `data`. A transport that cannot stop using them when
    /// the transfer is dropped must keep a clone of `memory` until it can.
    fn send(self: Rc<Self>, key: u64, memory: &Rc<Memory>, data: Span) -> Transfer;

    /// Starts receiving a message of at most `into.len` bytes, under the same rule for `memory`.
    /// A longer message gives [`TooLong`](super::TransferError::TooLong). A receive that is dropped
    /// before it has matched must take no message, and must let go of `memory` at once.
    fn recv(self: Rc<Self>, key: u64, memory: &Rc<Memory>, into: Span) -> Transfer;

    /// Whether sends may start. It is first asked when there is one, so the endpoint may begin to
    /// connect here, and then in every pass of the engine until it has said yes.
    fn is_ready_to_send(&self) -> bool {
        true
    }

    /// Takes a control message that the peer's endpoint has sent under [`ENDPOINT_TOPIC`].
    fn on_message(self: Rc<Self>, _message: &Message, _executor: &Executor) -> io::Result<()> {
        Ok(())
    }

    /// The state of the network that carries the data. `None` if there is nothing to probe, because
    /// the data cannot be cut off while the control channel works, or because none has passed yet.
    fn data_path(&self) -> Option<DataPath> {
        None
    }

    /// How the data travels, in a few words for `unisono doctor`. It may be known only after a transfer.
    fn route(&self) -> Option<String> {
        None
    }

    /// Whether either rank has begun to close, so that no probe may be sent or expected.
    fn is_closing(&self) -> bool {
        false
    }

    /// Drops the messages under `key` that have arrived and that nobody will receive. Only a transport
    /// whose senders cannot cancel needs this, so that they get their buffers back.
    fn discard(&self, _key: u64) {}

    /// Says that no more will be heard from the peer. Data that it sent before may still be received.
    fn fail(&self, _loss: Loss) {}
}

pub(crate) struct DataPath {
    /// The network's name, for error messages.
    pub network: String,
    /// Whether the transport has given this connection up.
    pub has_failed: bool,
    /// A count that changes whenever the transport moves anything that a probe may be queued behind.
    pub activity: u64,
}
