//! Faults and recovery, with real processes. The tests assert outcomes, and allow them ample time.

mod callbacks;
mod children;
mod deaths;
mod derived;
mod growing;
#[cfg(feature = "cli")]
mod identity;
mod kill_times;
mod lateness;
#[cfg(feature = "cli")]
mod launching;
mod mismatches;
mod namespaces;
mod networks;
mod offload;
mod reaching;
mod recovering;
mod relay;
mod rendezvous;
mod scale;
mod services;
mod shortages;
mod shrinking;
mod soak;
mod sparse;
#[cfg(feature = "cli")]
mod starting;
#[cfg(feature = "cli")]
mod status;
mod strangers;
mod support;
#[cfg(feature = "cli")]
mod tcp;
mod ucx_start;
mod wire;
