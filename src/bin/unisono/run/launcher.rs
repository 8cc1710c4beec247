//! The process that the user started. To the shell, it represents the whole job.

use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::job::Job;
use super::trace::TraceFile;
use crate::os::{Signal, descriptors, processes, signals};

/// Runs the job to its end, reports any failure on stderr, and returns the status to exit with.
///
/// Call this outside any async runtime. The process goes on catching signals afterwards.
pub fn launch(mut job: Job) -> Result<ExitCode> {
    job.check()?;
    let host = job.nodes.as_ref().map(|nodes| nodes.node_rank);
    let trace = job.trace.map(|path| TraceFile::begin(&path, host)).transpose()?;
    job.trace = trace.as_ref().map(|trace| trace.path.clone());
    let status = crate::block_on(run_supervisor(&job));
    trace.into_iter().for_each(TraceFile::finish);
    status
}

/// Starts a supervisor, hands it the job, and relays signals to it until it exits.
///
/// The link carries the job, preceded by its length, and then one byte for each signal.
async fn run_supervisor(job: &Job) -> Result<ExitCode> {
    let mut signals = signals::listen()?;
    // A shell that replaced itself with this process may have left it children, such as a `tee`.
    let unrelated_children = processes::children()?;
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
    processes::kill_descendants(&unrelated_children)?;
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
    let theirs = descriptors::inheritable(theirs)?;
    // This path holds even if a rebuild has just replaced the binary.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("unisono").arg("supervise").arg(theirs.as_raw_fd().to_string());
    processes::start_in_new_session(command.as_std_mut());
    Ok((command.spawn()?, ours))
}
