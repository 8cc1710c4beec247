//! Distributed arrays on the host. Those on a GPU are in tests/gpu.

extern crate common;

use common::arrays;

mod codecs;
mod layouts;
mod promises;
mod results;
