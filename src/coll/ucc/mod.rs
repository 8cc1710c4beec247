//! The UCC backend: collectives through libucc 1.5 or later, opened at run time.
//!
//! UCC cannot cancel a collective, and may block while it sets a team up. So it works only on
//! buffers that a [`Session`] owns, and a session is opened on a thread of its own.

mod context;
mod library;
mod out_of_band;
mod plan;
mod session;
mod sys;

pub(crate) use library::{describe, load};
pub(crate) use out_of_band::{Event, OutOfBand};
pub(crate) use plan::{Plan, arithmetic};
pub(crate) use session::Session;
