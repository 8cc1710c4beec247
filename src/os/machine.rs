//! Which machine this process runs on, and which part of it the process may use.

use std::{fs, io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(crate) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A name that all processes under one running kernel share, and no others.
pub(crate) fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

/// A name for the calling thread's network namespace, unique under one kernel.
pub(crate) fn network_namespace() -> io::Result<String> {
    Ok(fs::read_link("/proc/thread-self/ns/net")?.display().to_string())
}

/// The CPUs on which the calling thread may run, in ascending order.
pub(crate) fn allowed_cpus() -> io::Result<Vec<u16>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u16).collect())
}

/// A description that the processes of one control group share. Empty if Linux gives none.
pub(crate) fn control_group() -> Vec<u8> {
    fs::read("/proc/self/cgroup").unwrap_or_default()
}

/// How many CPUs' worth of time this process's control group may use.
///
/// The standard library reads the quota, but reports no more CPUs than the calling thread is bound
/// to. So the question is asked on a new thread that is bound to all of them.
pub(crate) fn cpu_quota() -> io::Result<usize> {
    let unbound = thread::Builder::new().spawn(|| {
        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        sched_setaffinity(None, &all).ok().and(thread::available_parallelism().ok())
    })?;
    Ok(unbound.join().ok().flatten().map_or(usize::MAX, usize::from))
}
