//! Faults and recovery, with real processes. The tests assert outcomes, and allow them ample time.

extern crate common;

mod callbacks;
mod children;
mod deaths;
mod derived;
mod disagreements;
mod growing;
#[cfg(feature = "cli")]
mod identity;
#[cfg(feature = "cli")]
mod inspecting;
mod lateness;
#[cfg(feature = "cli")]
mod launching;
mod meeting;
mod namespaces;
mod networks;
mod offload;
mod shortages;
mod shrinking;
mod soak;
mod sparse;
#[cfg(feature = "cli")]
mod starting;
mod support;
