//! Detection of faults, agreement on the survivors, and recovery.

mod health;
mod interface;
mod recorder;

pub(crate) use health::{Cause, Health};
pub(crate) use interface::{Layer, PendingMessage};
pub(crate) use recorder::{FlightRecorder, History};
