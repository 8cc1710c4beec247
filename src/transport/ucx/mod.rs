//! The UCX backend: tagged messages through libucp 1.13 or later, opened at run time.
//!
//! Every call into UCX is made under the engine's lock, and its callbacks only record.

#[cfg(feature = "cuda")]
mod device;
mod endpoint;
mod library;
mod request;
mod settings;
#[rustfmt::skip]
mod sys;
mod worker;

#[cfg(feature = "cuda")]
pub(crate) use device::DeviceWorker;
pub(crate) use endpoint::{Endpoint, PROBE};
pub(crate) use library::describe;
pub(crate) use request::Transfer;
pub(crate) use worker::Worker;
