//! [candle](candle_core): collectives on tensors, data-parallel training, and tensor parallelism.
//!
//! - [`Comm::allreduce_tensor`](crate::Comm::allreduce_tensor) and the like take any view of a
//!   tensor.
//! - [`DataParallel`] takes the place of an optimiser.
//! - [`TensorParallel`] has collectives that `backward` goes through.
//!
//! Tensors on a GPU need feature `candle-cuda`. Everything here returns candle's own `Result`, which
//! `?` also turns this crate's errors into. [`team_error`] gets those back out.

mod collectives;
mod data_parallel;
mod storage;
mod stream_order;
mod tensor_parallel;
mod waiting;
mod widening;

use std::io;

pub use collectives::TensorOp;
pub use data_parallel::DataParallel;
pub use tensor_parallel::TensorParallel;

use crate::Error;

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        // `Io` displays its content unchanged, and unlike `Wrapped` lets `team_error` get it back.
        candle_core::Error::Io(io::Error::other(error))
    }
}

/// The error of this crate inside one of candle's, such as the lost rank behind a failed `backward`.
pub fn team_error(error: &candle_core::Error) -> Option<&Error> {
    use candle_core::Error::{Context, Io, WithBacktrace, WithPath};
    match error {
        Io(error) => error.get_ref()?.downcast_ref(),
        Context { inner, .. } | WithBacktrace { inner, .. } | WithPath { inner, .. } => {
            team_error(inner)
        }
        _ => None,
    }
}
