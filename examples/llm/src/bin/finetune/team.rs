//! Speaking and failing as one team.

use std::fmt::Display;
use std::io::{Write, stdout};

use anyhow::{Result, anyhow};
use unisono::Comm;

/// An error that all ranks have, and that rank 0 prints.
#[derive(Debug, thiserror::Error)]
#[error("see rank 0")]
pub struct Reported;

/// Fails on all ranks if `own` has on any. A rank that failed alone would look like a lost one, and
/// the others would go on into the same failure. If the team has failed, the error is the team's.
pub async fn fail_together<T>(comm: &mut Comm, own: Result<T>) -> Result<T> {
    let problems = comm.allgather_value(&own.as_ref().err().map(example_support::describe)).await?;
    match problems.into_iter().enumerate().find_map(|(rank, problem)| Some((rank, problem?))) {
        None => own,
        Some((0, problem)) => Err(print_once(comm, anyhow!(problem))),
        Some((rank, problem)) => Err(print_once(comm, anyhow!("on rank {rank}: {problem}"))),
    }
}

/// The first rank on which `is_so`, if there is one.
pub async fn first_rank(comm: &mut Comm, is_so: bool) -> Result<Option<usize>> {
    Ok(comm.allgather_value(&is_so).await?.into_iter().position(|it| it))
}

/// Keeps an error that every rank has on rank 0, and replaces it with [`Reported`] on the others.
pub fn print_once(comm: &Comm, error: anyhow::Error) -> anyhow::Error {
    if comm.rank() == 0 { error } else { Reported.into() }
}

pub fn say(comm: &Comm, line: impl Display) {
    say_on(comm, 0, line);
}

pub fn say_on(comm: &Comm, rank: usize, line: impl Display) {
    if comm.rank() == rank {
        // Training is worth finishing even if nobody reads this any more.
        let _ = writeln!(stdout(), "{line}");
    }
}
