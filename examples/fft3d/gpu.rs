//! Transforms by cuFFT, which is opened at run time.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use libloading::{Library, Symbol};
use unisono::Comm;
use unisono::cuda::cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut};

use crate::transform::{Processor, Value};

const DOUBLE_COMPLEX: c_int = 0x69;
const FORWARD: c_int = -1;

type Handle = c_int;
type MakePlan = unsafe extern "C" fn(*mut Handle, c_int, c_int, c_int) -> c_int;
type Execute = unsafe extern "C" fn(Handle, u64, u64, c_int) -> c_int;

pub struct Gpu {
    /// The default stream, on which cuFFT works too.
    stream: Arc<CudaStream>,
    cufft: &'static Library,
    /// cuFFT's plans, by length and count. They last as long as the program.
    plans: HashMap<(usize, usize), Handle>,
}

impl Gpu {
    /// Opens this rank's GPU. The ranks of a host are assigned to its GPUs round-robin.
    pub fn open(local_rank: usize) -> Result<Gpu> {
        let context = unisono::cuda::open(local_rank % unisono::cuda::count()?.max(1))?;
        // SAFETY: it is NVIDIA's library, of CUDA 13 or of CUDA 12.
        let cufft =
            unsafe { Library::new("libcufft.so.12").or_else(|_| Library::new("libcufft.so.11")) };
        let cufft = cufft.context("cuFFT is missing. Put its folder on LD_LIBRARY_PATH")?;
        Ok(Gpu {
            stream: context.default_stream(),
            cufft: Box::leak(cufft.into()),
            plans: HashMap::new(),
        })
    }

    fn plan(&mut self, len: usize, count: usize) -> Result<Handle> {
        if let Some(&plan) = self.plans.get(&(len, count)) {
            return Ok(plan);
        }
        let (mut plan, sizes) = (0, (len.try_into()?, count.try_into()?));
        // SAFETY: that is the function's type, and it writes one handle.
        let status = unsafe {
            let make: Symbol<MakePlan> = self.cufft.get("cufftPlan1d")?;
            make(&mut plan, sizes.0, DOUBLE_COMPLEX, sizes.1)
        };
        ensure!(status == 0, "cuFFT cannot plan {count} transforms of {len}: error {status}");
        Ok(*self.plans.entry((len, count)).or_insert(plan))
    }
}

impl Processor for Gpu {
    type Item = [f64; 2];
    type Buffer = CudaSlice<[f64; 2]>;

    fn load(
        &self,
        comm: &Comm,
        len: usize,
        read: impl FnOnce(&mut [Value]) -> Result<()>,
    ) -> Result<(Self::Buffer, Self::Buffer)> {
        let mut values = comm.alloc(len)?;
        read(&mut values)?;
        let mut array = comm.alloc_device(&self.stream, len)?;
        self.stream.memcpy_htod(bytemuck::cast_slice::<Value, [f64; 2]>(&values), &mut array)?;
        Ok((array, comm.alloc_device(&self.stream, len)?))
    }

    fn transform(&mut self, buffer: &mut Self::Buffer, len: usize, count: usize) -> Result<()> {
        if count == 0 || len == 1 {
            return Ok(());
        }
        self.stream.context().bind_to_thread()?;
        let plan = self.plan(len, count)?;
        let (address, _in_use) = buffer.device_ptr_mut(&self.stream);
        // SAFETY: that is the function's type, and the buffer holds what the plan is for.
        let status = unsafe {
            let execute: Symbol<Execute> = self.cufft.get("cufftExecZ2Z")?;
            execute(plan, address, address, FORWARD)
        };
        ensure!(status == 0, "cuFFT failed with error {status}");
        Ok(())
    }

    fn store(
        &self,
        buffer: &Self::Buffer,
        write: impl FnOnce(&[Value]) -> Result<()>,
    ) -> Result<()> {
        let values = self.stream.clone_dtoh(buffer)?;
        self.stream.synchronize()?;
        write(bytemuck::cast_slice(&values))
    }
}
