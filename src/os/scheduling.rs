//! Which CPU the calling thread runs on.

pub(crate) use rustix::thread::sched_getcpu as current_cpu;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// Moves this thread to another of its allowed CPUs if it is running on `cpu`. Its affinity is the
/// same afterwards. If the system refuses, the thread stays where it is.
pub(crate) fn move_off_cpu(cpu: usize) {
    if current_cpu() == cpu
        && let Ok(allowed) = sched_getaffinity(None)
        && allowed.count() > 1
    {
        let mut others = allowed;
        others.unset(cpu);
        let _ = sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &allowed));
    }
}
