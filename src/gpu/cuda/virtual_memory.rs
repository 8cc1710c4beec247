//! Device memory from the driver's virtual memory API, which other processes can map.
//!
//! The driver counts references to such memory, so a mapping stays valid when its owner frees the
//! memory or dies. CUDA IPC makes no such promise, and so is not used.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUdeviceptr, CUmemGenericAllocationHandle};
use cudarc::driver::{CudaContext, DriverError};

use super::driver::{failure, make_current};
use super::memory::padded_len;
use crate::error::{Error, Result};
use crate::os::{self, Mailbox, MailboxName};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Memory at an address in one context. It must not be dropped while the GPU uses that address.
pub(crate) struct DeviceMapping {
    pub context: Arc<CudaContext>,
    pub address: CUdeviceptr,
    pub len: usize,
}

impl DeviceMapping {
    /// Maps an allocation in `context`, which must be current, and releases `handle`. This fails if
    /// the memory is on a GPU to which the context's has no peer access.
    ///
    /// # Safety
    /// `handle` is valid, and the caller does not use it again.
    pub(super) unsafe fn new(
        context: &Arc<CudaContext>,
        handle: CUmemGenericAllocationHandle,
        len: usize,
    ) -> Result<DeviceMapping, DriverError> {
        // This is a `CUmemAccessDesc`.
        let [kind, id] = location(context);
        let access = [kind, id, sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as _];
        let mut address = 0;
        // SAFETY: each call writes only its output parameter, and the mapping keeps the allocation
        // alive once the handle is released.
        unsafe {
            let mapped =
                sys::cuMemAddressReserve(&mut address, len, 0, 0, 0).result().and_then(|()| {
                    let mapping = DeviceMapping { context: context.clone(), address, len };
                    sys::cuMemMap(address, len, 0, handle, 0).result()?;
                    sys::cuMemSetAccess(address, len, access.as_ptr().cast(), 1).result()?;
                    Ok(mapping)
                });
            sys::cuMemRelease(handle).result().and(mapped)
        }
    }

    /// Maps the memory that a peer has [shared](Shareable::share) with `mailbox`.
    pub fn import(context: &Arc<CudaContext>, mailbox: &mut Mailbox, id: SharedId) -> Result<Self> {
        const OPERATION: &str = "mapping a peer's device memory";
        let descriptor = mailbox.take(id.label).map_err(|it| Error::system(OPERATION, it))?;
        let (mut handle, raw) = (0, descriptor.as_raw_fd() as usize);
        // SAFETY: the call writes one handle, and leaves the descriptor to its owner.
        let mapped = unsafe {
            let imported = sys::cuMemImportFromShareableHandle(&mut handle, raw as _, DESCRIPTOR);
            imported.result().and_then(|()| DeviceMapping::new(context, handle, id.len))
        };
        mapped.map_err(failure(OPERATION))
    }
}

impl Drop for DeviceMapping {
    fn drop(&mut self) {
        // An error means that the context has stopped all of its work.
        let _ = make_current(&self.context);
        // SAFETY: this value reserved the range, and the GPU has finished all work that uses it.
        unsafe {
            sys::cuMemUnmap(self.address, self.len);
            sys::cuMemAddressFree(self.address, self.len);
        }
    }
}

/// What a peer needs to know of a [`Shareable`].
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SharedId {
    label: u64,
    len: usize,
}

/// An allocation that this process has made for others to map.
pub(crate) struct Shareable {
    pub mapping: DeviceMapping,
    pub id: SharedId,
    descriptor: OwnedFd,
}

impl Shareable {
    /// At least `len` bytes, with unspecified contents. `context` must be current.
    pub fn new(context: &Arc<CudaContext>, len: usize) -> Result<Shareable> {
        let allocate = || {
            let (len, mut handle, mut raw) = (padded_len::<u8>(len)?, 0, -1);
            // SAFETY: all fields may be zero but those that are then written. Each call writes only
            // its output parameter, and the descriptor is new.
            unsafe {
                let mut properties = std::mem::MaybeUninit::<sys::CUmemAllocationProp>::zeroed();
                let fields = properties.as_mut_ptr();
                (*fields).type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
                (*fields).requestedHandleTypes = DESCRIPTOR;
                (&raw mut (*fields).location).cast::<[c_int; 2]>().write(location(context));
                sys::cuMemCreate(&mut handle, len, fields, 0).result()?;
                let into = (&raw mut raw).cast();
                let exported = sys::cuMemExportToShareableHandle(into, handle, DESCRIPTOR, 0);
                let descriptor = exported.result().map(|()| OwnedFd::from_raw_fd(raw));
                let mapping = DeviceMapping::new(context, handle, len)?;
                let id = SharedId { label: u64::from_ne_bytes(os::random()), len };
                Ok(Shareable { mapping, id, descriptor: descriptor? })
            }
        };
        allocate().map_err(failure("allocating device memory to share"))
    }

    /// Lets the owner of a mailbox [import](DeviceMapping::import) the memory, once.
    pub fn share(&self, with: MailboxName) -> Result<()> {
        let sent = with.send(self.id.label, self.descriptor.as_fd());
        sent.map_err(|error| Error::system("sharing device memory", error))
    }
}

/// Fails if the user has said, in the way that NCCL knows, that peer access does not work.
pub(crate) fn check_peer_access() -> Result<()> {
    match os::variable("NCCL_P2P_DISABLE").is_some_and(|value| value != "0") {
        true => Err(Error::unavailable("peer access", "NCCL_P2P_DISABLE is set")),
        false => Ok(()),
    }
}

pub(crate) fn new_mailbox() -> Result<Mailbox> {
    Mailbox::new().map_err(|error| Error::system("opening a Unix socket", error))
}

/// A `CUmemLocation`, whose fields cudarc names differently for each CUDA version.
fn location(context: &CudaContext) -> [c_int; 2] {
    [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int, context.ordinal() as c_int]
}
