//! Gradient buckets, candle, and the examples that use them. scripts/test-gpu runs the tests that
//! need a GPU.

#[cfg(feature = "candle")]
mod candle;
mod codecs;
#[path = "../common/mod.rs"]
mod common;
mod compression;
#[cfg(feature = "gpt2")]
mod examples;
mod fate;
mod gradients;
mod join;
mod sampler;

use std::sync::mpsc;
use std::time::Duration;

use unisono::{Comm, Config};

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Runs `body` on `size` ranks, each on a thread, and returns their results.
fn ranks<T: Send + 'static>(
    size: usize,
    body: impl AsyncFnOnce(Comm) -> T + Clone + Send + 'static,
) -> Vec<T> {
    on_hosts(&"a".repeat(size), body)
}

/// As `ranks`, with a letter for each that names its host.
fn on_hosts<T: Send + 'static>(
    hosts: &str,
    body: impl AsyncFnOnce(Comm) -> T + Clone + Send + 'static,
) -> Vec<T> {
    let configs = hosts.chars().map(|host| {
        let mut config = Config::default();
        config.host = Some(host.into());
        config
    });
    let started = Comm::local_with(configs).unwrap().into_iter().map(|comm| {
        let ((result, receiver), body) = (mpsc::channel(), body.clone());
        std::thread::spawn(move || result.send(common::block_on(body(comm))));
        receiver
    });
    let ended = |rank: mpsc::Receiver<T>| rank.recv_timeout(TIME_LIMIT).expect("a rank's result");
    Vec::from_iter(started).into_iter().map(ended).collect()
}

/// Values between -1 and 1.
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len());
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= tolerance, "element {index}: {got}, not {expected}");
    }
}

/// Fails unless the error's message has all of `words`.
#[track_caller]
fn assert_says(error: impl std::fmt::Display, words: &[&str]) {
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}
