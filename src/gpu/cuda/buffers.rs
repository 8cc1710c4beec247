//! The kinds of device buffer that a call accepts.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

use super::deferred_drop::DeferredDrop;
use super::driver::make_current;
use super::location::{owning, raw_buffer, reading, writing};
use super::raw::RawSlice;
use super::registered::RegisteredSlice;
use crate::buffer::{Buffer, KeepAlive, RawBuffer, SendBuffer, sealed};
use crate::element::Element;

/// Each row has a type, how to locate a buffer of that type, and how to make its keep-alive guard.
macro_rules! buffers {
    ($($type:ty, |$this:ident| $located:expr, $guard:expr;)*) => {$(
        impl<T: Element> sealed::Sealed for $type {
            const ON_DEVICE: bool = true;

            fn as_raw(&mut self) -> RawBuffer {
                let $this = self;
                raw_buffer($located)
            }

            fn into_guard(self) -> Option<KeepAlive> {
                $guard(self)
            }
        }

        impl<T: Element> SendBuffer for $type {
            type Item = T;
        }
    )*};
}

buffers! {
    CudaSlice<T>, |b| owning(b, None), |slice| owned(DropInContext(slice));
    RegisteredSlice<T>, |b| b.locate_owned(), owned;
    &mut RegisteredSlice<T>, |b| writing(*b), borrowed;
    &mut CudaSlice<T>, |b| writing(*b), borrowed;
    CudaViewMut<'_, T>, |b| writing(b), borrowed;
    RawSlice<T>, |b| b.locate(), borrowed;
    &CudaSlice<T>, |b| reading(*b), borrowed;
    CudaView<'_, T>, |b| reading(b), borrowed;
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

fn borrowed<B>(_: B) -> Option<KeepAlive> {
    None
}

/// A slice that any thread may drop.
struct DropInContext<T>(CudaSlice<T>);

impl<T> Drop for DropInContext<T> {
    fn drop(&mut self) {
        // cudarc frees a slice in whichever context is current, and this thread may have none.
        self.0.context().record_err(make_current(self.0.context()));
    }
}
