//! [`RawBuffer`]: a buffer of any kind, reduced to what the library needs to know.

use std::any::Any;
use std::fmt;

use super::Heap;

/// Whatever must stay alive for as long as the library may use a buffer.
pub type KeepAlive = Box<dyn Send>;

/// An untyped buffer for a [`Descriptor`](crate::raw::Descriptor): an address, a length, whether
/// that is on the host or on a GPU, and a guard that keeps the memory alive.
pub struct RawBuffer {
    pub(crate) address: *mut u8,
    /// In bytes.
    pub(crate) len: usize,
    pub(crate) location: BufferLocation,
    /// `None` in a typed call, whose `Op` holds the buffer itself. That saves an allocation.
    pub(crate) guard: Option<KeepAlive>,
}

// SAFETY: whoever makes a raw buffer promises that any thread may use the bytes.
unsafe impl Send for RawBuffer {}

pub(crate) enum BufferLocation {
    Host(Ownership),
    /// On a GPU, with what only `gpu/` understands: the stream, and the work to wait for.
    Device(Box<dyn Any + Send>),
}

/// For how long, and by whom, a host buffer's address may be used.
#[derive(Clone, Copy)]
pub(crate) enum Ownership {
    /// The bytes stay in place for as long as the buffer, or its guard, exists or is leaked.
    Owned,
    /// Owned, and at `offset` in the shared segment of `heap`, where peers can read it.
    Shared { heap: *const Heap, offset: usize },
    /// Valid only while the call, or a poll of its `Op`, is on the stack.
    Borrowed { writable: bool },
}

impl RawBuffer {
    /// `len` bytes of host memory that the library does not own, such as a tensor of another
    /// language. The address need not be aligned, and may be null if `len` is zero.
    ///
    /// The library works on the memory in place and in the background, as it does on a `Vec` that
    /// is moved into a call. It drops `guard`, on any thread, when it has stopped using the memory.
    /// After a failure on a network, that may be some time after the call has given its error.
    /// If the bytes lie in a [`SharedBuf`](crate::SharedBuf) of the calling rank, they are read with
    /// no copy, as that buffer would be.
    ///
    /// # Safety
    /// - The bytes are initialised, and stay valid for as long as `guard` exists or is leaked.
    /// - They are writable, unless the call only reads them.
    /// - From when the call is issued until it has succeeded or `guard` has been dropped, nothing
    ///   else writes the bytes, and nothing else reads them if the call writes them.
    pub unsafe fn host(address: *mut u8, len: usize, guard: impl Send + 'static) -> RawBuffer {
        let address = if len == 0 { std::ptr::dangling_mut() } else { address };
        let location = BufferLocation::Host(Ownership::Owned);
        RawBuffer { address, len, location, guard: Some(Box::new(guard)) }
    }

    /// Describes a typed buffer, which the caller goes on holding.
    #[inline]
    pub(crate) fn of<T>(slice: *const [T], ownership: Ownership) -> RawBuffer {
        let (address, len) = (slice as *mut u8, slice.len() * size_of::<T>());
        RawBuffer { address, len, location: BufferLocation::Host(ownership), guard: None }
    }

    /// Lets peers read a foreign buffer in place, if its bytes lie in a `SharedBuf` of `heap`.
    pub(crate) fn find_in(&mut self, heap: &Heap) {
        if let BufferLocation::Host(ownership @ Ownership::Owned) = &mut self.location
            && let Some(offset) = heap.segment().offset_of(self.address, self.len)
        {
            *ownership = Ownership::Shared { heap, offset };
        }
    }

    pub(crate) fn is_on_device(&self) -> bool {
        matches!(self.location, BufferLocation::Device(_))
    }

    /// Whether the two buffers have a byte in common.
    pub(crate) fn overlaps(&self, other: &RawBuffer) -> bool {
        let end = |buffer: &RawBuffer| buffer.address.addr() + buffer.len;
        self.is_on_device() == other.is_on_device()
            && self.address.addr().max(other.address.addr()) < end(self).min(end(other))
    }
}

impl fmt::Debug for RawBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = if self.is_on_device() { "a GPU" } else { "the host" };
        write!(f, "RawBuffer({} bytes at {:p} on {location})", self.len, self.address)
    }
}
