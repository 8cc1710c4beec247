//! The kinds of buffer that a call accepts.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::{Heap, SharedBuf};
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

/// Whatever must outlive a transfer that its `Op` did not wait for.
pub type KeepAlive = Box<dyn Send>;

/// Where a buffer's bytes are.
pub struct View {
    pub(crate) base: *mut u8,
    pub(crate) len: usize,
    pub(crate) ownership: Ownership,
}

/// For how long, and by whom, a buffer's address may be used.
#[derive(Clone, Copy)]
pub(crate) enum Ownership {
    /// The bytes stay put for as long as the buffer, or its keep-alive guard, exists or is leaked.
    Owned,
    /// Owned, and at `offset` in the segment of `heap`.
    Shared { heap: *const Heap, offset: usize },
    /// Borrowed: valid only while the call, or a poll of its `Op`, is on the stack.
    Borrowed { writable: bool },
    /// On a GPU. Its view is empty, so that nothing on the host can reach the bytes.
    #[cfg(feature = "cuda")]
    Device,
}

impl View {
    pub(crate) fn is_on_device(&self) -> bool {
        !matches!(
            self.ownership,
            Ownership::Owned | Ownership::Shared { .. } | Ownership::Borrowed { .. }
        )
    }

    fn of<T>(slice: *const [T], ownership: Ownership) -> View {
        View { base: slice as *mut u8, len: slice.len() * size_of::<T>(), ownership }
    }
}

pub(crate) mod sealed {
    use super::{KeepAlive, View};

    pub trait Sealed: Sized {
        fn view(&mut self) -> View;

        /// What keeps the viewed bytes alive. Nothing, if they are borrowed.
        fn keep(self) -> Option<KeepAlive>;

        /// Where its bytes are, if that is on a GPU.
        #[cfg(feature = "cuda")]
        #[inline(always)]
        fn claim(&mut self) -> Option<crate::buffer::Claim> {
            None
        }
    }
}

/// Each row: generics, the type, its element, its view, and whether it is owned.
macro_rules! buffers {
    ($([$($generics:tt)*] $type:ty, $item:ty, |$this:ident| $view:expr, $keep:ident $(, $writable:ident)?;)*) => {$(
        impl<$($generics)*> sealed::Sealed for $type {
            #[inline]
            fn view(&mut self) -> View {
                let $this = self;
                $view
            }

            fn keep(self) -> Option<KeepAlive> {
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

fn lent<B>(_: B) -> Option<KeepAlive> {
    None
}

buffers! {
    [T: Element] SharedBuf<T>, T, |b| b.shared_view(), owned, writable;
    [T: Element] Vec<T>, T, |b| View::of(&raw mut b[..], Ownership::Owned), owned, writable;
    [T: Element] Box<[T]>, T, |b| View::of(&raw mut b[..], Ownership::Owned), owned, writable;
    [] BytesMut, u8, |b| View::of(&raw mut b[..], Ownership::Owned), owned, writable;
    [T: Element] Arc<[T]>, T, |b| View::of(&b[..], Ownership::Owned), owned;
    [] Bytes, u8, |b| View::of(&b[..], Ownership::Owned), owned;
    [T: Element] &mut [T], T, |b| View::of(&raw mut b[..], WRITE), lent, writable;
    [T: Element] &mut Vec<T>, T, |b| View::of(&raw mut b[..], WRITE), lent, writable;
    [T: Element, const N: usize] &mut [T; N], T, |b| View::of(&raw mut b[..], WRITE), lent, writable;
    [T: Element] &[T], T, |b| View::of(&b[..], READ), lent;
    [T: Element] &Vec<T>, T, |b| View::of(&b[..], READ), lent;
    [T: Element, const N: usize] &[T; N], T, |b| View::of(&b[..], READ), lent;
}
