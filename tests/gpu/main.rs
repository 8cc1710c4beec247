//! Streams as futures, and collectives on device memory. scripts/test-gpu runs those that need a
//! GPU. Their ranks all use the first one.

mod awaiting;
#[path = "../common/mod.rs"]
mod common;
mod faults;
mod kernels;
mod lifetimes;
mod results;

use std::sync::Arc;
use std::time::{Duration, Instant};

use common::Jobs;
use unisono::Element;
use unisono::cuda::cudarc::driver::{CudaSlice, CudaStream, sys};

/// NCCL accepts ranks on one GPU if it takes them for different hosts.
const SHARING: &str = "NCCL_HOSTID=host{rank} NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0";

/// Jobs on the GPU, with these further settings.
fn jobs(sizes: impl IntoIterator<Item = usize>, settings: &str) -> Jobs {
    common::jobs(sizes).variants([format!("{SHARING} UNISONO_DEADLINE=25s {settings}")])
}

fn gpu() -> Arc<CudaStream> {
    unisono::cuda::open(0).unwrap().default_stream()
}

/// By way of bytes, as cudarc itself copies only the types that it knows.
fn upload<T: Element>(stream: &Arc<CudaStream>, values: &[T]) -> CudaSlice<T> {
    let bytes = stream.clone_htod(bytemuck::cast_slice::<T, u8>(values)).unwrap();
    // SAFETY: the allocation is this stream's, and holds that many elements.
    unsafe { stream.upgrade_device_ptr(bytes.leak(), values.len()) }
}

fn download<T: Element>(slice: &CudaSlice<T>) -> Vec<T> {
    // SAFETY: plain data can be read as bytes.
    let bytes = unsafe { slice.transmute::<u8>(slice.num_bytes()) }.unwrap();
    bytemuck::pod_collect_to_vec(&slice.stream().clone_dtoh(&bytes).unwrap())
}

/// The bytes in this process's slices.
fn allocated(stream: &CudaStream) -> u64 {
    stream.synchronize().unwrap();
    let (mut pool, mut bytes) = (std::ptr::null_mut(), 0_u64);
    let used = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    // SAFETY: each writes one value, of the type that it is given.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, stream.context().cu_device()).result().unwrap();
        sys::cuMemPoolGetAttribute(pool, used, (&raw mut bytes).cast()).result().unwrap();
    }
    bytes
}

/// Waits, without driving any operation, for what happens in the background.
#[track_caller]
fn eventually(mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(10), "it did not happen");
        std::thread::sleep(Duration::from_millis(10));
    }
}
