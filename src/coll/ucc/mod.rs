//! The binding of libucc 1.5 or later, which is opened at run time. `backends/ucc.rs` uses it.
//!
//! UCC cannot cancel a collective, so after a failure it may go on using its buffers. It therefore
//! never outputs a user's buffer, but only the staging buffers of a [`Session`], which are leaked if a
//! collective is abandoned.

mod context;
mod library;
mod out_of_band;
mod plan;
mod session;
mod sys;

pub(crate) use library::{describe, load, load_if_selected};
pub(crate) use out_of_band::OutOfBand;
pub(crate) use plan::{Plan, arithmetic};
pub(crate) use session::Session;
