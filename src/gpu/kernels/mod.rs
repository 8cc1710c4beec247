//! The library's own collectives for the GPUs of one host, which take one kernel launch on each rank.
//!
//! The ranks find each other and compare their calls on the device, as kernels/meeting.cuh and
//! kernels/collective.cu explain. The host's part is to [connect] the ranks' workspaces once, to
//! [plan] each call, and to [launch](launcher) it in a way that cannot deadlock. The ranks also share
//! a page of host memory, the [board], through which a kernel is aborted and reports its failure.

mod backend;
mod board;
mod connect;
mod launcher;
mod layout;
mod plan;
mod resources;

pub(super) use connect::connect;
