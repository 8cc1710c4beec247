//! Collectives on host memory.
//!
//! The team's work queue makes an [`Operation`] for each request. The operation asks the selector
//! which implementation a call should have, and [`Backends`] passes the call to that [`Backend`].
//!
//! | Module | Contents |
//! |---|---|
//! | `backends` | One file for each backend, with the state that it keeps for a team |
//! | `algo` | Algorithms made of point-to-point messages, for any [`CollectiveContext`] |
//! | `hier` | Hierarchical collectives, composed of collectives within and between hosts |
//! | `shm` | The protocols in shared memory, which the fast path also uses |
//! | `ucc` | The binding of libucc |
//! | `two_ranks` | The fast path of two ranks over TCP |
//! | `transpose` | The exchange of array blocks that a `permute::Schedule` describes |

#[forbid(unsafe_code)]
pub(crate) mod algo;
mod backend;
mod backends;
mod context;
#[forbid(unsafe_code)]
pub(crate) mod hier;
mod host_context;
mod operation;
pub(crate) mod shm;
mod transpose;
mod two_ranks;
pub(crate) mod ucc;

pub(crate) use backend::Backend;
pub(crate) use backends::Backends;
#[cfg(test)]
pub(crate) use context::SCRATCH;
pub(crate) use context::{CollectiveContext, Part};
pub(crate) use host_context::{HostContext, message_keys};
pub(crate) use operation::Operation;
pub(crate) use two_ranks::try_two_ranks;
