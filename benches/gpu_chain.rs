//! What one allreduce of `f32` adds to a chain of dependent steps on a stream, in microseconds.
//!
//! A step is a kernel that rewrites the input, and then the allreduce. Each figure is the median time
//! of the chain, with its completions checked, less that of the chain without the allreduce. Under a
//! launcher the ranks are its processes. Otherwise they are 2, 4 and 8 threads, or as many as the
//! arguments say, and `CUDA_DEVICE_MAX_CONNECTIONS` should be 32.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use unisono::Reduce::Sum;
use unisono::cuda::RawSlice;
use unisono::cuda::cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr};
use unisono::cuda::cudarc::driver::{LaunchConfig, PushKernelArg, sys};
use unisono::cuda::cudarc::nvrtc::compile_ptx;
use unisono::{Comm, Op};

const SIZES: [usize; 5] = [64, 16 << 10, 256 << 10, 4 << 20, 64 << 20];
const RUNS: usize = 7;
const THREADS: usize = 512;
const REWRITE: &str = r#"
extern "C" __global__ void rewrite(float4 *input, size_t packs, float value) {
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < packs; at += gridDim.x * blockDim.x)
        input[at] = {value, value, value, value + at % 7};
}"#;

fn main() -> Result<()> {
    let context = unisono::cuda::open(0)?;
    // SAFETY: each slice is used on one stream only.
    unsafe { context.disable_event_tracking() };
    let rewrite = context.load_module(compile_ptx(REWRITE)?)?.load_function("rewrite")?;
    if unisono::launcher().is_some() {
        let comm = futures::executor::block_on(Comm::from_env())?;
        return measure(comm, context.new_stream()?, &rewrite, 10);
    }
    let sizes = Vec::from_iter(std::env::args().filter_map(|it| it.parse().ok()));
    for size in if sizes.is_empty() { vec![2, 4, 8] } else { sizes } {
        let streams = (0..size).map(|_| context.new_stream()).collect::<Result<Vec<_>, _>>()?;
        let ranks = Comm::local(size)?.into_iter().zip(streams);
        std::thread::scope(|scope| {
            let start = |(comm, stream)| scope.spawn(|| measure(comm, stream, &rewrite, 200));
            Vec::from_iter(ranks.map(start)).into_iter().try_for_each(|it| it.join().unwrap())
        })?;
    }
    Ok(())
}

struct Chain<'a> {
    comm: Comm,
    stream: Arc<CudaStream>,
    rewrite: &'a CudaFunction,
    steps: usize,
    /// The input and the output.
    buffers: Option<(CudaSlice<f32>, CudaSlice<f32>)>,
    addresses: [u64; 2],
    len: usize,
}

fn measure(
    comm: Comm,
    stream: Arc<CudaStream>,
    rewrite: &CudaFunction,
    steps: usize,
) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    if rank == 0 {
        println!("{size} ranks         enqueued  in a graph     awaited  awaited, owned");
    }
    let mut chain =
        Chain { comm, stream, rewrite, steps, buffers: None, addresses: [0; 2], len: 0 };
    for bytes in SIZES {
        let [enqueued, graph, awaited, owned] = chain.measure(bytes / size_of::<f32>())?;
        if rank == 0 {
            println!("{bytes:>10} B {enqueued:>11.2} {graph:>11.2} {awaited:>11.2} {owned:>15.2}");
        }
    }
    Ok(chain.comm.close().wait()?)
}

impl Chain<'_> {
    fn measure(&mut self, len: usize) -> Result<[f64; 4]> {
        let (input, output) = (self.stream.alloc_zeros(len)?, self.stream.alloc_zeros(len)?);
        self.addresses = [&input, &output].map(|it| it.device_ptr(&self.stream).0);
        (self.buffers, self.len) = (Some((input, output)), len);

        let alone = self.time(|chain| chain.run(|_| Ok(())))?;
        let enqueued = self.time(|chain| {
            let mut last = None;
            chain.run(|chain| Ok(chain.borrowed().enqueued().map(|it| last = Some(it.1))?))?;
            // A call fails if an earlier one has.
            Ok(last.context("no steps")?.wait()?)
        })?;
        self.check()?;
        let awaited =
            self.time(|chain| chain.run(|chain| Ok(chain.borrowed().wait().map(drop)?)))?;
        self.check()?;
        let owned = self.time(|chain| {
            chain.run(|chain| {
                let (input, output) = chain.buffers.take().context("no buffers")?;
                chain.buffers = Some(chain.comm.allreduce_into(input, output, Sum).wait()?);
                Ok(())
            })
        })?;
        self.check()?;
        let graph = self.time_graph(true)? - self.time_graph(false)?;
        self.check()?;
        Ok([enqueued - alone, graph, awaited - alone, owned - alone])
    }

    fn borrowed(&mut self) -> Op<(&CudaSlice<f32>, &mut CudaSlice<f32>)> {
        let (input, output) = self.buffers.as_mut().expect("no call has them");
        self.comm.allreduce_into(&*input, output, Sum)
    }

    fn run(&mut self, mut call: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let packs = self.len / 4;
        let blocks = (packs / THREADS).clamp(1, (128 / self.comm.size()).max(1)) as u32;
        let grid = LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        for step in 0..self.steps {
            let value = (self.comm.rank() + step) as f32;
            let mut launch = self.stream.launch_builder(self.rewrite);
            // SAFETY: these are the kernel's parameters, and the input has that many packs.
            unsafe { launch.arg(&self.addresses[0]).arg(&packs).arg(&value).launch(grid) }?;
            call(self)?;
        }
        Ok(())
    }

    fn time_graph(&mut self, has_calls: bool) -> Result<f64> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        self.run(|Chain { comm, stream, addresses, len, .. }| {
            // SAFETY: the buffers outlive the graph, which all ranks launch alike.
            let [input, output] =
                addresses.map(|it| unsafe { RawSlice::<f32>::new(it, *len, stream) });
            if has_calls {
                comm.allreduce_into(input, output, Sum).wait()?;
            }
            Ok(())
        })?;
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = self.stream.end_capture(flags)?.context("nothing was captured")?;
        graph.upload()?;
        let time = self.time(|_| Ok(graph.launch()?))?;
        self.comm.replayed(&self.stream).wait()?;
        self.comm.barrier().wait()?;
        Ok(time)
    }

    /// The median time of a step, on the slowest rank.
    fn time(&mut self, mut chain: impl FnMut(&mut Self) -> Result<()>) -> Result<f64> {
        let mut times = Vec::new();
        self.stream.synchronize()?;
        for _ in 0..RUNS {
            self.comm.barrier().wait()?;
            let start = Instant::now();
            chain(self)?;
            self.stream.synchronize()?;
            times.push(start.elapsed().as_secs_f64() * 1e6 / self.steps as f64);
        }
        times = self.comm.allreduce(times, unisono::Reduce::Max).wait()?;
        times.sort_by(f64::total_cmp);
        Ok(times[RUNS / 2])
    }

    /// Checks the last element of the output, and clears it all.
    fn check(&mut self) -> Result<()> {
        let (size, (_, output)) = (self.comm.size(), self.buffers.as_mut().context("no buffers")?);
        let last = self.stream.clone_dtoh(&output.slice(self.len - 1..))?[0];
        let expected = size * (size - 1) / 2 + size * (self.steps - 1 + (self.len / 4 - 1) % 7);
        ensure!(last == expected as f32, "the sum is {last}, and should be {expected}");
        Ok(self.stream.memset_zeros(output)?)
    }
}
