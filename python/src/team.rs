//! [`Team`]: what stands behind one process group, with a method for each of the group's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::prelude::*;
use unisono::Comm;

use crate::arguments::{Arguments, Options};
use crate::failure::{Health, exception, invalid};
use crate::handle::Handle;
use crate::issue::{Issuer, Plans};
use crate::memory::{Block, Pool};
use crate::plan::{Kind, Place, Plan};
use crate::store::Store;
use crate::tensor::Tensor;

#[pyclass(frozen, module = "unisono._native")]
pub struct Team {
    pub issuer: Issuer,
    pool: Arc<Pool>,
}

/// A tensor, or tensors in lists.
type Given<'a, 'py> = &'a Bound<'py, PyAny>;
/// `None` if the call was synchronous.
type Started = PyResult<Option<Handle>>;

impl Team {
    /// `note` follows the message of each of the team's failures.
    pub fn new(comm: Comm, timeout: Duration, note: String) -> Team {
        Team { issuer: Issuer::new(comm, timeout, Health::new(note)), pool: Arc::default() }
    }

    fn one<'py, const N: usize>(
        &self,
        py: Python<'py>,
        given: Arguments<'py>,
        plan: impl FnOnce(Place, &[Bound<'py, PyAny>; N], &Options<'py>) -> PyResult<Plan<'py>>,
    ) -> Started {
        self.several(py, given, |place, data, options| Ok([plan(place, data, options)?].into()))
    }

    fn several<'py, const N: usize>(
        &self,
        py: Python<'py>,
        Arguments { data, options }: Arguments<'py>,
        plans: impl FnOnce(Place, &[Bound<'py, PyAny>; N], &Options<'py>) -> PyResult<Plans<'py>>,
    ) -> Started {
        let miscounted = |_| invalid(format!("it takes {N} tensors or lists, not {}", data.len()));
        self.issuer.collective(py, &options, || {
            plans(self.issuer.place, data[..].try_into().map_err(miscounted)?, &options)
        })
    }

    fn message(&self, kind: Kind, tensors: Given) -> PyResult<Handle> {
        self.issuer.message(tensors.py(), Plan::message(kind, Tensor::read_one(tensors)?))
    }
}

/// The outputs and the inputs of a coalesced call, in pairs. One tensor each makes one pair.
fn pairs<'py>(
    outputs: Given<'_, 'py>,
    inputs: Given<'_, 'py>,
) -> PyResult<impl Iterator<Item = (Tensor<'py>, Tensor<'py>)>> {
    let (outputs, inputs) = (Tensor::read_all(outputs)?, Tensor::read_all(inputs)?);
    if outputs.len() != inputs.len() {
        return Err(invalid(format!(
            "it has {} outputs for {} inputs",
            outputs.len(),
            inputs.len()
        )));
    }
    Ok(outputs.into_iter().zip(inputs))
}

fn peer(rank: i64) -> PyResult<usize> {
    rank.try_into().map_err(|_| invalid(format!("{rank} is not a rank")))
}

/// PyTorch's tags have 32 bits. The binding's own messages have tags beyond those.
fn widen(tag: i32) -> u64 {
    tag.cast_unsigned().into()
}

