//! Distributed arrays on the host. Those on a GPU are in tests/gpu.

mod codecs;
mod layouts;
mod promises;
mod results;
