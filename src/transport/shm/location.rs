//! Where in a rank's shared memory its peer finds the data of a message or a collective.

/// The length of a cache line.
pub(crate) const LINE: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Location {
    pub offset: usize,
    pub kind: BufferKind,
}

/// The kind of buffer that published data lies in. It is no enum, because another process writes it
/// and any value must be safe to read.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct BufferKind(usize);

impl BufferKind {
    pub const STAGING_BUFFER: BufferKind = BufferKind(0);
    pub const USERS_BUFFER: BufferKind = BufferKind(1);
    pub const SENDERS_PAIR_BUFFER: BufferKind = BufferKind(2);
    pub const READERS_PAIR_BUFFER: BufferKind = BufferKind(3);
}
