//! Reading the device memory of another rank on this host.
//!
//! The owner *exports* an address and sends it to the reader, which *imports* it. A reader in the
//! same process uses the address as it is. A reader in another process is never given a user's
//! buffer, but only a staging buffer, which it maps at its first use and keeps.
//!
//! A rank that aborts frees its buffers without asking who still reads them, so a reader must
//! protect itself. Between processes, the mapping keeps the memory alive. Within a process, the
//! reader holds a reference to the [`Owner`], and the owner's [`PeerMemory`] does not finish
//! closing until all such references are gone.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUcontext, CUdeviceptr};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::deferred_drop::DeferredDrop;
use super::virtual_memory::{DeviceMapping, Shareable, SharedId, check_peer_access, new_mailbox};
use crate::error::Result;
use crate::os::{Mailbox, MailboxName};

/// The ranks of this process whose memory may be read, by their random ids.
static OWNERS: Mutex<BTreeMap<u64, Arc<Owner>>> = Mutex::new(BTreeMap::new());

struct Owner {
    context: Arc<CudaContext>,
}

/// A device address in the form that is sent to a rank in the same process.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ExportedAddress {
    owner: u64,
    address: CUdeviceptr,
}

/// An imported address.
pub(crate) struct PeerAddress {
    pub address: CUdeviceptr,
    /// The owner's context, if that is another context of this process. Kernels cannot read the
    /// memory then, but `cuMemcpyPeerAsync` can, with or without peer access.
    pub other_context: Option<CUcontext>,
}

/// A staging buffer. It is free for reuse when only its [`PeerMemory`] refers to it.
pub(crate) type SharedStaging = Arc<DeferredDrop<Shareable>>;

/// One rank's exports and imports. Its context must be current when it is used, and it must be
/// closed, but only after the work that reads imported addresses has finished.
pub(crate) struct PeerMemory {
    id: u64,
    own: Arc<Owner>,
    /// These keep the imported addresses valid.
    owners_in_use: Vec<Arc<Owner>>,
    /// The mailboxes of the ranks in other processes that read this rank's staging buffers.
    pub readers: FxHashMap<usize, MailboxName>,
    staging: Vec<SharedStaging>,
    /// Which staging buffer has been shared with which rank.
    shared: FxHashSet<(SharedId, usize)>,
    mailbox: Option<Mailbox>,
    mappings: FxHashMap<SharedId, DeviceMapping>,
}

impl PeerMemory {
    pub fn new(context: &Arc<CudaContext>) -> PeerMemory {
        let id = u64::from_ne_bytes(crate::os::random());
        let own = Arc::new(Owner { context: context.clone() });
        OWNERS.lock().insert(id, own.clone());
        let (owners_in_use, readers, staging, shared, mailbox, mappings) = Default::default();
        PeerMemory { id, own, owners_in_use, readers, staging, shared, mailbox, mappings }
    }

    pub fn export(&self, address: CUdeviceptr) -> ExportedAddress {
        ExportedAddress { owner: self.id, address }
    }

    /// Returns an address that is valid until [`release`](Self::release), or `None` if the owner has
    /// aborted.
    pub fn import(&mut self, exported: &ExportedAddress) -> Option<PeerAddress> {
        let owner = self.owners_in_use.push_mut(OWNERS.lock().get(&exported.owner)?.clone());
        let other_context = (owner.context != self.own.context).then(|| owner.context.cu_ctx());
        Some(PeerAddress { address: exported.address, other_context })
    }

    /// Gives up all imported addresses. The work that reads them must have finished.
    pub fn release(&mut self) {
        self.owners_in_use.clear();
    }

    /// A staging buffer of at least `len` bytes that `reader`, one of the `readers`, can map.
    pub fn stage_for(&mut self, reader: usize, len: usize) -> Result<SharedStaging> {
        check_peer_access()?;
        // Unlike reading the count, `get_mut` is ordered after the last holder's accesses.
        let suits = |it: &mut SharedStaging| it.mapping.len >= len && Arc::get_mut(it).is_some();
        let staging = match self.staging.iter_mut().position(suits) {
            Some(index) => &self.staging[index],
            None => {
                let new = Shareable::new(&self.own.context, len.next_power_of_two())?;
                self.staging.push_mut(Arc::new(DeferredDrop::new(new)))
            }
        };
        if !self.shared.contains(&(staging.id, reader)) {
            staging.share(self.readers[&reader])?;
            self.shared.insert((staging.id, reader));
        }
        Ok(staging.clone())
    }

    /// The mailbox to which peers send their staging buffers.
    pub fn mailbox(&mut self) -> Result<&mut Mailbox> {
        check_peer_access()?;
        let mailbox = self.mailbox.take().map_or_else(new_mailbox, Ok)?;
        Ok(self.mailbox.insert(mailbox))
    }

    /// The address of a peer's staging buffer.
    pub fn map(&mut self, id: SharedId) -> Result<CUdeviceptr> {
        let mailbox = self.mailbox.as_mut().expect("the peer has been given its name");
        Ok(match self.mappings.entry(id) {
            Entry::Occupied(known) => known.get().address,
            Entry::Vacant(new) => {
                new.insert(DeviceMapping::import(&self.own.context, mailbox, id)?).address
            }
        })
    }

    /// Returns once no peer reads this rank's buffers, or can begin to.
    pub fn close(&mut self) {
        OWNERS.lock().remove(&self.id);
        self.release();
        while Arc::get_mut(&mut self.own).is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
