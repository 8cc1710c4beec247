//! Which machine this process runs on, and which part of it the process may use.

use std::{fs, io, thread};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::cpu::Cpu;

/// The name that this machine gives itself.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The same for processes that share their loopback interface and can reach each other's abstract
/// Unix sockets. It has a name for the running kernel, a space, and one for the network namespace.
pub fn machine_id() -> io::Result<String> {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{} {}", kernel.trim(), fs::read_link("/proc/thread-self/ns/net")?.display()))
}

/// The CPUs on which the calling thread may run, in ascending order.
pub(crate) fn allowed_cpus() -> io::Result<Vec<u16>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u16).collect())
}

/// The NUMA node of the calling thread's CPUs, if it is bound to one.
pub(crate) fn numa_node() -> Option<usize> {
    let mut nodes = allowed_cpus().ok()?.into_iter().map(|id| Cpu::new(id.into()).domains[1]);
    nodes.next()?.filter(|&first| nodes.all(|node| node == Some(first)))
}

/// A description that the processes of one control group share. Linux gives the group's path from the
/// root of the process's cgroup namespace, which is `/` in every container. So the namespace is part of
/// the description.
pub(crate) fn control_group() -> String {
    let namespace = fs::read_link("/proc/thread-self/ns/cgroup").unwrap_or_default();
    let paths = fs::read("/proc/self/cgroup").unwrap_or_default();
    format!("{} {}", namespace.display(), String::from_utf8_lossy(&paths))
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

#[cfg(test)]
mod tests {
    use rustix::thread::{UnshareFlags, unshare_unsafe};

    #[test]
    #[ignore = "needs root, to make namespaces"]
    fn containers_that_each_see_their_group_as_the_root_are_told_apart() {
        let (both, group) = (std::sync::Barrier::new(2), super::control_group);
        let in_container = || {
            // SAFETY: this namespace changes nothing about descriptors or memory.
            unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }.unwrap();
            (group(), both.wait()).0
        };
        let [first, second] = std::thread::scope(|scope| {
            [(); 2].map(|()| scope.spawn(in_container)).map(|it| it.join().unwrap())
        });
        assert_ne!(first, second);
        assert_eq!(group(), std::thread::spawn(group).join().unwrap());
    }
}
