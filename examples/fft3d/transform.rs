//! A 3-D transform: 1-D transforms along each axis in turn, with a transpose after each.

use anyhow::Result;
use rustfft::FftPlanner;
use unisono::pencil::Pencils;
use unisono::{Buffer, Comm, Complex, Element, SharedBuf};

pub type Value = Complex<f64>;

/// Where the array is held and transformed.
pub trait Processor {
    type Item: Element;
    type Buffer: Buffer<Item = Self::Item>;

    /// Two buffers of `len` values, with what `read` gives in the first.
    fn load(
        &self,
        comm: &Comm,
        len: usize,
        read: impl FnOnce(&mut [Value]) -> Result<()>,
    ) -> Result<(Self::Buffer, Self::Buffer)>;

    /// Transforms each of the first `count` runs of `len` values.
    fn transform(&mut self, buffer: &mut Self::Buffer, len: usize, count: usize) -> Result<()>;

    fn store(
        &self,
        buffer: &Self::Buffer,
        write: impl FnOnce(&[Value]) -> Result<()>,
    ) -> Result<()>;
}

/// The array goes in, and comes out, in the first buffer, as pencils along the first axis.
pub async fn transform<P: Processor>(
    comm: &mut Comm,
    processor: &mut P,
    pencils: &Pencils<P::Item, 3>,
    (mut array, mut spare): (P::Buffer, P::Buffer),
) -> Result<(P::Buffer, P::Buffer)> {
    for (axis, layout) in pencils.layouts().iter().enumerate() {
        let len = layout.shape()[axis];
        processor.transform(&mut array, len, layout.len(comm.rank()) / len)?;
        (spare, array) = pencils.plan(axis, (axis + 1) % 3).run(comm, array, spare).await?;
    }
    Ok((array, spare))
}

pub struct Host(FftPlanner<f64>);

impl Default for Host {
    fn default() -> Host {
        Host(FftPlanner::new())
    }
}

impl Processor for Host {
    type Item = Value;
    // Ranks on this host transpose straight out of these.
    type Buffer = SharedBuf<Value>;

    fn load(
        &self,
        comm: &Comm,
        len: usize,
        read: impl FnOnce(&mut [Value]) -> Result<()>,
    ) -> Result<(Self::Buffer, Self::Buffer)> {
        let (mut array, spare) = (comm.alloc(len)?, comm.alloc(len)?);
        read(&mut array)?;
        Ok((array, spare))
    }

    fn transform(&mut self, buffer: &mut Self::Buffer, len: usize, count: usize) -> Result<()> {
        if count > 0 {
            self.0.plan_fft_forward(len).process(&mut buffer[..len * count]);
        }
        Ok(())
    }

    fn store(
        &self,
        buffer: &Self::Buffer,
        write: impl FnOnce(&[Value]) -> Result<()>,
    ) -> Result<()> {
        write(buffer)
    }
}
