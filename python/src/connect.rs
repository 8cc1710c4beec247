//! The ways in which a team forms.

use std::future::ready;
use std::hash::BuildHasher;
use std::time::Duration;

use pyo3::prelude::*;
use rustc_hash::FxBuildHasher;
use unisono::{Comm, Config, Op};

use crate::failure::{Failure, exception};
use crate::issue::Issuer;
use crate::team::Team;
use crate::waiting::block_on;

/// Joins the job that a launcher has started, at its own rendezvous. `place` is a rank and a size
/// that the program gives, which count if no launcher gives any.
#[pyfunction]
pub fn connect(py: Python, place: Option<(usize, usize)>, timeout: Duration) -> PyResult<Team> {
    let mut config = config(timeout)?;
    config.start_timeout.get_or_insert(timeout);
    (config.rank, config.size) = place.filter(|_| unisono::launcher().is_none()).unzip();
    let comm = block_on(py, Comm::connect(config))?.map_err(exception)?;
    Ok(Team::new(comm, timeout, String::new()))
}

/// Forms a team through `allgather`, which takes this rank's bytes and returns all ranks'. Those say
/// where each rank listens, and hold no secret. `job` is the name to use if the settings give none.
#[pyfunction]
pub fn connect_through(
    py: Python,
    place: (usize, usize),
    job: String,
    allgather: Py<PyAny>,
    timeout: Duration,
    note: String,
) -> PyResult<Team> {
    let (mut config, mut raised) = (config(timeout)?, None);
    config.job.get_or_insert(job);
    let exchange = |own: Vec<u8>| {
        let all = Python::attach(|py| allgather.call1(py, (own,))?.extract::<Vec<Vec<u8>>>(py));
        ready(all.map_err(|error| raised = Some(error)).map_err(|()| "it raised an exception"))
    };
    let connected = block_on(py, Comm::connect_through(config, place.0, place.1, exchange))?;
    let comm = connected.map_err(|error| raised.unwrap_or_else(|| exception(error)))?;
    Ok(Team::new(comm, timeout, note))
}

fn config(timeout: Duration) -> PyResult<Config> {
    let mut config = Config::from_env().map_err(exception)?;
    config.deadline = timeout;
    Ok(config)
}

/// Forms a team of `ranks`, whom alone PyTorch asks. Each tells the first of them that it is ready,
/// and that one answers with the team's key when all are.
pub fn subteam(
    py: Python,
    parent: &Issuer,
    ranks: &[usize],
    name: &str,
    timeout: Duration,
) -> PyResult<Comm> {
    fn finish<T: Send>(py: Python, parent: &Issuer, op: Op<T>, timeout: Duration) -> PyResult<T> {
        let outcome = block_on(py, op.deadline(timeout))?;
        outcome.map_err(|error| parent.health.report(parent.health.record(error)))
    }
    let (tag, label) = (FxBuildHasher.hash_one(name) | 1 << 63, crate::caller::label(py)?);
    let prepared = parent.with_comm(py, |comm| {
        comm.attribute_to(label);
        comm.prepare_subteam(ranks)
    });
    let (prepared, first, others) = (prepared?.map_err(exception)?, ranks[0], &ranks[1..]);
    let key = if parent.place.rank == first {
        for &rank in others {
            let ready = parent.with_comm(py, |comm| comm.recv_value(rank, tag))?;
            let (listed, line): (Vec<usize>, String) = finish(py, parent, ready, timeout)?;
            if listed != ranks {
                let message = format!(
                    "ranks disagree: rank {first} made a group of {ranks:?} at {label}, \
                     but rank {rank} one of {listed:?} at {line}"
                );
                parent.abort.abort(&message);
                let failure = parent.health.record(Failure::mismatch([first, rank], message));
                return Err(parent.health.report(failure));
            }
        }
        let key = getrandom::u64().map_err(Failure::other)?;
        for &rank in others {
            finish(
                py,
                parent,
                parent.with_comm(py, |it| it.send_value(&key, rank, tag))?,
                timeout,
            )?;
        }
        key
    } else {
        let ready = (ranks.to_vec(), label.to_owned());
        finish(py, parent, parent.with_comm(py, |it| it.send_value(&ready, first, tag))?, timeout)?;
        finish(py, parent, parent.with_comm(py, |it| it.recv_value(first, tag))?, timeout)?
    };
    prepared.form(key).map_err(exception)
}

/// What `unisono status` prints: the state of this user's jobs on this machine, or of one of them.
#[pyfunction]
#[pyo3(signature = (job = None))]
pub fn status(py: Python, job: Option<&str>) -> PyResult<String> {
    let jobs = block_on(py, unisono::status(job))?.map_err(exception)?;
    Ok(jobs.iter().map(ToString::to_string).collect())
}
