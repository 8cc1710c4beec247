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
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use parking_lot::Mutex;

/// A mapping may be of a buffer that its owner has freed, so only this many are kept, and only for
/// this long after their last use.
const MAPPINGS: usize = 64;
const STALE: Duration = Duration::from_secs(5);

type Handle = [u8; 64];
/// Of an owner's memory and its context.
type Loan = Arc<Arc<CudaContext>>;

/// The ranks of this process whose memory may be read.
static OWNERS: Mutex<BTreeMap<u64, Loan>> = Mutex::new(BTreeMap::new());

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
    loans: Vec<Loan>,
    /// Each with the time of its last use.
    mappings: BTreeMap<Handle, (CUdeviceptr, Instant)>,
}

impl Sharing {
    pub fn new(context: &Arc<CudaContext>) -> Sharing {
        let name = u64::from_ne_bytes(crate::sys::random());
        OWNERS.lock().insert(name, Loan::new(context.clone()));
        Sharing { name, loans: Vec::new(), mappings: BTreeMap::new() }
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

    /// An address for the next work on `stream`, or `None` if the owner has given up.
    pub fn reach(
        &mut self,
        location: &Location,
        stream: &CudaStream,
    ) -> Result<Option<Reached>, DriverError> {
        if let Some(loan) = OWNERS.lock().get(&location.owner) {
            self.loans.push(loan.clone());
            let abroad = Some(loan.cu_ctx()).filter(|&it| it != stream.context().cu_ctx());
            return Ok(Some(Reached { address: location.address, abroad }));
        } else if !location.is_mappable() {
            return Ok(None);
        }
        let base = match self.mappings.get(&location.handle) {
            Some(&(base, _)) => base,
            None => self.map(location.handle, stream)?,
        };
        self.mappings.insert(location.handle, (base, Instant::now()));
        Ok(Some(Reached { address: base + (location.address - location.base), abroad: None }))
    }

    /// To be called when all work that uses reached addresses has finished.
    pub fn return_loans(&mut self) {
        self.loans.clear();
    }

    pub fn has_mappings(&self) -> bool {
        !self.mappings.is_empty()
    }

    /// As `return_loans`, but it may wait for the GPU.
    pub fn unmap_stale(&mut self) {
        self.unmap_unused_for(STALE);
    }

    fn map(&mut self, handle: Handle, stream: &CudaStream) -> Result<CUdeviceptr, DriverError> {
        let open = || {
            let (mut base, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(handle) });
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            // SAFETY: it writes one address.
            unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, handle, flags) }.result().map(|()| base)
        };
        if self.mappings.len() < MAPPINGS {
            match open() {
                // The owner has freed a buffer that is still mapped, and reused its place.
                Err(DriverError(sys::CUresult::CUDA_ERROR_ALREADY_MAPPED)) => {}
                opened => return opened,
            }
        }
        // SAFETY: the stream is alive.
        unsafe { result::stream::synchronize(stream.cu_stream()) }?;
        self.unmap_unused_for(Duration::ZERO);
        open()
    }

    fn unmap_unused_for(&mut self, time: Duration) {
        for (_, (base, _)) in self.mappings.extract_if(.., |_, it| it.1.elapsed() >= time) {
            // SAFETY: it was mapped here, and the stream has finished with it.
            unsafe { sys::cuIpcCloseMemHandle(base) };
        }
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        self.return_loans();
        self.unmap_unused_for(Duration::ZERO);
        let own = OWNERS.lock().remove(&self.name).expect("only its owner removes it");
        while Arc::strong_count(&own) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
