//! The kinds of buffer on a GPU that a call accepts.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

use super::{OffProgressThread, RawSlice, RegisteredSlice};
use crate::buffer::{Buffer, BufferLocation, Claim, KeepAlive, RawBuffer, SendBuffer, sealed};
use crate::element::Element;
use crate::os::nvidia::enter;

/// Each row: the type, its claim, and what keeps it.
macro_rules! buffers {
    ($($type:ty, |$this:ident| $claim:expr, $keep:expr;)*) => {$(
        impl<T: Element> sealed::Sealed for $type {
            const ON_DEVICE: bool = true;

            fn as_raw(&mut self) -> RawBuffer {
                let $this = self;
                let claim: Claim = $claim;
                let (address, len) = (claim.address as *mut u8, claim.len);
                RawBuffer { address, len, location: BufferLocation::Device(Box::new(claim)), guard: None }
            }

            fn into_guard(self) -> Option<KeepAlive> {
                $keep(self)
            }
        }

        impl<T: Element> SendBuffer for $type {
            type Item = T;
        }
    )*};
}

buffers! {
    CudaSlice<T>, |b| Claim::owning(b), kept;
    RegisteredSlice<T>, |b| b.claim_owned(), owned;
    &mut RegisteredSlice<T>, |b| Claim::writing(*b), lent;
    &mut CudaSlice<T>, |b| Claim::writing(*b), lent;
    CudaViewMut<'_, T>, |b| Claim::writing(b), lent;
    RawSlice<T>, |b| b.to_claim(), lent;
    &CudaSlice<T>, |b| Claim::reading(*b), lent;
    CudaView<'_, T>, |b| Claim::reading(b), lent;
}

impl<T: Element> Buffer for CudaSlice<T> {}
impl<T: Element> Buffer for RegisteredSlice<T> {}
impl<T: Element> Buffer for &mut RegisteredSlice<T> {}
impl<T: Element> Buffer for &mut CudaSlice<T> {}
impl<T: Element> Buffer for CudaViewMut<'_, T> {}
impl<T: Element> Buffer for RawSlice<T> {}

fn owned(buffer: impl Send + 'static) -> Option<KeepAlive> {
    Some(Box::new(OffProgressThread::new(buffer)))
}

fn kept<T: 'static>(slice: CudaSlice<T>) -> Option<KeepAlive> {
    owned(Kept(slice))
}

fn lent<B>(_: B) -> Option<KeepAlive> {
    None
}

/// A slice that any thread may drop.
struct Kept<T>(CudaSlice<T>);

impl<T> Drop for Kept<T> {
    fn drop(&mut self) {
        // cudarc frees a slice in whichever context is current, and this thread may have none.
        self.0.context().record_err(enter(self.0.context()));
    }
}
