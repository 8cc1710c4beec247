//! Reading the device memory of another rank on this host.
//!
//! The owner *exports* an address and sends it to the reader, which *imports* it. A reader in the
//! same process uses the address as it is. A reader in another process maps it through CUDA IPC.
//!
//! A rank that aborts frees its buffers without asking who still reads them, so a reader must
//! protect itself. Between processes, the IPC mapping keeps the memory alive. Within a process, the
//! reader holds a reference to the [`Owner`], and the owner's [`PeerMemory`] does not finish
//! dropping until all such references are gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUpointer_attribute::*};
use cudarc::driver::{CudaContext, DriverError};
use parking_lot::Mutex;

use super::mappings::{Handle, Mapping, Mappings};

/// An unused mapping is closed after this long, because it may keep a freed buffer alive.
const STALE: Duration = Duration::from_secs(5);

/// The ranks of this process whose memory may be read, by their random ids.
static OWNERS: Mutex<BTreeMap<u64, Arc<Owner>>> = Mutex::new(BTreeMap::new());

struct Owner {
    context: Arc<CudaContext>,
    /// The same for all owners in that context.
    mappings: Arc<Mappings>,
}

/// A device address in the form that is sent to another rank.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ExportedAddress {
    owner: u64,
    address: CUdeviceptr,
    /// The start of the allocation that holds the address, or zero if CUDA IPC cannot map it.
    base: CUdeviceptr,
    handle: Handle,
}

impl ExportedAddress {
    pub fn is_mappable(&self) -> bool {
        self.base != 0
    }
}

/// An imported address, which is valid in this process.
pub(crate) struct PeerAddress {
    pub address: CUdeviceptr,
    /// The owner's context, if that is another context of this process. Kernels cannot read the
    /// memory then, but `cuMemcpyPeerAsync` can, with or without peer access.
    pub other_context: Option<CUcontext>,
}

/// One rank's exports and imports. Its context must be current when it is used, and it may be
/// dropped only after the work that reads imported addresses has finished.
pub(crate) struct PeerMemory {
    id: u64,
    own: Arc<Owner>,
    /// These two keep the imported addresses valid.
    owners_in_use: Vec<Arc<Owner>>,
    mappings_in_use: Vec<Arc<Mapping>>,
    /// When a mapping was last used. `None` once this rank has closed its stale mappings.
    mapped_at: Option<Instant>,
}

impl PeerMemory {
    pub fn new(context: &Arc<CudaContext>) -> PeerMemory {
        let (id, mut owners) = (u64::from_ne_bytes(crate::os::random()), OWNERS.lock());
        let sibling = owners.values().find(|it| it.context == *context);
        let mappings = sibling.map_or_else(Arc::default, |it| it.mappings.clone());
        let own = Arc::new(Owner { context: context.clone(), mappings });
        owners.insert(id, own.clone());
        PeerMemory {
            id,
            own,
            owners_in_use: Vec::new(),
            mappings_in_use: Vec::new(),
            mapped_at: None,
        }
    }

    pub fn export(&self, address: CUdeviceptr) -> Result<ExportedAddress, DriverError> {
        let mut exported = ExportedAddress { owner: self.id, address, ..ExportedAddress::zeroed() };
        let (mut is_capable, mut base) = (0_u64, 0_u64);
        let mut asked = [
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        ];
        let mut answers = [&raw mut is_capable, &raw mut base].map(|it| it.cast());
        // SAFETY: each answer has room for its attribute, and the handle is as large as CUDA's.
        unsafe {
            sys::cuPointerGetAttributes(2, asked.as_mut_ptr(), answers.as_mut_ptr(), address)
                .result()?;
            if is_capable != 0 {
                sys::cuIpcGetMemHandle((&raw mut exported.handle).cast(), base).result()?;
                exported.base = base;
            }
        }
        Ok(exported)
    }

    /// Returns an address that is valid until [`release`](Self::release), or `None` if the owner is
    /// in this process and has aborted.
    pub fn import(
        &mut self,
        exported: &ExportedAddress,
    ) -> Result<Option<PeerAddress>, DriverError> {
        if let Some(owner) = OWNERS.lock().get(&exported.owner) {
            self.owners_in_use.push(owner.clone());
            let other_context = (owner.context != self.own.context).then(|| owner.context.cu_ctx());
            return Ok(Some(PeerAddress { address: exported.address, other_context }));
        } else if !exported.is_mappable() {
            return Ok(None);
        }
        let base = self.mappings_in_use.push_mut(self.own.mappings.get(exported.handle)?).base;
        self.mapped_at = Some(Instant::now());
        Ok(Some(PeerAddress {
            address: base + (exported.address - exported.base),
            other_context: None,
        }))
    }

    /// Gives up all imported addresses. The work that reads them must have finished.
    pub fn release(&mut self) {
        self.owners_in_use.clear();
        self.mappings_in_use.clear();
    }

    pub fn has_mappings(&self) -> bool {
        self.mapped_at.is_some()
    }

    /// As `release`, and also closes stale mappings, which may wait for the GPU.
    pub fn unmap_stale(&mut self) {
        self.unmap_unused_for(STALE);
    }

    fn unmap_unused_for(&mut self, time: Duration) {
        self.release();
        if self.has_mappings() {
            self.mapped_at.take_if(|it| it.elapsed() >= time);
            self.own.mappings.close_unused_for(time);
        }
    }
}

impl Drop for PeerMemory {
    fn drop(&mut self) {
        OWNERS.lock().remove(&self.id);
        self.unmap_unused_for(Duration::ZERO);
        while Arc::get_mut(&mut self.own).is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
