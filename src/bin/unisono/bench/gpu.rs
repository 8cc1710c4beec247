//! Buffers on a GPU.

use anyhow::Result;
use unisono::Comm;
use unisono::cuda::cudarc::driver::CudaSlice;

use super::case::Case;
use super::element::Word;
use super::method::Workload;

/// Zeroed buffers on this rank's GPU.
pub fn buffers<T: Word>(comm: &Comm, case: &Case) -> Result<(CudaSlice<T>, CudaSlice<T>)> {
    let stream = comm.open_gpu()?.default_stream();
    Ok((comm.alloc_device(&stream, case.send_len)?, comm.alloc_device(&stream, case.recv_len)?))
}

/// A device buffer has no step between calls, because the step exists to move lines between CPU caches.
impl<T: Word> Workload for CudaSlice<T> {
    fn store(&mut self, value: impl Fn(usize) -> T) -> Result<()> {
        let values: Vec<T> = (0..self.len()).map(value).collect();
        Ok(self.stream().clone().memcpy_htod(&values, self)?)
    }

    fn load(&mut self) -> Result<Vec<T>> {
        Ok(self.stream().clone_dtoh(self)?)
    }

    fn read_each_line(&mut self) {}

    fn write_each_line(&mut self, _: T) {}
}
