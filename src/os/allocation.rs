//! Device memory that a library has allocated, and must free.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdeviceptr;

use super::nvidia::enter;

type Free = unsafe extern "C" fn(CUdeviceptr) -> c_int;

/// Drop it only when no work on the GPU uses it.
pub(crate) struct Allocation {
    pub address: CUdeviceptr,
    pub len: usize,
    context: Arc<CudaContext>,
    free: Free,
    is_abandoned: AtomicBool,
}

impl Allocation {
    /// # Safety
    /// There are `len` bytes at `address` in `context`, which nothing but `free` will free.
    pub unsafe fn new(
        context: &Arc<CudaContext>,
        (address, len): (CUdeviceptr, usize),
        free: Free,
    ) -> Allocation {
        Allocation { address, len, context: context.clone(), free, is_abandoned: false.into() }
    }

    /// Tells all who keep it that its owner has no more use for it.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if enter(&self.context).is_ok() {
            // SAFETY: `new` was given the function for it, which is called once.
            unsafe { (self.free)(self.address) };
        }
    }
}
