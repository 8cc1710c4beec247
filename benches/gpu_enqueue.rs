//! The host's time for enqueuing an allreduce through NCCL: by this crate, and by calling NCCL
//! itself. It needs `UNISONO_NCCL_LIBRARY`, or NCCL on the loader's path.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use libloading::Library;
use unisono::cuda::cudarc::driver::{CudaStream, DevicePtr};
use unisono::{Comm, Config, GpuChoice, Reduce};

const LEN: usize = 16;
const ROUNDS: usize = 15;
const IN_PROGRESS: c_int = 7;

type Handle = *mut c_void;

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` of version 2.17: size, magic, version, blocking, three limits and a name.
#[repr(C)]
struct Settings(usize, u32, u32, c_int, [c_int; 3], usize);

struct Raw {
    handle: Handle,
    allreduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    status: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
}

impl Raw {
    fn connect(nccl: &Library, comm: &mut Comm, is_blocking: bool) -> Result<Raw> {
        type MakeId = unsafe extern "C" fn(*mut UniqueId) -> c_int;
        type Init =
            unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Settings) -> c_int;
        let (mut id, rank, size) = (UniqueId([0; 128]), comm.rank() as c_int, comm.size() as c_int);
        let mut settings = Settings(
            size_of::<Settings>(),
            0xcafe_beef,
            21700,
            is_blocking.into(),
            [c_int::MIN; 3],
            0,
        );
        // SAFETY: the declarations agree with nccl.h.
        unsafe {
            ensure!(rank != 0 || nccl.get::<MakeId>("ncclGetUniqueId")?(&mut id) == 0);
            comm.broadcast(&mut id.0, 0).wait()?;
            let (allreduce, status) =
                (*nccl.get("ncclAllReduce")?, *nccl.get("ncclCommGetAsyncError")?);
            let mut raw = Raw { handle: ptr::null_mut(), allreduce, status };
            let init = nccl.get::<Init>("ncclCommInitRankConfig")?;
            let status = init(&mut raw.handle, size, id, rank, &mut settings);
            raw.settle(status).map(|()| raw)
        }
    }

    fn sum(&self, address: u64, stream: &CudaStream) -> Result<()> {
        let (float, sum, stream) = (7, 0, stream.cu_stream().cast());
        // SAFETY: all ranks make this call, on slices that outlive it.
        self.settle(unsafe {
            (self.allreduce)(address, address, LEN, float, sum, self.handle, stream)
        })
    }

    fn settle(&self, mut status: c_int) -> Result<()> {
        while status == IN_PROGRESS {
            // SAFETY: it writes one status.
            unsafe { (self.status)(self.handle, &mut status) };
        }
        ensure!(status == 0, "NCCL failed with status {status}");
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut config = Config::from_env()?;
    config.gpu = GpuChoice::Nccl;
    let file = config.nccl_library.clone().unwrap_or("libnccl.so.2".into());
    let mut comm = futures::executor::block_on(Comm::connect(config))?;
    let stream = comm.open_gpu()?.default_stream();
    let mut slice = comm.allreduce(stream.alloc_zeros::<f32>(LEN)?, Reduce::Sum).wait()?;
    let address = slice.device_ptr(&stream).0;
    // SAFETY: the crate has loaded it already.
    let nccl = unsafe { Library::new(file) }?;
    let raw = [Raw::connect(&nccl, &mut comm, true)?, Raw::connect(&nccl, &mut comm, false)?];

    // A rank on its own launches no kernel, so its calls show only what the crate adds.
    let burst = if comm.size() == 1 { 200 } else { 20 };
    let ways = ["NCCL, blocking", "NCCL, nonblocking", "enqueued, borrowed", "enqueued, owned"];
    let mut times = ways.map(|_| Vec::<Duration>::new());
    // The first round, in which NCCL connects, does not count.
    for (turn, way) in (0..ways.len()).cycle().take(ways.len() * (1 + ROUNDS)).enumerate() {
        comm.barrier().wait()?;
        let mut completions = Vec::with_capacity(burst);
        for _ in 0..burst {
            let start = Instant::now();
            match way {
                0 | 1 => raw[way].sum(address, &stream)?,
                2 => completions.push(comm.allreduce(&mut slice, Reduce::Sum).enqueued()?.1),
                _ => {
                    let (back, completion) = comm.allreduce(slice, Reduce::Sum).enqueued()?;
                    slice = back;
                    completions.push(completion);
                }
            }
            times[way].extend((turn >= ways.len()).then(|| start.elapsed()));
        }
        completions.into_iter().try_for_each(|completion| completion.wait())?;
        stream.synchronize()?;
    }
    for (way, mut times) in ways.into_iter().zip(times).filter(|_| comm.rank() == 0) {
        times.sort();
        let [low, median, high] = [1, 2, 3].map(|quarter| times[times.len() * quarter / 4]);
        let mean = times.iter().sum::<Duration>() / times.len() as u32;
        println!("{way:<20} {median:.1?} (half of them {low:.1?} to {high:.1?}; mean {mean:.1?})");
    }
    Ok(comm.close().wait()?)
}
