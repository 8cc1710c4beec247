//! Bindings to NCCL, which is loaded at run time. This module knows nothing of teams.
//!
//! A [`Plan`] translates one collective into NCCL calls, copies and folds, without touching a GPU.
//! A [`Communicator`] makes the NCCL calls.

mod communicator;
mod environment;
mod library;
mod plan;

pub(super) use communicator::{Communicator, NcclError, Parent};
pub(super) use environment::check_capture;
pub(super) use library::{UniqueId, describe, load, load_as_chosen};
pub(super) use plan::{NcclCall, Plan, SCRATCH, SCRATCH_LEN, Step};
