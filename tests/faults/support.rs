//! Ways to make a rank fail, and checks on the errors that the others get.

use std::net::TcpStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process};
use unisono::{Comm, Error, Reduce, Result};

use common::process::{eventually, internet_sockets};
use common::{self, ALL_LAYOUTS, Ending, Jobs};

/// A timeout that is short enough to wait for, but does not take a busy machine for a frozen one.
pub const SILENCE: &str = "UNISONO_TIMEOUT=4s";
/// Shared memory, UCX, and several hosts over TCP, with the settings under which survivors go on.
pub const LAYOUTS: [&str; 3] = [ALL_LAYOUTS[0], "UNISONO_TRANSPORT=ucx", ALL_LAYOUTS[2]];
pub const AMPLE: Duration = Duration::from_secs(60);

/// A job in each of the layouts.
pub fn job(size: usize) -> Jobs {
    job_with(size, "")
}

pub fn job_with(size: usize, settings: &str) -> Jobs {
    common::jobs([size]).variants(LAYOUTS.map(|layout| format!("{layout} {settings}")))
}

pub trait WithVictims {
    /// Runs `body` on every rank. Exactly `victims` are killed, and the others succeed.
    fn run_losing(self, victims: &[usize], body: impl AsyncFnOnce(Comm));
}

impl WithVictims for Jobs {
    fn run_losing(self, victims: &[usize], body: impl AsyncFnOnce(Comm)) {
        self.run_and_check(common::on_tokio(body), |endings| assert_lost(endings, victims));
    }
}

pub fn assert_lost(endings: &[Ending], victims: &[usize]) {
    for (rank, Ending { status, .. }) in endings.iter().enumerate() {
        match victims.contains(&rank) {
            true => assert_eq!(status.signal(), Some(libc::SIGKILL), "rank {rank}"),
            false => assert!(status.success(), "rank {rank}: {status}"),
        }
    }
}

pub fn die() -> ! {
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("the signal is fatal");
}

/// Kills this process from another thread, wherever it then is.
pub fn die_after(delay: Duration) {
    std::thread::spawn(move || {
        std::thread::sleep(delay);
        die()
    });
}

/// Returns once another process has sent SIGCONT.
pub fn freeze() {
    // SAFETY: raising a signal has no preconditions. Unlike `kill`, it stops this thread at once.
    unsafe { libc::raise(libc::SIGSTOP) };
}

pub fn is_frozen(pid: Pid) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid()));
    status.is_ok_and(|status| status.contains("State:\tT"))
}

pub fn signal_when_frozen(pid: Pid, signal: Signal) {
    eventually("the rank is frozen", || is_frozen(pid));
    kill_process(pid, signal).unwrap();
}

/// Every rank's process. On return, all ranks have this list, so any of them may fail at once.
pub async fn pids(comm: &mut Comm) -> Vec<Pid> {
    let pids = comm.allgather_value(&getpid().as_raw_pid()).await.unwrap();
    // The barrier itself may meet the failure, which then stays for the next call.
    let _ = comm.barrier().await;
    pids.into_iter().map(|pid| Pid::from_raw(pid).unwrap()).collect()
}

/// An allreduce of `len` elements, which must be right if it succeeds.
pub async fn add_up(comm: &mut Comm, len: usize) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let sums = comm.allreduce(vec![rank + len; len], Reduce::Sum).await?;
    assert!(sums == vec![size * len + size * (size - 1) / 2; len], "wrong sums of length {len}");
    Ok(())
}

/// Adds up vectors of all magnitudes until that fails.
pub async fn work_until_failure(comm: &mut Comm) -> Error {
    for len in [1, 300, 100_000].into_iter().cycle() {
        if let Err(error) = add_up(comm, len).await {
            return error;
        }
    }
    unreachable!("a cycle has no end");
}

#[track_caller]
pub fn assert_peer_lost(error: &Error, victim: usize) {
    assert!(matches!(error, Error::PeerLost { rank, .. } if *rank == victim), "{error}");
}

pub fn old_ranks(comm: &Comm) -> &[usize] {
    &comm.succession().unwrap().old_ranks
}

/// Starts this test again as a process that asks to join this job.
pub fn start_joiner(settings: &[(&str, &str)]) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(std::env::args_os().skip(1))
        .env("UNISONO_JOIN", "1")
        .env("UNISONO_DEADLINE", "1m");
    command.envs(settings.iter().copied()).spawn().unwrap()
}

pub fn is_joiner() -> bool {
    std::env::var_os("UNISONO_JOIN").is_some()
}

/// The rank that this process was started as.
pub fn launch_rank() -> usize {
    std::env::var("RANK").unwrap().parse().unwrap()
}

/// An address on loopback that was free a moment ago. Its host part is random, so that no other
/// test takes it meanwhile.
pub fn free_address() -> String {
    let host =
        std::net::Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
    std::net::TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}

/// The settings for a rendezvous over TCP.
pub fn over_tcp() -> String {
    format!("UNISONO_RENDEZVOUS={} UNISONO_SECRET=open-sesame", free_address())
}

/// This process's established TCP connections. Control channels within a machine are Unix sockets.
pub fn streams() -> Vec<TcpStream> {
    let sockets = internet_sockets().into_iter().map(|(socket, _)| TcpStream::from(socket));
    sockets.filter(|it| it.peer_addr().is_ok()).collect()
}

/// One of the sizes in this process's status file, in bytes.
pub fn memory(name: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// The path of a symbolic link through which ranks signal each other without the library.
fn marker(name: &str) -> PathBuf {
    let job = std::env::var("UNISONO_JOB").unwrap();
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{job}-{name}"))
}

pub fn publish_pid(comm: &Comm) {
    let pid = std::process::id().to_string();
    std::os::unix::fs::symlink(pid, marker(&comm.rank().to_string())).unwrap();
}

/// Waits until `rank` has published its pid.
pub fn pid_of(rank: usize) -> Pid {
    let read = || std::fs::read_link(marker(&rank.to_string()));
    eventually("the rank has published its pid", || read().is_ok());
    Pid::from_raw(read().unwrap().to_str().unwrap().parse().unwrap()).unwrap()
}

pub fn await_end(rank: usize) {
    let output = format!("/proc/{}/fd/1", pid_of(rank).as_raw_pid());
    eventually("the rank has ended", || !std::fs::exists(&output).unwrap_or(false));
}