#[pymethods]
impl Team {
    fn barrier<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |_, [], _| Ok(Plan::barrier()))
    }

    fn broadcast<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [tensor], options| {
            Ok(place.broadcast(Tensor::read_one(tensor)?, options.root()?))
        })
    }

    fn reduce<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [tensor], options| {
            place.reduce(Tensor::read_one(tensor)?, options)
        })
    }

    fn allreduce<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |_, [tensor], options| {
            Plan::allreduce(Tensor::read_one(tensor)?, options)
        })
    }

    fn allreduce_coalesced<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.several(py, given, |_, [tensors], options| {
            Tensor::read_all(tensors)?.into_iter().map(|it| Plan::allreduce(it, options)).collect()
        })
    }

    fn allgather<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [outputs, input], _| {
            place.allgather(Tensor::read_all(outputs)?, Tensor::read_one(input)?)
        })
    }

    /// The outputs are a list for each rank, with a tensor for each input.
    fn allgather_coalesced<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.several(py, given, |place, [outputs, inputs], _| {
            let (inputs, lists) = (Tensor::read_all(inputs)?, outputs.try_iter()?);
            let lists = lists.map(|it| Tensor::read_all(&it?)).collect::<PyResult<Vec<_>>>()?;
            if let Some(list) = lists.iter().find(|it| it.len() != inputs.len()) {
                let (outputs, inputs) = (list.len(), inputs.len());
                return Err(invalid(format!("a list has {outputs} outputs for {inputs} inputs")));
            }
            let column = |index: usize| lists.iter().map(|list| list[index].clone()).collect();
            inputs
                .into_iter()
                .enumerate()
                .map(|(index, it)| place.allgather(column(index), it))
                .collect()
        })
    }

    /// For one pair of tensors, or coalesced.
    fn allgather_single<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.several(py, given, |_, [outputs, inputs], _| {
            pairs(outputs, inputs)?
                .map(|(output, input)| Plan::allgather_single(output, input))
                .collect()
        })
    }

    fn reduce_scatter<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [output, inputs], options| {
            place.reduce_scatter(Tensor::read_one(output)?, Tensor::read_all(inputs)?, options)
        })
    }

    /// For one pair of tensors, or coalesced.
    fn reduce_scatter_single<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.several(py, given, |_, [outputs, inputs], options| {
            let plan = |(output, input)| Plan::reduce_scatter_single(output, input, options);
            pairs(outputs, inputs)?.map(plan).collect()
        })
    }

    fn gather<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [outputs, input], options| {
            place.gather(Tensor::read_all(outputs)?, Tensor::read_one(input)?, options.root()?)
        })
    }

    fn scatter<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [output, inputs], options| {
            place.scatter(Tensor::read_one(output)?, Tensor::read_all(inputs)?, options.root()?)
        })
    }

    fn alltoall<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [outputs, inputs], _| {
            place.alltoall(Tensor::read_all(outputs)?, Tensor::read_all(inputs)?)
        })
    }

    fn alltoall_single<'py>(&self, py: Python<'py>, given: Arguments<'py>) -> Started {
        self.one(py, given, |place, [output, input, output_rows, input_rows], _| {
            let (output, input) = (Tensor::read_one(output)?, Tensor::read_one(input)?);
            let [output_rows, input_rows] =
                [output_rows, input_rows].map(|it| it.extract::<Vec<i64>>());
            place.alltoall_single((output, &output_rows?), (input, &input_rows?))
        })
    }

    fn send(&self, tensors: Given, to: i64, tag: i32) -> PyResult<Handle> {
        self.message(Kind::Send { to: peer(to)?, tag: widen(tag) }, tensors)
    }

    fn recv(&self, tensors: Given, sender: i64, tag: i32) -> PyResult<Handle> {
        self.message(Kind::Recv { from: Some(peer(sender)?), tag: widen(tag) }, tensors)
    }

    fn recv_any(&self, tensors: Given, tag: i32) -> PyResult<Handle> {
        self.message(Kind::Recv { from: None, tag: widen(tag) }, tensors)
    }

    /// A team of the listed ranks, which only they make. `name` tells it from the others being made.
    fn subteam(
        &self,
        py: Python,
        ranks: Vec<usize>,
        name: &str,
        timeout: Duration,
    ) -> PyResult<Team> {
        let comm = crate::connect::subteam(py, &self.issuer, &ranks, name, timeout)?;
        Ok(Team::new(comm, timeout, self.issuer.health.note.clone()))
    }

    /// Memory that the ranks of this host read with no copy. It is zeroed unless it `is_pooled`.
    fn allocate(&self, py: Python, len: usize, is_pooled: bool) -> PyResult<Block> {
        let kept = self.issuer.with_comm(py, |_| is_pooled.then(|| self.pool.take(len))?)?;
        let fresh =
            || self.issuer.with_comm(py, |comm| py.detach(|| comm.alloc(len)))?.map_err(exception);
        Ok(Block::new(kept.map_or_else(fresh, Ok)?, is_pooled.then_some(&self.pool)))
    }

    /// The job's key-value store, which rank 0 serves from this call on.
    fn store(&self, py: Python) -> PyResult<Store> {
        Store::open(&self.issuer.with_comm(py, |comm| comm.job())?)
    }

    fn abort(&self, reason: &str) {
        self.issuer.abort.abort(reason);
    }

    fn close(&self, py: Python, is_failing: bool) -> PyResult<()> {
        self.pool.close();
        self.issuer.close(py, is_failing)
    }

    #[getter]
    fn rank(&self) -> usize {
        self.issuer.place.rank
    }

    #[getter]
    fn size(&self) -> usize {
        self.issuer.place.size
    }

    #[getter]
    fn collectives(&self) -> u64 {
        self.issuer.collectives.load(Relaxed)
    }

    #[getter]
    fn timeout(&self) -> Duration {
        self.issuer.timeout()
    }

    fn set_timeout(&self, timeout: Duration) {
        self.issuer.set_timeout(timeout);
    }
}
