//! `unisono status`: shows what the running ranks of this user on this host are doing.

use std::process::ExitCode;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub struct Options {
    /// Show only the job with this name, its UNISONO_JOB
    job: Option<String>,
}

impl Options {
    pub fn run(&self) -> Result<ExitCode> {
        let jobs = futures::executor::block_on(unisono::status(self.job.as_deref()))?;
        let text = match (&jobs[..], &self.job) {
            ([], Some(job)) => {
                bail!("job {job:?} has no rank on this host. Leave it out to list all")
            }
            ([], None) => "no job of this user is running on this host\n".into(),
            _ => Vec::from_iter(jobs.iter().map(ToString::to_string)).join("\n"),
        };
        crate::print(&text)?;
        Ok(ExitCode::SUCCESS)
    }
}
