//! A key-value store over the job's own connections, for a job that has no store of PyTorch's.

use std::collections::HashMap;
use std::future::ready;

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use unisono::Job;
use unisono::service::Rpc;

use crate::failure::exception;
use crate::waiting::block_on;

type Value = Option<Vec<u8>>;

/// Python builds the other operations of a store from these.
#[derive(Serialize, Deserialize)]
enum Query {
    Get(String),
    /// Sets a value, or with `None` removes it.
    Swap(String, Value),
    /// As `Swap`, if the key has the first value.
    CompareAndSwap(String, Value, Value),
    Count,
}

/// Each operation returns the value that its key had before.
#[pyclass(frozen, module = "unisono._native")]
pub struct Store(Rpc<Query, (Value, usize)>);

impl Store {
    pub fn open(job: &Job) -> PyResult<Store> {
        let (rpc, mut values) = (job.rpc("torch.distributed.Store"), HashMap::new());
        if job.rank() == 0 {
            let server = rpc.clone();
            // The thread ends when this rank has left its last team.
            std::thread::Builder::new().name("unisono-store".into()).spawn(move || {
                let answer = |_, query| ready((apply(&mut values, query), values.len()));
                futures::executor::block_on(server.serve(answer));
            })?;
        }
        Ok(Store(rpc))
    }

    fn ask(&self, py: Python, query: Query) -> PyResult<(Value, usize)> {
        block_on(py, self.0.call(0, &query))?.map_err(exception)
    }
}

fn apply(values: &mut HashMap<String, Vec<u8>>, query: Query) -> Value {
    match query {
        Query::Get(key) => values.get(&key).cloned(),
        Query::Swap(key, Some(value)) => values.insert(key, value),
        Query::Swap(key, None) => values.remove(&key),
        Query::CompareAndSwap(key, expected, value) if values.get(&key) == expected.as_ref() => {
            apply(values, Query::Swap(key, value))
        }
        Query::CompareAndSwap(key, ..) => apply(values, Query::Get(key)),
        Query::Count => None,
    }
}

#[pymethods]
impl Store {
    fn get(&self, py: Python, key: String) -> PyResult<Value> {
        Ok(self.ask(py, Query::Get(key))?.0)
    }

    fn swap(&self, py: Python, key: String, value: Value) -> PyResult<Value> {
        Ok(self.ask(py, Query::Swap(key, value))?.0)
    }

    fn compare_and_swap(
        &self,
        py: Python,
        key: String,
        expected: Value,
        value: Value,
    ) -> PyResult<Value> {
        Ok(self.ask(py, Query::CompareAndSwap(key, expected, value))?.0)
    }

    fn count(&self, py: Python) -> PyResult<usize> {
        Ok(self.ask(py, Query::Count)?.1)
    }
}
