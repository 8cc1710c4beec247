//! The bandwidth of a plan that permutes an array on one GPU, against a copy on the device.
//!
//! usage: permute [A,B,C]...    prints GB/s, read plus written, for each shape and size of element
//!
//! Shapes and orders are in C's order, as in PyTorch's `permute`. Each time is the median of runs
//! between two events, each after the GPU's cache has been flushed.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use unisono::cuda::cudarc::driver::sys::CUevent_flags;
use unisono::cuda::cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, ValidAsZeroBits};
use unisono::pencil::{Layout, Plan};
use unisono::{Comm, Element};

const SHAPES: [[usize; 3]; 4] = [[512; 3], [511, 383, 257], [2048, 2048, 24], [24, 2048, 2048]];
const ORDERS: [[usize; 3]; 3] = [[2, 0, 1], [1, 2, 0], [0, 2, 1]];
const REPEATS: usize = 9;
const FLUSHED: usize = 256 << 20;

struct Bench {
    comm: Comm,
    stream: Arc<CudaStream>,
    flushed: CudaSlice<u8>,
    /// Random bytes, as zeros move with less power.
    noise: CudaSlice<u8>,
    /// Each case's bandwidth over that of its copy.
    shares: Vec<f64>,
}

fn main() -> Result<()> {
    let parse = |text: String| {
        let lens = text.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
        lens.try_into().map_err(|_| anyhow!("{text} is not a shape A,B,C"))
    };
    let given = std::env::args().skip(1).filter(|it| it != "--bench").map(parse);
    let given = given.collect::<Result<Vec<[usize; 3]>>>()?;

    let stream = unisono::cuda::open(0)?.default_stream();
    let noise = stream.clone_htod(&Vec::from_iter((0..1 << 24).map(|_| fastrand::u8(..))))?;
    let (comm, flushed) = (Comm::local(1)?.remove(0), stream.alloc_zeros(FLUSHED)?);
    let mut bench = Bench { comm, stream, flushed, noise, shares: Vec::new() };
    println!("shape bytes copy {ORDERS:?}");
    for &shape in if given.is_empty() { &SHAPES[..] } else { &given } {
        bench.compare::<u16>(shape)?;
        bench.compare::<u32>(shape)?;
        bench.compare::<u64>(shape)?;
        bench.compare::<u128>(shape)?;
    }
    let (count, least) = (bench.shares.len(), bench.shares.iter().copied().fold(1.0, f64::min));
    let mean = bench.shares.iter().product::<f64>().powf(1.0 / count as f64);
    println!(
        "of a copy, over {count} cases: {:.1}% by geometric mean, {:.1}% at least",
        100.0 * mean,
        100.0 * least
    );
    Ok(())
}

impl Bench {
    fn compare<T: Element + DeviceRepr + ValidAsZeroBits>(
        &mut self,
        shape: [usize; 3],
    ) -> Result<()> {
        let whole = Layout::on_grid(shape, [1; 3])?.with_order([2, 1, 0])?;
        let (len, bytes) = (whole.len(0), whole.len(0) * size_of::<T>());
        let (mut input, mut output) =
            (self.stream.alloc_zeros::<T>(len)?, self.stream.alloc_zeros(len)?);
        // SAFETY: plain data can be written as bytes.
        let mut raw = unsafe { input.transmute_mut::<u8>(bytes) }.expect("it is that long");
        for start in (0..bytes).step_by(self.noise.len()) {
            let len = self.noise.len().min(bytes - start);
            self.stream
                .memcpy_dtod(&self.noise.slice(..len), &mut raw.slice_mut(start..start + len))?;
        }
        let copy = self.bandwidth(bytes, |it| Ok(it.stream.memcpy_dtod(&input, &mut output)?))?;
        print!("{shape:?} {} {copy:.0}", size_of::<T>());
        for [slowest, middle, fastest] in ORDERS {
            let plan = Plan::new(
                &self.comm,
                &whole,
                &whole.clone().with_order([fastest, middle, slowest])?,
            )?;
            // A call on borrowed slices is on their stream when it returns.
            let permute = self.bandwidth(bytes, |it| {
                drop(plan.run(&mut it.comm, &input, &mut output));
                Ok(())
            })?;
            self.comm.barrier().wait()?;
            self.shares.push(permute / copy);
            print!(" {permute:.0}");
        }
        println!();
        Ok(())
    }

    fn bandwidth(
        &mut self,
        bytes: usize,
        mut work: impl FnMut(&mut Bench) -> Result<()>,
    ) -> Result<f64> {
        work(self)?;
        let mut events = Vec::new();
        for _ in 0..REPEATS {
            self.stream.memset_zeros(&mut self.flushed)?;
            let start = self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
            work(self)?;
            events.push((start, self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?));
        }
        let times = events.iter().map(|(start, end)| start.elapsed_ms(end));
        let mut times = times.collect::<Result<Vec<_>, _>>()?;
        times.sort_by(f32::total_cmp);
        Ok(2.0 * bytes as f64 / f64::from(times[REPEATS / 2]) / 1e6)
    }
}
