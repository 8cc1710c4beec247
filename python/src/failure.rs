//! Errors on their way to becoming the exceptions of `_errors.py`.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use unisono::Error;

const INVALID: &str = "InvalidArgumentError";

/// An exception that a thread can make and keep without the GIL.
#[derive(Clone)]
pub struct Failure {
    class: &'static str,
    message: String,
    ranks: Vec<usize>,
}

impl Failure {
    pub fn other(message: impl Display) -> Failure {
        Failure { class: "Error", message: message.to_string(), ranks: Vec::new() }
    }

    pub fn mismatch(ranks: [usize; 2], message: String) -> Failure {
        Failure { class: "MismatchError", message, ranks: ranks.into() }
    }

    /// Whether the call was refused, which leaves the team usable.
    pub fn is_refusal(&self) -> bool {
        self.class == INVALID
    }
}

/// The exception for an argument that makes no sense.
pub fn invalid(message: impl Display) -> PyErr {
    Failure { class: INVALID, ..Failure::other(message) }.into()
}

impl From<Error> for Failure {
    fn from(mut error: Error) -> Failure {
        let (class, ranks) = match &mut error {
            Error::PeerLost { job_rank, .. } => ("PeerLostError", vec![*job_rank]),
            Error::Mismatch { job_ranks, .. } => ("MismatchError", job_ranks.to_vec()),
            Error::Aborted { job_rank, .. } => ("AbortedError", vec![*job_rank]),
            Error::Timeout { job_ranks, setting, .. } => {
                // PyTorch's timeouts take the place of every limit but that on silence.
                if setting != "UNISONO_TIMEOUT" {
                    *setting = "the timeout of the process group or of the call".into();
                }
                ("TimeoutError", job_ranks.to_vec())
            }
            Error::InvalidArgument { .. } => (INVALID, Vec::new()),
            _ => ("Error", Vec::new()),
        };
        Failure { class, message: error.to_string(), ranks }
    }
}

impl From<Failure> for PyErr {
    fn from(Failure { class, message, ranks }: Failure) -> PyErr {
        Python::attach(|py| {
            let errors = py.import("unisono._errors");
            let exception = errors.and_then(|it| it.getattr(class)?.call1((message, ranks)));
            exception.map_or_else(|error| error, PyErr::from_value)
        })
    }
}

pub fn exception(error: Error) -> PyErr {
    Failure::from(error).into()
}

/// Whether a team has failed, and whether Python knows.
pub struct Health {
    /// What follows each message, if the library counts the team's ranks otherwise than PyTorch does.
    pub note: String,
    failure: OnceLock<Failure>,
    is_reported: AtomicBool,
}

impl Health {
    pub fn new(note: String) -> Health {
        Health { note, failure: OnceLock::new(), is_reported: false.into() }
    }

    /// Notes the error of one of the team's operations.
    pub fn record(&self, error: impl Into<Failure>) -> Failure {
        let mut failure = error.into();
        failure.message += &self.note;
        if !failure.is_refusal() {
            self.failure.get_or_init(|| failure.clone());
        }
        failure
    }

    /// The exception to raise for `failure`.
    pub fn report(&self, failure: Failure) -> PyErr {
        self.is_reported.fetch_or(!failure.is_refusal() && self.failure.get().is_some(), Relaxed);
        failure.into()
    }

    /// Raises the team's failure, if it has had one.
    pub fn check(&self) -> PyResult<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(self.report(failure.clone())))
    }

    pub fn has_unreported_failure(&self) -> bool {
        self.failure.get().is_some() && !self.is_reported.load(Relaxed)
    }

    /// As [`check`](Self::check), unless the failure has been raised before.
    pub fn check_unreported(&self) -> PyResult<()> {
        if self.has_unreported_failure() { self.check() } else { Ok(()) }
    }
}
