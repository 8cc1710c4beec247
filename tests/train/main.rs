//! Gradient buckets, the sampler, meshes, and candle. scripts/test-gpu runs the tests that need a GPU.

#[cfg(feature = "candle")]
mod candle;
mod codecs;
mod compression;
mod gradients;
mod internal_teams;
mod join;
mod mesh;
mod sampler;

use common::threads::{on_hosts, ranks};
use common::{assert_close, assert_says};

/// Values between -1 and 1.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}
