//! The structures and limits that the host has in common with kernels/meeting.cuh.

use std::sync::atomic::AtomicU64;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::CUdeviceptr;
use strum::FromRepr;

use crate::gpu::topology::MAX_RANKS;

pub(super) const MAX_LANES: usize = 128;
pub(super) const PACKET_LANES: usize = 64;
/// The bytes that a thread moves at once.
pub(super) const PACK: usize = 16;
/// The packs that a block of `packets` exchanges with each rank.
pub(super) const LANE_PACKETS: usize = 64;
/// The threads of a block. `packets` has fewer if it has not one pack for each.
pub(super) const THREADS: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Range {
    pub at: CUdeviceptr,
    pub len: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RankArguments {
    pub workspace: CUdeviceptr,
    pub send: Range,
    pub recv: Range,
}

/// The kernel's `Call`, which has only as many `ranks` as the team.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Arguments {
    pub board: CUdeviceptr,
    pub waits_in_stream: u64,
    pub end: CUdeviceptr,
    pub end_number: u64,
    pub fingerprint: u64,
    pub rank: usize,
    pub limit_ns: u64,
    pub verdict: CUdeviceptr,
    pub committed: u64,
    pub folded: Range,
    pub shares_fold: u64,
    pub inputs: usize,
    pub slot_len: usize,
    pub first_step: u64,
    pub last_step: u64,
    pub send_counts: CUdeviceptr,
    pub recv_counts: CUdeviceptr,
    pub row_len: usize,
    pub ranks: [RankArguments; MAX_RANKS],
}

/// A rank's part of the board. The kernels know of the fields up to `details`.
#[repr(C, align(128))]
pub(super) struct Entry {
    pub is_aborted: AtomicU64,
    pub is_gate_open: AtomicU64,
    _meetings: AtomicU64,
    pub failure: AtomicU64,
    pub end_number: AtomicU64,
    pub peer: AtomicU64,
    pub details: [AtomicU64; 2],
    pub progress: AtomicU64,
    /// Of the rank's latest call: its stream, and how often it pauses.
    pub stream: AtomicU64,
    pub pauses: AtomicU64,
    /// How many of its calls the rank has seen to end.
    pub ended: AtomicU64,
}

#[derive(Clone, Copy, FromRepr)]
pub(super) enum Failure {
    Aborted = 1,
    Late,
    Disagreed,
    WrongLength,
    SendOverrun,
    RecvOverrun,
}
