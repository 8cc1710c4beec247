//! Reading the device memory of another rank on this host: by its address if that rank is in this
//! process, and else through CUDA IPC.
//!
//! A rank that gives up frees its buffers without asking who reads them. A mapping keeps memory
//! alive for another process. Within one, readers hold a *loan*, which the owner outwaits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUdeviceptr, CUpointer_attribute::*};
use cudarc::driver::{CudaStream, DriverError, result};
use parking_lot::Mutex;

/// A mapping may be of a buffer that its owner has freed, so only this many are kept.
const MAPPINGS: usize = 64;

type Handle = [u8; 64];
type Loan = Arc<()>;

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

/// One rank's side. Use it in its context, and drop it once its stream has finished.
pub(crate) struct Sharing {
    name: u64,
    loans: Vec<Loan>,

    mappings: BTreeMap<Handle, CUdeviceptr>,
}

impl Sharing {
    pub fn new() -> Sharing {
        let name = u64::from_ne_bytes(crate::sys::random());
        OWNERS.lock().insert(name, Loan::default());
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
    ) -> Result<Option<CUdeviceptr>, DriverError> {
        if let Some(loan) = OWNERS.lock().get(&location.owner) {
            self.loans.push(loan.clone());
            return Ok(Some(location.address));
        } else if !location.is_mappable() {
            return Ok(None);
        }
        let base = match self.mappings.get(&location.handle) {
            Some(&base) => base,
            None => self.map(location.handle, stream)?,
        };
        self.mappings.insert(location.handle, base);
        Ok(Some(base + (location.address - location.base)))
    }

    /// To be called when all work that uses reached addresses has finished.
    pub fn return_loans(&mut self) {
        self.loans.clear();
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
        self.unmap_all();
        open()
    }

    fn unmap_all(&mut self) {
        for (_, base) in std::mem::take(&mut self.mappings) {
            // SAFETY: it was mapped here, and the stream has finished with it.
            unsafe { sys::cuIpcCloseMemHandle(base) };
        }
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        self.return_loans();
        self.unmap_all();
        let own = OWNERS.lock().remove(&self.name).expect("only its owner removes it");
        while Arc::strong_count(&own) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
