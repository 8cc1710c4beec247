//! NCCL, opened at run time. A [`Plan`] says which of its calls make up a collective, and a
//! [`Communicator`] makes them.

mod communicator;
mod environment;
mod library;
mod lineage;
mod memory;
mod plan;

pub(crate) use communicator::{Communicator, Refusal};
pub(crate) use library::{UniqueId, describe, load, load_as_chosen};
pub(crate) use plan::{Plan, SCRATCH, SCRATCH_LEN, Step, Traffic};
