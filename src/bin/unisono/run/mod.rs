//! `unisono run`: starts the ranks of a job, and supervises them until the job ends.
//!
//! ```text
//! launcher            in the shell's process group; relays signals over a socket, the link
//! └─ supervisor       in a session of its own; passes output on, ends the job
//!    └─ rank ...      each in a process group of its own
//! ```
//!
//! There are two processes so that either can clean up when the other is killed. The separate
//! session keeps the terminal's signals from reaching a rank twice, and lets rank 0 read the
//! terminal without being its foreground process.
//!
//! With `--hosts`, the second process starts such a pair on each host, over [`ssh`].

mod ending;
mod exits;
mod hints;
mod hosts;
mod job;
mod launcher;
mod link;
mod options;
mod output;
mod spawner;
mod ssh;
mod supervisor;
mod trace;

use std::os::fd::RawFd;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

pub use self::job::Job;
pub use self::launcher::launch;
use self::link::{Link, Order};
pub use self::options::Options;
pub use self::ssh::serve_as_agent;
use crate::os::{descriptors, processes, signals};

/// Runs the job that the launcher sends over `link`, which is the number of an inherited socket.
pub fn supervise(link: RawFd) -> Result<ExitCode> {
    // SAFETY: this process has opened nothing yet, so nothing owns a descriptor.
    let link = unsafe { descriptors::inherit(link) }?;
    let link = link.context("`supervise` is internal; use `unisono run`")?;
    crate::block_on(async {
        // Only the signals that come over the link count. A signal that is sent to both processes
        // would otherwise reach the ranks twice.
        let _ignored = signals::listen()?;
        let mut link = Link::new(link.into())?;
        processes::adopt_orphans()?;
        let status = match link.receive().await {
            Some(Order::Run(job)) => supervisor::supervise(*job, link).await?,
            Some(Order::RunOnHosts(job, hosts)) => ssh::coordinate(*job, hosts, link).await?,
            _ => bail!("the launcher sent no job"),
        };
        Ok(status.into())
    })
}

/// For the fuzzer: reads `bytes` as a list of hosts, and as what comes through an ssh session.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    let list = hosts::parse(&String::from_utf8_lossy(bytes), None).unwrap_or_default();
    assert!(list.iter().all(|host| host.ranks > 0 && !host.destination.starts_with('-')));
    _ = crate::block_on(async { Ok(ssh::read_session(bytes).await) });
}
