//! Shared memory behind the transport interface.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::channel::{Channel, Channels};
use super::header::{HeaderEntry, OwnHeader, ShmPeer};
use super::ring::Ring;
use crate::bootstrap::PeerInfo;
use crate::call::Collective;
use crate::config::Config;
use crate::control::{self, PeerId, SharedMemory};
use crate::engine::Source;
use crate::error::{Error, Result};
use crate::os::Caches;
use crate::os::socket::too_many_open_files;
use crate::transport::interface::{Endpoint, EndpointAddress, Resources, Transport};

pub(crate) struct Shm {
    header: Rc<OwnHeader>,
    channels: Rc<Channels>,
    /// The entries of the peers that have been sent an address, and whose own has not come yet.
    reserved: RefCell<FxHashMap<PeerId, HeaderEntry>>,
    /// This rank's number in the job, for error messages.
    rank: usize,
}

impl Shm {
    fn connect_error(&self, cause: io::Error) -> Error {
        Error::system(format_args!("connecting rank {}", self.rank), cause)
    }
}

impl Transport for Shm {
    fn reaches(own: &PeerInfo, peer: &PeerInfo, config: &Config) -> bool {
        own.is_shm_peer(peer, config)
    }

    fn start(resources: &Resources) -> Result<Rc<Shm>> {
        let Resources { config, info, executor, heap, .. } = resources;
        let header = OwnHeader::new(heap.clone());
        // A message costs as much as a broadcast between two ranks, so it takes that threshold. Unlike a
        // broadcast, a long message needs an answer even if it is copied, so the default differs.
        let zero_copy_from = config.algorithms.shm_sizes(Collective::Broadcast, 2).in_place;
        let zero_copy_from = zero_copy_from.unwrap_or(Caches::here().victim);
        let shm = Rc::new(Shm {
            header: header.map_err(|error| resources.system_error("sharing memory", error))?,
            channels: Channels::new(executor.clone(), zero_copy_from),
            reserved: RefCell::default(),
            rank: info.borrow().rank,
        });
        executor.add_source(shm.clone());
        Ok(shm)
    }

    /// The shared-memory collectives read every peer's segment from a team's first call on.
    fn connects_in_advance(&self) -> bool {
        true
    }

    fn address(&self, peer: &PeerInfo) -> Result<EndpointAddress> {
        let entry = self.header.reserve().map_err(|error| self.connect_error(error))?;
        let bytes = bytemuck::bytes_of(&entry.position()).to_vec();
        self.reserved.borrow_mut().insert(peer.identity, entry);
        let segment = self.header.heap.segment().clone();
        let doorbell = self.channels.executor.alarm.doorbell.clone();
        Ok(EndpointAddress { bytes, shared_memory: Some(SharedMemory { segment, doorbell }) })
    }

    fn connect(
        self: Rc<Self>,
        peer: &PeerInfo,
        EndpointAddress { bytes, shared_memory }: EndpointAddress,
        _: &Rc<control::Channel>,
    ) -> Result<Rc<dyn Endpoint>> {
        let open = || {
            let entry = self.reserved.borrow_mut().remove(&peer.identity);
            let entry = entry.ok_or_else(|| io::Error::other("a rank came twice"))?;
            let position =
                bytemuck::try_pod_read_unaligned(&bytes).or(Err(io::ErrorKind::InvalidData))?;
            // The kernel drops the descriptors if this process has no room for them.
            let shm_peer = ShmPeer::new(shared_memory.ok_or_else(too_many_open_files)?, position)?;
            io::Result::Ok(Ring::new(entry, shm_peer.into()))
        };
        let ring = open().map_err(|error| self.connect_error(error))?;
        Ok(Channel::new(ring, self.channels.clone()))
    }
}

impl Source for Shm {
    #[inline]
    fn progress(&self) -> bool {
        self.channels.progress()
    }

    fn arm(&self) -> bool {
        self.header.sleep().announce();
        true
    }

    fn disarm(&self) {
        self.header.sleep().retract();
    }
}
