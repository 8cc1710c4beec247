//! The cause of a local failure, on its way to becoming the `source()` of an error.

use std::collections::TryReserveError;
use std::error::Error as StdError;
use std::fmt::{self, Display};
use std::io;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// The value that caused an [`Error`](crate::Error) on this rank. `source()` returns the value
/// itself, and not this wrapper, so that users can downcast it.
#[derive(Clone, Debug)]
pub struct Source(Arc<dyn StdError + Send + Sync>);

impl Deref for Source {
    type Target = dyn StdError + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

// Users may hold an `Error` across `catch_unwind`. A source is never changed once it is made.
impl UnwindSafe for Source {}
impl RefUnwindSafe for Source {}

/// A status code from UCX, UCC, NCCL or NVRTC, which is the [`source`](StdError::source) of the
/// [`Error`](crate::Error) that the failure led to. It displays as the library's own description of the code.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct LibraryError {
    /// The library's name: `"UCX"`, `"UCC"`, `"NCCL"` or `"NVRTC"`.
    pub library: &'static str,
    /// The status, as the library's header defines it, or -1 if NCCL failed without giving one.
    pub code: i32,
    /// The library's description of the status.
    pub message: String,
}

/// Why something failed: words for the message, and the error value behind them if there is one.
///
/// A reason converts from text and from the common error types. It has no conversion from every
/// `Display` type, because that would let an error value lose its identity without notice.
#[derive(Clone, Debug)]
pub(crate) struct Reason {
    pub(super) text: String,
    pub(super) source: Option<Source>,
}

impl Reason {
    pub fn new(text: impl Display, source: impl StdError + Send + Sync + 'static) -> Reason {
        Reason { text: text.to_string(), source: Some(Source(Arc::new(source))) }
    }

    /// Changes the words, for example to add advice, and keeps the source.
    pub fn reword(self, change: impl FnOnce(&str) -> String) -> Reason {
        Reason { text: change(&self.text), source: self.source }
    }
}

impl PartialEq for Reason {
    fn eq(&self, other: &Reason) -> bool {
        self.text == other.text
    }
}

impl Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

macro_rules! reasons {
    (text: $($text:ty),*; errors: $($error:ty),*) => {
        $(impl From<$text> for Reason {
            fn from(text: $text) -> Reason {
                Reason { text: text.to_string(), source: None }
            }
        })*
        $(impl From<$error> for Reason {
            fn from(error: $error) -> Reason {
                Reason::new(error.to_string(), error)
            }
        })*
    };
}

reasons! {
    text: &str, String, &String, fmt::Arguments<'_>;
    errors: io::Error, TryReserveError, postcard::Error, LibraryError
}
