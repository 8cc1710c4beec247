//! Finding out that ranks differ, and saying how.

use std::fmt::Display;

use crate::{Comm, Error, Result};

/// Fails on every rank unless all have the same `terms`, and names the first that differs.
pub(super) async fn agree(comm: &mut Comm, call: &str, terms: Vec<String>) -> Result<()> {
    let digest: [u8; 32] = blake3::hash(format!("{terms:?}").as_bytes()).into();
    let (_, digests) = comm.allgather(vec![digest], vec![digest; comm.size()]).await?;
    let Some(other) = digests.iter().position(|it| *it != digests[0]) else { return Ok(()) };

    let first = comm.broadcast_value(Some(&terms), 0).await?;
    let second = comm.broadcast_value(Some(&terms), other).await?;
    let place = first.iter().zip(&second).take_while(|(first, second)| first == second).count();
    let describe = |terms: Vec<String>| match terms.get(place) {
        Some(term) => format!("{call} with {term}"),
        None => format!("{call} with nothing after {}", terms[place - 1]),
    };
    Err(comm.mismatch([0, other], [first, second].map(describe)))
}

pub(super) fn invalid(comm: &Comm, call: &str, problem: impl Display) -> Error {
    let (operation, problem) = (call.into(), problem.to_string());
    Error::InvalidArgument { rank: comm.rank(), operation, problem }
}

/// Takes the place of a collective that this rank cannot make. Ranks that do make it then get a
/// mismatch, and not the data of this rank's next call. If none does, the team goes on.
pub(super) fn withdraw(comm: &mut Comm) {
    comm.withdraw();
}

/// The error of a collective with a bad argument.
pub(super) fn refuse(comm: &mut Comm, call: &str, problem: impl Display) -> Error {
    withdraw(comm);
    invalid(comm, call, problem)
}
