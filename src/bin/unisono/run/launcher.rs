//! The process that the user started. To the shell, it represents the whole job.

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use tokio::process::{Child, Command};

use super::job::Job;
use super::link::{Link, Order, Report};
use super::trace::TraceFile;
use crate::os::{Pid, Signal, descriptors, processes, signals};

/// Runs the job to its end, reports any failure on stderr, and returns the status to exit with.
///
/// Call this outside any async runtime. The process goes on catching signals afterwards.
pub fn launch(mut job: Job) -> Result<ExitCode> {
    job.check()?;
    let trace = TraceFile::begin_for(&mut job)?;
    let status = run_supervisor(Order::Run(job.into()));
    trace.into_iter().for_each(TraceFile::finish);
    status
}

/// Starts a supervisor, hands it its `work`, and relays signals to it until it exits.
pub(super) fn run_supervisor(work: Order) -> Result<ExitCode> {
    crate::block_on(async {
        let mut signals = signals::listen()?;
        // The kernel keeps a background job from reading the terminal, but not a process of another
        // session. Rank 0 would take what is typed for the shell.
        let mut supervisor = SupervisorProcess::start(&work, |command| {
            command.stdin(if descriptors::is_in_background() {
                Stdio::null()
            } else {
                Stdio::inherit()
            })
        })?;
        let status = loop {
            tokio::select! {
                status = supervisor.child.wait() => break status?,
                Some(signal) = signals.next() => {
                    supervisor.link.send(&Order::Signal(signal.as_raw()));
                    if signal == Signal::TSTP {
                        signals::suspend();
                        supervisor.link.send(&Order::Signal(Signal::CONT.as_raw()));
                    }
                }
            }
        };
        Ok(supervisor.clean_up(status)?.into())
    })
}

/// A supervisor, as its parent sees it.
pub(super) struct SupervisorProcess {
    pub child: Child,
    pub link: Link<Order, Report>,
    /// A shell that replaced itself with this process may have left it children, such as a `tee`.
    unrelated_children: Vec<Pid>,
}

impl SupervisorProcess {
    pub fn start(work: &Order, adjust: fn(&mut Command) -> &mut Command) -> Result<Self> {
        let unrelated_children = processes::children()?;
        processes::adopt_orphans()?;
        let (ours, theirs) = UnixStream::pair()?;
        let theirs = descriptors::inheritable(theirs)?;
        let mut command = own_command("supervise");
        command.arg(theirs.as_raw_fd().to_string());
        if let Order::Run(job) = work {
            command.envs(job.variables.iter().cloned());
        }
        processes::start_in_new_session(command.as_std_mut());
        let child = adjust(&mut command).spawn().context("cannot start the supervisor")?;
        drop(theirs);
        let link = Link::new(ours)?;
        link.send(work);
        Ok(SupervisorProcess { child, link, unrelated_children })
    }

    /// Kills whatever the supervisor, which has exited with `status`, has left. Returns the job's status.
    pub fn clean_up(&self, status: ExitStatus) -> Result<u8> {
        processes::kill_descendants(&self.unrelated_children)?;
        if let Some(signal) = status.signal() {
            bail!("the job ended because its supervisor was killed by {}", signals::name(signal));
        }
        Ok(processes::shell_status(status))
    }
}

/// This program with a subcommand. The path holds even if a rebuild has just replaced the binary.
pub(super) fn own_command(subcommand: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("unisono").arg(subcommand);
    command
}
