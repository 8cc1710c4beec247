//! Checks on arguments: that all ranks have the same, and what to do when one rank's are invalid.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::WireError;
use crate::{AbortHandle, Comm, Error, Result};

/// Fails on every rank unless all have the same list of `terms`, with an error that shows the first
/// difference. Collective. The ranks compare digests, and send the lists only if those differ.
pub(super) async fn check_agreement(comm: &mut Comm, call: &str, terms: Vec<String>) -> Result<()> {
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

/// Gives every rank all ranks' values, or else the error of the lowest rank that has one. Collective.
pub(super) async fn share<T: Serialize + DeserializeOwned>(
    comm: &mut Comm,
    own: Result<T>,
) -> Result<Vec<T>> {
    let error = own.as_ref().err().cloned();
    let gathering = comm.allgather_value(&own.map_err(WireError::from));
    let all: Result<_> = gathering.await?.into_iter().map(|it| Ok(it?)).collect();
    // This rank's own copy of an error still has its source.
    all.map_err(|first| error.filter(|own| *own == first).unwrap_or(first))
}

/// Fails on every rank if `own` has on any. Collective.
pub(super) async fn fail_together<T>(comm: &mut Comm, own: Result<T>) -> Result<T> {
    let outcome = own.as_ref().map(drop).map_err(Error::clone);
    share(comm, outcome).await.and(own)
}

/// Runs `work`, and aborts the team if it fails, panics or is dropped, so that no peer waits for the
/// rest of it.
pub(super) async fn or_abort<T, E: Display>(
    team: AbortHandle,
    call: &str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    struct Guard(AbortHandle, Option<String>);

    impl Drop for Guard {
        fn drop(&mut self) {
            self.1.iter().for_each(|reason| self.0.abort(reason));
        }
    }
    let mut guard = Guard(team, Some(format!("{call} was dropped halfway")));
    let outcome = work.await;
    guard.1 = outcome.as_ref().err().map(|error| format!("{call} failed: {error}"));
    outcome
}

/// The error for an invalid argument of a call that is not collective.
pub(super) fn invalid(comm: &Comm, call: &str, problem: impl Display) -> Error {
    Error::invalid(comm.rank(), call, problem)
}

/// The error for an invalid argument of a collective, whose place in the order is given up.
pub(super) fn refuse(comm: &mut Comm, call: &str, problem: impl Display) -> Error {
    comm.withdraw();
    invalid(comm, call, problem)
}

/// The number of elements in a tensor. The limit is far above any memory, and low enough that no
/// sum of lengths in bytes overflows.
pub(super) fn count_elements(name: &str, shape: &[usize]) -> Result<usize, String> {
    let len = shape.iter().try_fold(1_usize, |len, &extent| len.checked_mul(extent));
    let len = len.filter(|&len| len < 1 << 48);
    len.ok_or_else(|| format!("no memory holds {name:?}, of shape {shape:?}. Check the shape"))
}
