//! Faults and recovery, with real processes. The tests assert outcomes, and allow them ample time.

#[path = "../common/mod.rs"]
mod common;

mod children;
mod deaths;
mod disagreements;
mod growing;
mod lateness;
mod shrinking;
mod support;
