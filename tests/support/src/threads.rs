//! Runs a test's body as the ranks of a job in threads of this process.

use std::sync::mpsc;
use std::time::Duration;

use unisono::{Comm, Config};

pub const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Runs `body` on `size` ranks, each on a thread, and returns their results.
pub fn ranks<T: Send + 'static>(
    size: usize,
    body: impl AsyncFnOnce(Comm) -> T + Clone + Send + 'static,
) -> Vec<T> {
    on_hosts(&"a".repeat(size), body)
}

/// Like [`ranks`], with one rank for each letter of `hosts`. The letter names the rank's host.
pub fn on_hosts<T: Send + 'static>(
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
        std::thread::spawn(move || result.send(crate::block_on(body(comm))));
        receiver
    });
    let ended = |rank: mpsc::Receiver<T>| rank.recv_timeout(TIME_LIMIT).expect("a rank's result");
    Vec::from_iter(started).into_iter().map(ended).collect()
}
