//! Starting, finding, signalling and ending the descendants of this process, and their CPUs.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{fs, io};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitOptions, getpgid, getpid, kill_process, kill_process_group,
    set_child_subreaper, set_parent_process_death_signal, setsid, wait, waitpid,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The CPUs in this thread's affinity mask.
pub fn allowed_cpus() -> io::Result<impl Iterator<Item = usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(move |&id| allowed.is_set(id)))
}

pub fn start_in_new_session(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
}

/// Prepares a rank's process. It is bound to `cpus`, holds `pipe` as the lowest free descriptor from
/// `pipe_number` up, and is killed when the thread that spawned it exits. That last is for the case
/// that the launcher and the supervisor are killed together.
pub fn prepare_rank(
    command: &mut Command,
    cpus: Option<&[usize]>,
    pipe: OwnedFd,
    pipe_number: RawFd,
) {
    let mask = cpus.map(|cpus| {
        let mut mask = CpuSet::new();
        cpus.iter().for_each(|&id| mask.set(id));
        mask
    });
    let prepare = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if let Some(mask) = &mask {
            sched_setaffinity(None, mask)?;
        }
        // SAFETY: `F_DUPFD` takes a free number, so it disturbs no open descriptor.
        match unsafe { libc::fcntl(pipe.as_raw_fd(), libc::F_DUPFD, pipe_number) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// Whether a process could not be started for lack of processes, memory or descriptors.
pub fn is_out_of_resources(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE))
}

/// Makes this process the parent of every descendant whose own parent exits, so that none escapes.
pub fn adopt_orphans() -> Result<()> {
    set_child_subreaper(Some(getpid())).context("cannot become a subreaper")
}

/// The children of this process. Their ids cannot be reused until it has waited for them.
pub fn children() -> Result<Vec<Pid>> {
    const PARENT: usize = 4;
    let this = getpid().as_raw_pid() as u64;
    let entries = fs::read_dir("/proc").context("cannot list processes; is /proc mounted?")?;
    let all =
        entries.filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
    Ok(all.filter(|&pid| stat_field(pid, PARENT) == Some(this)).collect())
}

/// Whether a process has begun to exit, though it may not be possible to wait for it yet.
pub fn is_exiting(pid: Pid) -> bool {
    const FLAGS: usize = 9;
    stat_field(pid, FLAGS).is_some_and(|flags| flags & libc::PF_EXITING as u64 != 0)
}

/// A field of `/proc/PID/stat`, numbered as in proc(5). Field 2 is the name in brackets, which may
/// hold any byte, so counting starts after the last closing bracket.
fn stat_field(pid: Pid, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(number - 3)?.parse().ok()
}

/// Sends a signal to a process. A process that has just exited is no error.
pub fn signal(pid: Pid, signal: Signal) {
    let _ = kill_process(pid, signal);
}

/// Waits for the children that have exited, without blocking. Returns their statuses, and whether
/// any children are left.
pub fn reap() -> io::Result<(Vec<(Pid, ExitStatus)>, bool)> {
    let mut exited = Vec::new();
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => exited.push((pid, ExitStatus::from_raw(status.as_raw()))),
            Ok(None) => return Ok((exited, true)),
            Err(Errno::CHILD) => return Ok((exited, false)),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Sends each of the signals once to every process group that has a child of this process in it.
pub fn signal_groups(signals: &[Signal]) -> Result<()> {
    let groups: HashSet<_> = children()?.into_iter().flat_map(|pid| getpgid(Some(pid))).collect();
    for &signal in signals {
        for &group in &groups {
            // A group that has just emptied, or changed its user, is no reason to skip the rest.
            let _ = kill_process_group(group, signal);
        }
    }
    Ok(())
}

/// Kills and waits for all children but `spared`, then for those that they orphan, and so on.
/// Returns the status of each.
pub fn kill_descendants(spared: &[Pid]) -> Result<Vec<(Pid, ExitStatus)>> {
    let mut ended = Vec::new();
    loop {
        let mut killed = children()?;
        killed.retain(|pid| !spared.contains(pid) && kill_process(*pid, Signal::KILL).is_ok());
        if killed.is_empty() {
            return Ok(ended);
        }
        for pid in killed {
            let waited = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?;
            ended.extend(waited.map(|(pid, status)| (pid, ExitStatus::from_raw(status.as_raw()))));
        }
    }
}

/// What a shell would put in `$?`.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
