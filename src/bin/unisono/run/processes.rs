//! Finding, signalling and ending the descendants of this process.

use std::collections::HashSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::process::{
    Pid, Signal, WaitOptions, getpgid, getpid, kill_process, kill_process_group,
    set_child_subreaper, waitpid,
};

/// Makes this process the parent of every descendant that loses its own, so that none can escape.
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

/// Whether the kernel has begun to take a process apart.
pub fn is_exiting(pid: Pid) -> bool {
    const FLAGS: usize = 9;
    stat_field(pid, FLAGS).is_some_and(|flags| flags & libc::PF_EXITING as u64 != 0)
}

/// A field of `/proc/PID/stat`, numbered as in proc(5). The second, a name, may hold any byte.
fn stat_field(pid: Pid, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(number - 3)?.parse().ok()
}

/// Sends signals to the process group of each child, once a group.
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
/// Returns how each ended.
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
