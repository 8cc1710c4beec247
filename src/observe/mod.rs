//! What a rank records about its operations: counters that are always kept, and a timeline on request.

mod stats;
mod trace;
mod trace_start;

pub(crate) use stats::Counters;
pub use stats::{Queues, Stats, Usage};
pub(crate) use trace::{Timeline, Trace, Track};
pub use trace_start::{TRACE_START, is_a_trace};
