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

/// The clock of the processor time that one thread of this process has used.
#[cfg(feature = "cuda")]
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ThreadClock(pub libc::clockid_t);

#[cfg(feature = "cuda")]
impl ThreadClock {
    /// This makes no system call.
    pub fn of_this_thread() -> ThreadClock {
        let mut clock = 0;
        // SAFETY: the thread is alive, and the call writes one value.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
        ThreadClock(clock)
    }

    /// Zero if the thread has ended.
    pub fn read(self) -> std::time::Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes one value, or nothing if there is no such clock.
        unsafe { libc::clock_gettime(self.0, &mut time) };
        std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}
