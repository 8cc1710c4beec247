//! The UCX transport: tagged messages through libucp 1.13 or later, which is opened at run time.
//!
//! [`Worker`] and [`Connection`] wrap UCX's worker and endpoint, and `endpoint.rs` puts them behind the
//! transport interface. The calls on one worker never overlap, and its callbacks only record results.
//!
//! Endpoints are made in the mode that reports a lost peer, because in the other mode a peer's death ends
//! the process. In that mode UCX does not use cross-memory attach, so long messages within a host are
//! copied twice. `UCX_CMA_MEMORY_INVALIDATE=y` turns it back on, at the risk that a peer reads a buffer
//! after a failure has freed it.

mod connection;
mod context;
mod devices;
mod endpoint;
mod events;
mod library;
mod request;
mod settings;
#[rustfmt::skip]
mod sys;
mod worker;

pub(crate) use connection::Connection;
pub(crate) use context::{Rdma, device_list};
pub(crate) use endpoint::Ucx;
pub(crate) use library::describe;
pub(crate) use request::Owner;
pub(crate) use worker::Worker;
