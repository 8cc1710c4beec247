//! What the examples share: getting their ranks, reading text and arrays, and printing errors.

pub mod npy;
pub mod ranks;
pub mod supervisor;
pub mod text;
pub mod unfinished;

use std::path::PathBuf;

use futures::future::try_join_all;
use unisono::{Comm, Result};

/// Runs `rank` for each rank of this process. Under `unisono run` or another launcher the process
/// is one rank. Started by itself it is four ranks, which share one thread.
#[tokio::main(flavor = "current_thread")]
pub async fn run(rank: impl AsyncFn(Comm) -> Result<()>) -> Result<()> {
    match unisono::launcher() {
        Some(_) => rank(Comm::from_env().await?).await,
        None => try_join_all(Comm::local(4)?.into_iter().map(|comm| rank(comm))).await.map(drop),
    }
}

/// The error and its causes, on one line.
///
/// This is anyhow's `{:#}`, except that it stops at a `unisono::Error`, whose message already
/// includes the words of its source.
pub fn describe(error: &anyhow::Error) -> String {
    let own = error.chain().position(|cause| cause.is::<unisono::Error>());
    let causes = error.chain().take(own.map_or(usize::MAX, |index| index + 1));
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

/// Prints the error with a single write, so that ranks which share a terminal do not mix their lines.
pub fn print_error(error: &anyhow::Error) {
    let line = format!("{}: {}\n", program_name(), describe(error));
    eprint!("{line}");
}

fn program_name() -> String {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
