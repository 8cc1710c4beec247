//! Reading the device memory of another rank on this host: by its address if that rank is in this
//! process, and else through CUDA IPC.
//!
//! A rank that gives up frees its buffers without asking who reads them. A mapping keeps memory
//! alive for another process. Within one, readers hold a *loan*, which the owner outwaits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUcontext, CUdeviceptr, CUpointer_attribute::*};
use cudarc::driver::{CudaContext, DriverError};
use parking_lot::Mutex;

use super::mappings::{Handle, Mapping, Mappings};

/// A mapping may be of a buffer that its owner has freed, so it is kept only this long unused.
const STALE: Duration = Duration::from_secs(5);

/// The ranks of this process whose memory may be read. A clone is a loan.
static OWNERS: Mutex<BTreeMap<u64, Arc<Owner>>> = Mutex::new(BTreeMap::new());

struct Owner {
    context: Arc<CudaContext>,
    /// The same for all owners in that context.
    mappings: Arc<Mappings>,
}

/// Tells another rank where some device memory is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Location {
    owner: u64,
    address: CUdeviceptr,
    /// Of the allocation that it lies in. Zero if other processes cannot map that.
    base: CUdeviceptr,
    handle: Handle,
}

impl Location {
    pub fn is_mappable(&self) -> bool {
        self.base != 0
    }
}

/// Where a peer's memory is for this rank.
pub(crate) struct Reached {
    pub address: CUdeviceptr,
    /// Its context, if that is another in this process. Kernels cannot read it then, but a copy
    /// between contexts can, with or without peer access.
    pub abroad: Option<CUcontext>,
}

/// One rank's side. Use it in its context, and drop it once its stream has finished.
pub(crate) struct Sharing {
    name: u64,
    own: Arc<Owner>,
    /// What keeps the addresses that it has reached good.
    loans: Vec<Arc<Owner>>,
    in_use: Vec<Arc<Mapping>>,
    /// When it last used a mapping, until it has seen to closing that.
    mapped_at: Option<Instant>,
}

impl Sharing {
    pub fn new(context: &Arc<CudaContext>) -> Sharing {
        let (name, mut owners) = (u64::from_ne_bytes(crate::os::random()), OWNERS.lock());
        let sibling = owners.values().find(|it| it.context == *context);
        let mappings = sibling.map_or_else(Arc::default, |it| it.mappings.clone());
        let own = Arc::new(Owner { context: context.clone(), mappings });
        owners.insert(name, own.clone());
        Sharing { name, own, loans: Vec::new(), in_use: Vec::new(), mapped_at: None }
    }

    pub fn locate(&self, address: CUdeviceptr) -> Result<Location, DriverError> {
        let mut location = Location { owner: self.name, address, ..Location::zeroed() };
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
                sys::cuIpcGetMemHandle((&raw mut location.handle).cast(), base).result()?;
                location.base = base;
            }
        }
        Ok(location)
    }

    /// An address that is good until it is [released](Self::release), or `None` if the owner has
    /// given up.
    pub fn reach(&mut self, location: &Location) -> Result<Option<Reached>, DriverError> {
        if let Some(loan) = OWNERS.lock().get(&location.owner) {
            self.loans.push(loan.clone());
            let abroad = (loan.context != self.own.context).then(|| loan.context.cu_ctx());
            return Ok(Some(Reached { address: location.address, abroad }));
        } else if !location.is_mappable() {
            return Ok(None);
        }
        let base = self.in_use.push_mut(self.own.mappings.get(location.handle)?).base;
        self.mapped_at = Some(Instant::now());
        Ok(Some(Reached { address: base + (location.address - location.base), abroad: None }))
    }

    /// To be called when all work that uses reached addresses has finished.
    pub fn release(&mut self) {
        self.loans.clear();
        self.in_use.clear();
    }

    pub fn has_mappings(&self) -> bool {
        self.mapped_at.is_some()
    }

    /// As `release`, but it may wait for the GPU.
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

impl Drop for Sharing {
    fn drop(&mut self) {
        OWNERS.lock().remove(&self.name);
        self.unmap_unused_for(Duration::ZERO);
        while Arc::get_mut(&mut self.own).is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
