//! This process's descriptors and mappings, as /proc lists them.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub fn entries(folder: &str) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Each open descriptor, and what it stands for.
pub fn descriptors() -> Vec<(PathBuf, String)> {
    let target = |link: &Path| Some(fs::read_link(link).ok()?.to_string_lossy().into_owned());
    let links = entries("/proc/self/fd").into_iter();
    links.filter_map(|link| target(&link).map(|target| (link, target))).collect()
}

/// This process's TCP and UDP sockets, and where each is bound.
pub fn internet_sockets() -> Vec<(OwnedFd, SocketAddr)> {
    let sockets = descriptors().into_iter().filter(|(_, target)| target.starts_with("socket:"));
    let inspect = |(link, _): (PathBuf, _)| {
        let number = link.file_name()?.to_str()?.parse().ok()?;
        // SAFETY: it is only duplicated, which fails harmlessly if it has just been closed.
        let socket = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()?;
        let address = rustix::net::getsockname(&socket).ok()?.try_into().ok()?;
        Some((socket, address))
    };
    sockets.filter_map(inspect).collect()
}

/// Where this process listens for TCP connections.
pub fn listening_addresses() -> Vec<SocketAddr> {
    let listens = |socket: &OwnedFd| rustix::net::sockopt::socket_acceptconn(socket) == Ok(true);
    internet_sockets().into_iter().filter(|it| listens(&it.0)).map(|it| it.1).collect()
}

pub fn mappings() -> Vec<String> {
    fs::read_to_string("/proc/self/maps").unwrap().lines().map(String::from).collect()
}

/// The number of mappings that other processes can share.
pub fn shared_mappings() -> usize {
    let is_shared = |line: &&String| line.split(' ').nth(1).unwrap().ends_with('s');
    mappings().iter().filter(is_shared).count()
}

/// The bytes that this process's shared segments take up.
pub fn shared_bytes() -> usize {
    let segments = descriptors().into_iter().filter(|(_, target)| target.contains("memfd:"));
    segments.map(|(link, _)| link.metadata().unwrap().blocks() as usize * 512).sum()
}

/// Waits for something that another thread or process is about to bring about.
#[track_caller]
pub fn eventually(what: &str, is_true: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(60), "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
