//! This process, and the processes that started it as far as `/proc` shows them.

use std::collections::HashMap;
use std::fs;
use std::iter::successors;

use crate::notation::bare;

pub(crate) fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// How many descriptors this process may have open.
pub(crate) fn descriptor_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.map_or(usize::MAX, |it| it as usize)
}

/// Fails, with the system's own error, unless this process could open `count` more descriptors.
pub(crate) fn check_free_descriptors(count: usize) -> std::io::Result<()> {
    let open = |_| rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
    Ok((0..count).map(open).collect::<Result<Vec<_>, _>>().map(drop)?)
}

/// A process, and the environment with which it was started.
pub(crate) struct Ancestor {
    pub pid: u32,
    pub variables: HashMap<String, String>,
}

/// The ids of this process's parent, its parent's parent, and so on.
pub(crate) fn ancestor_ids() -> impl Iterator<Item = u32> {
    let parent_of = |pid: &u32| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    // In a process namespace that has the host's `/proc`, the ids mean other processes and may loop.
    successors(Some(std::os::unix::process::parent_id()), parent_of)
        .take_while(|&it| it != 0)
        .take(64)
}

/// The ancestors, nearest first, up to the first that cannot be read, such as another user's.
pub(crate) fn ancestors() -> Vec<Ancestor> {
    let read = |pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let pairs = environment.split('\0').filter_map(|entry| entry.split_once('='));
        let pairs = pairs.map(|(name, value)| (name.to_owned(), bare(value).to_owned()));
        Some(Ancestor { pid, variables: pairs.filter(|pair| !pair.1.is_empty()).collect() })
    };
    ancestor_ids().map_while(read).collect()
}

/// The argument that follows `option` in a process's command line.
pub(crate) fn option_of(pid: u32, option: &str) -> Option<String> {
    let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    String::from_utf8_lossy(&command)
        .split('\0')
        .skip_while(|&it| it != option)
        .nth(1)
        .map(Into::into)
}
