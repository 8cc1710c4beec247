//! Collective communication as Rust futures.

mod buffer;
mod call;
mod error;
mod transport;

pub use error::{Error, Result};
