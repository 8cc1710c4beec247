//! The form in which ranks send errors to each other.
//!
//! A message holds a [`WireError`] or a [`WireResult`]. A value that is both local state and part of
//! a message can keep an `Error`, and with it the source, by marking that field with
//! `#[serde(with = "crate::error::wire")]`.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Error;

/// Declares [`WireError`] and its conversions from a list of the fields that travel.
macro_rules! wire_error {
    ($($variant:ident { $($field:ident: $type:ty),* } $(without $local:ident)?;)*) => {
        /// An [`Error`] in the form that ranks send to each other.
        ///
        /// The protocol between ranks depends on this type alone, so the public enum and its own
        /// serialized form can change without changing the protocol.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub(crate) enum WireError {
            $($variant { $($field: $type),* },)*
        }

        impl From<Error> for WireError {
            fn from(error: Error) -> WireError {
                match error {
                    $(Error::$variant { $($field,)* $($local: _)? } => {
                        WireError::$variant { $($field),* }
                    })*
                }
            }
        }

        impl From<WireError> for Error {
            fn from(error: WireError) -> Error {
                match error {
                    $(WireError::$variant { $($field),* } => {
                        Error::$variant { $($field,)* $($local: None)? }
                    })*
                }
            }
        }
    };
}

wire_error! {
    PeerLost { rank: usize, job_rank: usize, operation: String, reason: String } without source;
    Mismatch { ranks: [usize; 2], job_ranks: [usize; 2], calls: [String; 2] };
    Timeout {
        ranks: Vec<usize>, job_ranks: Box<[usize]>, finding: Option<Box<str>>,
        operation: String, waited: Duration, setting: String
    };
    Aborted { rank: usize, job_rank: usize, reason: String };
    Expelled { rank: usize, job_rank: usize, reason: String };
    InvalidArgument { rank: usize, operation: String, problem: String };
    TooLarge { rank: usize, operation: String, bytes: usize, limit: usize };
    Undecodable { expected: String, problem: String } without source;
    Config { setting: String, problem: String } without source;
    Unavailable { what: String, problem: String } without source;
    System { operation: String, cause: String } without source;
    InvalidPlan { problem: String };
    HandlerFailed { rank: usize, operation: String, reason: String };
}

/// A result in the form that ranks send to each other. `?` converts its error in both directions.
pub(crate) type WireResult<T> = Result<T, WireError>;

pub fn serialize<S: Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
    WireError::from(error.clone()).serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Error, D::Error> {
    WireError::deserialize(deserializer).map(Error::from)
}
