//! Python's handle on a call.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;

use crate::call::Call;
use crate::pending::EarlierCalls;

#[pyclass(frozen, module = "unisono._native")]
pub struct Handle {
    pub call: Arc<Call>,
    /// The group's timeout, if the call is a message. As with Gloo it counts from the wait, because a
    /// receive may be posted long before its message is due.
    pub message_timeout: Option<Duration>,
    #[pyo3(get)]
    pub outputs: Vec<Py<PyAny>>,
    /// The `StreamScope` in which a collective on a GPU was enqueued.
    #[pyo3(get)]
    pub scope: Option<Py<PyAny>>,
    /// Only for a barrier.
    pub earlier: Option<EarlierCalls>,
}

#[pymethods]
impl Handle {
    /// Blocks until the call has ended, and raises its error.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python, timeout: Option<Duration>) -> PyResult<()> {
        self.call.wait(py, timeout.or(self.message_timeout))?;
        self.earlier.iter().try_for_each(|it| it.deliver(py))
    }

    /// Works on the call for a moment. Returns whether `wait` would now return at once.
    fn poll(&self, py: Python) -> PyResult<bool> {
        let has_ended = self.call.advance(py)?;
        if has_ended && self.call.has_succeeded(py)? {
            self.earlier.iter().try_for_each(|it| it.deliver(py))?;
        }
        Ok(has_ended)
    }

    /// Whether the call is known to have ended. Unlike `poll`, this takes no time.
    fn has_ended(&self) -> bool {
        self.call.has_ended()
    }

    /// Says that the user's stream now waits for the call, and raises what is known of a failure.
    fn release(&self, py: Python) -> PyResult<()> {
        self.call.release(py)
    }

    #[getter]
    fn is_message(&self) -> bool {
        self.message_timeout.is_some()
    }

    #[getter]
    fn source(&self, py: Python) -> PyResult<Option<usize>> {
        self.call.source(py)
    }
}
