//! The device memory of other processes that a context has mapped through CUDA IPC.
//!
//! Opening an IPC handle is slow, so mappings are cached. All teams in a context share one cache:
//! if the owner frees a buffer and allocates another at its address, the driver may refuse to map
//! the new one until the old mapping is closed, whichever team opened it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdeviceptr};
use parking_lot::Mutex;

/// A cached mapping may keep alive a buffer that its owner has freed, so their number is limited.
const MAX_MAPPINGS: usize = 64;

pub(super) type Handle = [u8; 64];
/// The open mappings, each with the time of its last use.
type Table = BTreeMap<Handle, (Arc<Mapping>, Instant)>;

/// An open IPC handle. Whoever enqueues work on its memory must hold it until that work has run.
pub(super) struct Mapping {
    pub base: CUdeviceptr,
}

impl Mapping {
    fn open(handle: Handle) -> Result<Mapping, DriverError> {
        let (mut base, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(handle) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the call writes one address.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, handle, flags) }.result()?;
        Ok(Mapping { base })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value opened the handle, and no work on the GPU uses the memory any more.
        unsafe { sys::cuIpcCloseMemHandle(self.base) };
    }
}

/// The cache of one context, which must be current. Its methods may wait for the GPU.
#[derive(Default)]
pub(super) struct Mappings(Mutex<Table>);

impl Mappings {
    pub fn get(&self, handle: Handle) -> Result<Arc<Mapping>, DriverError> {
        let mut table = self.0.lock();
        let mapping = match table.get(&handle) {
            Some((known, _)) => known.clone(),
            None => Arc::new(make_room_and_open(&mut table, handle)?),
        };
        table.insert(handle, (mapping.clone(), Instant::now()));
        Ok(mapping)
    }

    pub fn close_unused_for(&self, time: Duration) {
        close_unused_for(&mut self.0.lock(), time);
    }
}

fn make_room_and_open(table: &mut Table, handle: Handle) -> Result<Mapping, DriverError> {
    if table.len() < MAX_MAPPINGS {
        match Mapping::open(handle) {
            // The owner has freed a buffer that is still mapped, and reused its place.
            Err(DriverError(sys::CUresult::CUDA_ERROR_ALREADY_MAPPED)) => {}
            opened => return opened,
        }
    }
    close_unused_for(table, Duration::ZERO);
    Mapping::open(handle)
}

fn close_unused_for(table: &mut Table, time: Duration) {
    table.retain(|_, (mapping, used)| Arc::get_mut(mapping).is_none() || used.elapsed() < time);
}
