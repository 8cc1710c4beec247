//! The process that the user started. It stands in for the job towards the shell.

use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use rustix::process::{Signal, setsid};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::{Job, processes, signals};

/// Hands the job to a supervisor and relays signals to it until it exits.
///
/// The link carries the job, preceded by its length, and then a byte for each signal.
pub async fn launch(job: &Job) -> Result<ExitCode> {
    let mut signals = signals::listen()?;
    // A shell that replaced itself with this process may have left it children, such as a `tee`.
    let strangers = processes::children()?;
    processes::adopt_orphans()?;
    let (mut supervisor, mut link) = start_supervisor().context("cannot start the supervisor")?;

    let job = postcard::to_stdvec(job)?;
    send(&mut link, &[&(job.len() as u64).to_be_bytes(), &job[..]].concat()).await;
    let status = loop {
        tokio::select! {
            status = supervisor.wait() => break status?,
            Some(signal) = signals.next() => {
                send(&mut link, &[signal.as_raw() as u8]).await;
                if signal == Signal::TSTP {
                    signals::suspend();
                    send(&mut link, &[Signal::CONT.as_raw() as u8]).await;
                }
            }
        }
    };
    processes::kill_descendants(&strangers)?;
    if let Some(signal) = status.signal() {
        bail!("the job ended because its supervisor was killed by {}", signals::name(signal));
    }
    Ok(processes::shell_status(status).into())
}

/// Writing fails only once the supervisor has gone, and then its status says why.
async fn send(link: &mut UnixStream, bytes: &[u8]) {
    let _ = link.write_all(bytes).await;
}

fn start_supervisor() -> Result<(Child, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    // Unlike the original, a duplicate stays open across exec.
    let theirs = rustix::io::dup(theirs)?;
    // This path holds even if a rebuild has just replaced the binary.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("unisono").arg("supervise").arg(theirs.as_raw_fd().to_string());
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) };
    Ok((command.spawn()?, ours))
}
