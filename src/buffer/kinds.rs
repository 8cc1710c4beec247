//! The kinds of buffer that a call accepts.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::{KeepAlive, Ownership, RawBuffer, SharedBuf};
use crate::element::Element;

/// A buffer that a call can read: any [`Buffer`], or `&[T]`, `&[T; N]`, `&Vec<T>`, `Arc<[T]>` or
/// `Bytes`.
pub trait SendBuffer: sealed::Sealed + Send {
    /// The type of the elements.
    type Item: Element;
}

/// A buffer that a call can read and write.
///
/// - Owned: `Vec<T>`, `Box<[T]>`, `BytesMut`, [`SharedBuf<T>`] and, with feature `cuda`,
///   `CudaSlice<T>` and `cuda::RegisteredSlice<T>`. It moves into the call, which then runs in the
///   background, and comes back.
/// - Borrowed: `&mut [T]`, `&mut [T; N]` and `&mut Vec<T>`. The call works on it at once; if peers
///   are late it goes on with a copy, and awaiting it copies the result back.
/// - Borrowed on a GPU: `&mut CudaSlice<T>`, `CudaViewMut<T>` and `cuda::RawSlice<T>`, and for
///   sending `&CudaSlice<T>` and `CudaView<T>`. The call is ordered on the buffer's stream.
pub trait Buffer: SendBuffer {}

pub(crate) mod sealed {
    use super::{KeepAlive, RawBuffer};

    pub trait Sealed: Sized {
        const ON_DEVICE: bool = false;

        /// Where the buffer's bytes are. The result has no guard.
        fn as_raw(&mut self) -> RawBuffer;

        /// What keeps those bytes alive, which is nothing if they are borrowed.
        fn into_guard(self) -> Option<KeepAlive>;

        /// The buffer without its type, and with its guard.
        fn into_raw(mut self) -> RawBuffer {
            let raw = self.as_raw();
            RawBuffer { guard: self.into_guard(), ..raw }
        }
    }
}

/// Erases the type of a buffer that owns its memory, or of a `cuda::RawSlice`, which is how a binding
/// names memory on a GPU. The buffer is dropped when its call has ended.
impl<B: Buffer + 'static> From<B> for RawBuffer {
    fn from(buffer: B) -> RawBuffer {
        buffer.into_raw()
    }
}

/// Each row has the generics, the type, its element, where its bytes are, what makes its guard, and
/// whether a call may write it.
macro_rules! buffers {
    ($([$($generics:tt)*] $type:ty, $item:ty, |$this:ident| $raw:expr, $keep:ident $(, $writable:ident)?;)*) => {$(
        impl<$($generics)*> sealed::Sealed for $type {
            #[inline]
            fn as_raw(&mut self) -> RawBuffer {
                let $this = self;
                $raw
            }

            fn into_guard(self) -> Option<KeepAlive> {
                $keep(self)
            }
        }

        impl<$($generics)*> SendBuffer for $type {
            type Item = $item;
        }

        buffers!(@mark [$($generics)*] $type $(, $writable)?);
    )*};
    (@mark [$($generics:tt)*] $type:ty) => {};
    (@mark [$($generics:tt)*] $type:ty, writable) => { impl<$($generics)*> Buffer for $type {} };
}

const READ: Ownership = Ownership::Borrowed { writable: false };
const WRITE: Ownership = Ownership::Borrowed { writable: true };

fn owned(buffer: impl Send + 'static) -> Option<KeepAlive> {
    Some(Box::new(buffer))
}

fn borrowed<B>(_: B) -> Option<KeepAlive> {
    None
}

buffers! {
    [T: Element] SharedBuf<T>, T, |b| b.as_shared(), owned, writable;
    [T: Element] Vec<T>, T, |b| RawBuffer::of(&raw mut b[..], Ownership::Owned), owned, writable;
    [T: Element] Box<[T]>, T, |b| RawBuffer::of(&raw mut b[..], Ownership::Owned), owned, writable;
    [] BytesMut, u8, |b| RawBuffer::of(&raw mut b[..], Ownership::Owned), owned, writable;
    [T: Element] Arc<[T]>, T, |b| RawBuffer::of(&b[..], Ownership::Owned), owned;
    [] Bytes, u8, |b| RawBuffer::of(&b[..], Ownership::Owned), owned;
    [T: Element] &mut [T], T, |b| RawBuffer::of(&raw mut b[..], WRITE), borrowed, writable;
    [T: Element] &mut Vec<T>, T, |b| RawBuffer::of(&raw mut b[..], WRITE), borrowed, writable;
    [T: Element, const N: usize] &mut [T; N], T, |b| RawBuffer::of(&raw mut b[..], WRITE), borrowed, writable;
    [T: Element] &[T], T, |b| RawBuffer::of(&b[..], READ), borrowed;
    [T: Element] &Vec<T>, T, |b| RawBuffer::of(&b[..], READ), borrowed;
    [T: Element, const N: usize] &[T; N], T, |b| RawBuffer::of(&b[..], READ), borrowed;
}
