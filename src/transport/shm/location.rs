//! Where in a rank's shared memory its peer finds the data of a message or a collective.

/// The length of a cache line.
pub(crate) const LINE: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Location {
    pub offset: usize,
    pub site: Site,
}

/// What a post lies in. It is another process's word, and so not an enum.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Site(usize);

impl Site {
    pub const STAGE: Site = Site(0);
    pub const USERS_BUFFER: Site = Site(1);
    pub const SENDERS_PAIR_BUFFER: Site = Site(2);
    pub const READERS_PAIR_BUFFER: Site = Site(3);
}
