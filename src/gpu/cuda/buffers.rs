//! The kinds of buffer on a GPU that a call accepts.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

use super::{DeferredDrop, RawSlice, RegisteredSlice};
use crate::buffer::{Buffer, Claim, KeepAlive, Ownership, SendBuffer, View, sealed};
use crate::element::Element;
use super::driver::make_current;

/// Each row: the type, its claim, and what keeps it.
macro_rules! buffers {
    ($($type:ty, |$this:ident| $claim:expr, $keep:expr;)*) => {$(
        impl<T: Element> sealed::Sealed for $type {
            fn view(&mut self) -> View {
                View { base: std::ptr::dangling_mut(), len: 0, ownership: Ownership::Device }
            }

            fn keep(self) -> Option<KeepAlive> {
                $keep(self)
            }

            fn claim(&mut self) -> Option<Claim> {
                let $this = self;
                Some($claim)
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
    Some(Box::new(DeferredDrop::new(buffer)))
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
        self.0.context().record_err(make_current(self.0.context()));
    }
}
