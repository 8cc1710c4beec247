//! A rank's TCP endpoints, as a transport and as a source of the engine's events.

use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures::future::{LocalBoxFuture, poll_fn};
use rustc_hash::FxHashMap;

use super::dialing::{Arrival, Dialer};
use super::endpoint::{Shared, TcpEndpoint};
use super::readiness::Readiness;
use crate::bootstrap::{PeerInfo, StreamAddress};
use crate::config::Config;
use crate::control::socket::decode;
use crate::control::{Channel, PeerId};
use crate::engine::{Executor, Source};
use crate::error::{Error, Result};
use crate::select::Link;
use crate::transport::interface::{Endpoint, EndpointAddress, Resources, Transport};

/// Long messages between two machines use at least this many streams. Clouds limit a flow to about
/// 5 Gbit/s, and one thread cannot fill many more than four such flows.
const STREAMS: usize = 4;
/// While no more streams than this are awaited, calling each is quicker than asking epoll first.
const FEW_STREAMS: usize = 2;

pub(crate) struct Tcp {
    shared: Rc<Shared>,
    info: Rc<RefCell<PeerInfo>>,
    endpoints: RefCell<FxHashMap<PeerId, Weak<TcpEndpoint>>>,
    /// For each peer that has been sent this rank's address and whose own has not come, its streams.
    early: RefCell<FxHashMap<PeerId, Vec<Arrival>>>,
    /// How many streams the busy endpoints had after the last pass.
    awaited_streams: Cell<usize>,
    is_armed: Cell<bool>,
}

impl Tcp {
    fn connect_error(&self, cause: std::io::Error) -> Error {
        Error::system(format_args!("connecting rank {}", self.info.borrow().rank), cause)
    }

    #[cold]
    fn take_arrival(&self, arrival: Arrival) {
        if let Some(early) = self.early.borrow_mut().get_mut(&arrival.peer) {
            early.push(arrival);
        } else if let Some(endpoint) =
            self.endpoints.borrow().get(&arrival.peer).and_then(Weak::upgrade)
        {
            endpoint.take_arrival(arrival);
        }
    }
}

impl Transport for Tcp {
    fn reaches(_: &PeerInfo, _: &PeerInfo, _: &Config) -> bool {
        true
    }

    fn start(resources: &Resources) -> Result<Rc<Tcp>> {
        let Resources { info, executor, tasks, streams, .. } = resources;
        resources.config.check_network()?;
        let readiness = Readiness::new()
            .and_then(|it| executor.alarm.add(it.as_fd()).map(|()| Rc::new(it)))
            .map_err(|error| resources.system_error("starting TCP", error))?;
        let dialer = Dialer::new(streams.clone(), executor.alarm.doorbell.clone());
        tasks.spawn(dialer.clone().accept_all());
        let (busy, extra_streams, endpoints, early, awaited_streams, is_armed) = Default::default();
        let (executor, tasks, info) = (executor.clone(), tasks.clone(), info.clone());
        let link =
            resources.config.algorithms.link(Link::among(info.borrow().interface.into_iter()));
        let is_local_network = link.latency < Duration::from_millis(1);
        let shared = Rc::new(Shared {
            executor,
            tasks,
            dialer,
            readiness,
            busy,
            extra_streams,
            last_long_peer: Cell::new(None),
            is_local_network,
        });
        let tcp = Rc::new(Tcp { shared, info, endpoints, early, awaited_streams, is_armed });
        tcp.shared.executor.add_source(tcp.clone());
        Ok(tcp)
    }

    fn address(&self, peer: &PeerInfo) -> Result<EndpointAddress> {
        let address = self.shared.dialer.streams.address().map_err(|it| self.connect_error(it))?;
        self.early.borrow_mut().insert(peer.identity, Vec::new());
        let bytes = postcard::to_stdvec(&address).expect("an address can be encoded");
        Ok(EndpointAddress { bytes, shared_memory: None })
    }

    fn connect(
        self: Rc<Self>,
        peer: &PeerInfo,
        address: EndpointAddress,
        channel: &Rc<Channel>,
    ) -> Result<Rc<dyn Endpoint>> {
        let address: StreamAddress = decode(&address.bytes).map_err(|it| self.connect_error(it))?;
        let own = self.info.borrow();
        let is_dialer = if channel.is_in_process() {
            own.identity < peer.identity
        } else {
            channel.has_dialed()
        };
        let streams = match own.machine == peer.machine {
            true => 1,
            false => STREAMS.next_multiple_of(address.rails.len().max(1)),
        };
        let (shared, channel) = (self.shared.clone(), channel.clone());
        let endpoint =
            TcpEndpoint::new(shared, channel, (peer.clone(), address), is_dialer, streams);
        let endpoints = &mut *self.endpoints.borrow_mut();
        endpoints.retain(|_, endpoint| endpoint.strong_count() > 0);
        endpoints.insert(peer.identity, Rc::downgrade(&endpoint));
        let early = self.early.borrow_mut().remove(&peer.identity);
        early.into_iter().flatten().for_each(|arrival| endpoint.take_arrival(arrival));
        Ok(endpoint)
    }

    fn close<'a>(
        &'a self,
        _: &'a Executor,
        is_overdue: &'a dyn Fn() -> bool,
    ) -> LocalBoxFuture<'a, ()> {
        let endpoints = self.endpoints.borrow();
        let open = endpoints.values().filter_map(Weak::upgrade);
        let mut closing = Vec::from_iter(open.map(|endpoint| Box::pin(endpoint.close())));
        Box::pin(poll_fn(move |cx| {
            closing.retain_mut(|it| it.as_mut().poll(cx).is_pending());
            if closing.is_empty() || is_overdue() { ().into() } else { std::task::Poll::Pending }
        }))
    }
}

impl Source for Tcp {
    #[inline]
    fn progress(&self) -> bool {
        let Shared { dialer, readiness, busy, .. } = &*self.shared;
        dialer.take_arrivals().into_iter().flatten().for_each(|it| self.take_arrival(it));
        let (busy, mut has_moved) = (&mut *busy.borrow_mut(), false);
        if busy.is_empty() {
            return false;
        }
        let is_few = self.awaited_streams.get().max(busy.len()) <= FEW_STREAMS;
        readiness.begin_pass(is_few && !self.is_armed.get());
        let (mut index, mut awaited) = (0, 0);
        while let Some(endpoint) = busy.get(index) {
            if let Some(endpoint) = endpoint.upgrade()
                && let Some(streams) = endpoint.progress(&mut has_moved)
            {
                (index, awaited) = (index + 1, awaited + streams);
            } else {
                busy.swap_remove(index);
            }
        }
        self.awaited_streams.set(awaited);
        has_moved
    }

    /// The pass that follows puts the awaited sockets into epoll.
    fn arm(&self) -> bool {
        let Shared { executor, readiness, busy, .. } = &*self.shared;
        if busy.borrow().is_empty() {
            return true;
        }
        self.is_armed.set(true);
        // This takes the old events, which would wake the progress thread at once.
        readiness.begin_pass(false);
        executor.alarm.listen_once(readiness.as_fd()).is_ok()
    }

    fn is_buffered(&self) -> bool {
        !self.shared.busy.borrow().is_empty()
    }

    fn disarm(&self) {
        self.is_armed.set(false);
    }
}
