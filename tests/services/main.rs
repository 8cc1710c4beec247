//! Channels, remote calls and keyed teams, with real processes.

mod channels;
mod rpc;
