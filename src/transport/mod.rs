//! Moving bytes between two ranks.
//!
//! The layers above see only a [`Peer`]: they send to it, receive from it, and tell it control
//! messages. Behind each peer stands the first [`Transport`](interface::Transport) in the list
//! below that reaches it. [`interface`] describes the life of a connection, and what a new
//! transport must do.

mod connector;
mod interface;
mod keyed_queues;
mod peer;
mod peers;
mod probe;
mod queue;
mod registry;
pub(crate) mod shm;
#[cfg(test)]
mod tests;
mod transfer;

pub(crate) use connector::Connector;
pub(crate) use interface::Resources;
pub(crate) use peer::Peer;
pub(crate) use peers::{PeerEvents, Peers};
pub(crate) use transfer::{Transfer, TransferError, expect_length};

/// Declares each transport's module, and lists the transports.
macro_rules! transports {
    ($($module:ident::$transport:ident,)*) => {
        $(pub(crate) mod $module;)*

        /// All transports, in order of preference. Shared memory must be the first: the hierarchy
        /// tells from the ranks' hosts alone which of them can read each other's memory.
        const TRANSPORTS: &[registry::Registration] = &[
            registry::Registration::of::<shm::Shm>(),
            $(registry::Registration::of::<$module::$transport>()),*
        ];
    };
}

// To add a transport, add a line here. `toy::Toy,` stands for the type `Toy` in `toy.rs`.
transports! {
    ucx::Ucx,
    tcp::Tcp,
}

// These compile to nothing. They are for rustfmt, which does not find modules inside a macro.
#[cfg(false)]
mod tcp;
#[cfg(false)]
mod ucx;
