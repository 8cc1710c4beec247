//! Memory from NCCL's allocator, and its registration with a communicator.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::Communicator;
use super::communicator::Refusal;
use super::library::{Handle, Nccl};
use crate::os::allocation::Allocation;

impl Nccl {
    /// `len` bytes in `context`, which is current. `None` if this NCCL has no allocator.
    pub fn allocate(
        &self,
        context: &Arc<CudaContext>,
        len: usize,
    ) -> Result<Option<Allocation>, Refusal> {
        let Some((allocate, free)) = self.ncclMemAlloc.zip(self.ncclMemFree) else {
            return Ok(None);
        };
        let mut address = 0;
        // SAFETY: it writes one address, which is then ours to free.
        unsafe {
            self.check(allocate(&mut address, len))?;
            Ok(Some(Allocation::new(context, (address, len), free)))
        }
    }
}

/// It keeps the memory, so that NCCL never takes other memory at that address for it.
pub(super) struct Registration {
    allocation: Arc<Allocation>,
    handle: Handle,
}

impl Communicator {
    /// From now on, a call on this memory must be on registered memory on all ranks, at the same
    /// offsets. Peers may then write to it.
    pub fn register(&mut self, allocation: &Arc<Allocation>) -> Result<(), Refusal> {
        if self.registrations.iter().any(|it| Arc::ptr_eq(&it.allocation, allocation)) {
            return Ok(());
        }
        let register = self.nccl.ncclCommRegister.ok_or(Refusal::new("it registers no memory"))?;
        let (Allocation { address, len, .. }, mut handle) = (&**allocation, ptr::null_mut());
        // SAFETY: the memory is kept for as long as it is registered, and it writes one handle.
        self.nccl.check(unsafe { register(self.handle, *address, *len, &mut handle) })?;
        self.registrations.push(Registration { allocation: allocation.clone(), handle });
        Ok(())
    }

    pub fn has_registrations(&self) -> bool {
        !self.registrations.is_empty()
    }

    /// Lets go of the memory that its owner has dropped. None of its kernels may be running.
    pub fn deregister_abandoned(&mut self) -> Result<(), Refusal> {
        let Some(deregister) = self.nccl.ncclCommDeregister else { return Ok(()) };
        let is_due = |it: &Registration| it.allocation.is_abandoned();
        while let Some(index) = self.registrations.iter().position(is_due) {
            let handle = self.registrations[index].handle;
            // SAFETY: the handle is of this communicator, and is given up once.
            self.nccl.check(unsafe { deregister(self.handle, handle) })?;
            self.registrations.swap_remove(index);
        }
        Ok(())
    }
}
