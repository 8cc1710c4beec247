//! Streams as futures, and collectives on device memory. scripts/test-gpu runs those that need a
//! GPU. Their ranks all use the first one.

mod arrays;
mod awaiting;
mod check;
mod communicators;
mod connecting;
mod counts;
mod enqueuing;
mod faults;
mod kernels;
mod kills;
mod launches;
mod lifetimes;
mod messages;
mod mocks;
mod nccl;
mod ordering;
mod pods;
mod registered;
mod results;
mod routes;
mod waiting;

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{Ending, Jobs};
use unisono::cuda::RawSlice;
use unisono::cuda::cudarc::driver::{CudaGraph, CudaSlice, CudaStream, DevicePtr, sys};
use unisono::{Comm, Config, Element};

/// NCCL accepts ranks on one GPU if it takes them for different hosts.
const NCCL: &str = "UNISONO_GPU=nccl NCCL_HOSTID=host{rank}";
const NATIVE: &str = "UNISONO_GPU=native";
/// Hosts of two ranks, which map each other's memory and reach the rest through pinned memory.
const NATIVE_BETWEEN_HOSTS: &str = "UNISONO_GPU=native UNISONO_HOST={pair} UCX_TLS=tcp";
/// A rule that names an algorithm sends its calls through the fold kernel.
const BY_KERNEL: &str = "UNISONO_GPU=native UNISONO_ALGORITHMS=allreduce,place=device=knomial";

/// Jobs on the GPU, with each of these settings.
fn jobs_with<const N: usize>(
    sizes: impl IntoIterator<Item = usize>,
    variants: [impl Display; N],
) -> Jobs {
    let all = "NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 UNISONO_DEADLINE=15s";
    common::jobs(sizes).variants(variants.map(|variant| format!("{all} {variant}")))
}

/// Jobs on both paths, with these further settings.
fn jobs(sizes: impl IntoIterator<Item = usize>, settings: &str) -> Jobs {
    jobs_with(sizes, [&format!("{NATIVE} {settings}"), &format!("{NCCL} {settings}")])
}

/// Jobs on the native path whose ranks are processes, or threads of one with streams of their own.
/// Each variant is `PROCESSES` or `THREADS=n`, followed by settings.
fn on_each_rank(variants: &[&str], body: impl Fn(Comm, Arc<CudaStream>) + Sync) {
    let threads = std::env::var("THREADS").map(|it| it.parse().unwrap());
    // All jobs have one size, so in a job of threads the other processes do nothing.
    let size = if variants.iter().any(|it| it.starts_with(PROCESSES)) { 3 } else { 1 };
    let settings = |it| format!("{NATIVE} UNISONO_DEADLINE=30s {it}");
    common::jobs([size]).variants(variants.iter().map(settings)).run_each(|| match threads {
        Err(_) => body(common::block_on(Comm::from_env()).unwrap(), new_stream()),
        Ok(_) if std::env::var("RANK").unwrap() != "0" => {}
        Ok(threads) => std::thread::scope(|scope| {
            let ranks = Comm::local(threads).unwrap().into_iter().map(|it| (it, new_stream()));
            for (comm, stream) in Vec::from_iter(ranks) {
                let body = &body;
                scope.spawn(move || body(comm, stream));
            }
        }),
    });
}

/// Three processes that share the GPU.
const PROCESSES: &str = "PROCESSES=3";

fn new_stream() -> Arc<CudaStream> {
    gpu().context().new_stream().unwrap()
}

/// Bits that differ with `seed` and look random.
fn noise<T: Element>(seed: usize, len: usize) -> Vec<T> {
    let mut bytes = vec![0; len * size_of::<T>()];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytemuck::pod_collect_to_vec(&bytes)
}

/// The graph of the work that `enqueue` puts on `stream`.
fn capture(stream: &Arc<CudaStream>, enqueue: impl FnOnce()) -> CudaGraph {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    enqueue();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags).unwrap().unwrap();
    graph.upload().and_then(|()| stream.synchronize()).unwrap();
    graph
}

/// Makes `RawSlice`s of a slice. The test must keep the slice, and use it only on its own stream.
fn raw<T>(slice: &CudaSlice<T>) -> impl Fn() -> RawSlice<T> + use<T> {
    let (stream, len) = (slice.stream().clone(), slice.len());
    let address = slice.device_ptr(&stream).0;
    // SAFETY: the tests keep to that, and all ranks launch their graphs alike or are checked.
    move || unsafe { RawSlice::new(address, len, &stream) }
}

/// Fails unless the latest collective took the path that `UNISONO_GPU` names.
#[track_caller]
fn assert_forced_path(comm: &Comm) {
    assert_eq!(comm.gpu_path(), Some(Config::from_env().unwrap().gpu));
}

/// Fails unless the selector has made this choice so many times.
#[track_caller]
fn assert_ran(comm: &Comm, choice: &str, times: u64) {
    let ran = comm.stats().algorithms;
    assert_eq!(ran.get(choice), Some(&times), "{choice}: {ran:?}");
}

fn gpu() -> Arc<CudaStream> {
    unisono::cuda::open(0).unwrap().default_stream()
}

/// Copies the values as bytes, because cudarc copies only the types that it knows.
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

/// Whether `address` is of device memory.
fn is_mapped(address: u64) -> bool {
    let (mut base, mut len) = (0, 0);
    // SAFETY: it writes the two values.
    unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut len, address) }.result().is_ok()
}

/// How often the ranks' NCCL has logged a line with all of `words`.
fn count_logged(endings: &[Ending], words: &[&str]) -> usize {
    let lines = endings.iter().flat_map(|ending| ending.output.lines());
    lines.filter(|line| words.iter().all(|word| line.contains(word))).count()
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
