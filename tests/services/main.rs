//! Channels, remote calls and keyed teams, with real processes.

mod channels;
mod keyed;
mod keyed_faults;
mod metrics;
mod rpc;
