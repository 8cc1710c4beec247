//! Distributed arrays on the host. Those on a GPU are in tests/gpu.

mod arrays;
mod codecs;
#[path = "../common/mod.rs"]
mod common;
mod layouts;
mod promises;
mod results;
