//! Collectives that move data unchanged.

use super::{Comm, Op};
use crate::buffer::{Buffer, SendBuffer};
use crate::call::{Collective, Counts, Descriptor};

/// # Moving data
///
/// Any plain-data type can be moved. Errors are as described [above](Comm#errors), and dropping
/// the [`Op`] [detaches](Op#cancel-safety) it. A rank that only sends may finish before the others have begun, and
/// learns of a mismatch at a later call or at [`close`](Comm::close).
impl Comm {
    /// Copies the root's buffer into every rank's.
    #[track_caller]
    pub fn broadcast<B: Buffer>(&mut self, buffer: B, root: usize) -> Op<B> {
        self.collective(Descriptor::of::<B::Item>(Collective::Broadcast).root(root), buffer)
    }

    /// Puts rank `r`'s `send` into block `r` of every rank's `recv`, which is as long as `send`
    /// times the number of ranks.
    #[track_caller]
    pub fn allgather<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
    ) -> Op<(S, R)> {
        self.collective(Descriptor::of::<S::Item>(Collective::Allgather), (send, recv))
    }

    /// As [`allgather`](Self::allgather), with each rank's data already in its own block.
    #[track_caller]
    pub fn allgather_in_place<B: Buffer>(&mut self, buffer: B) -> Op<B> {
        self.collective(Descriptor::of::<B::Item>(Collective::Allgather), buffer)
    }

    /// As [`allgather`](Self::allgather), with blocks of any lengths. All ranks give the same
    /// lengths, and `send` is as long as this rank's block.
    #[track_caller]
    pub fn allgatherv<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
        counts: impl Into<Counts>,
    ) -> Op<(S, R)> {
        let counts = counts.into();
        let call = Descriptor::of::<S::Item>(Collective::Allgatherv);
        self.collective(call.recv_counts(&counts), (send, recv))
    }

    /// Puts block `j` of rank `i`'s `send` into block `i` of rank `j`'s `recv`. The two are of one
    /// length, a multiple of the number of ranks.
    #[track_caller]
    pub fn alltoall<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
    ) -> Op<(S, R)> {
        self.collective(Descriptor::of::<S::Item>(Collective::Alltoall), (send, recv))
    }

    /// As [`alltoall`](Self::alltoall), within one buffer. All ranks must use this form.
    #[track_caller]
    pub fn alltoall_in_place<B: Buffer>(&mut self, buffer: B) -> Op<B> {
        self.collective(Descriptor::of::<B::Item>(Collective::AlltoallInPlace), buffer)
    }

    /// As [`alltoall`](Self::alltoall), with blocks of any lengths. What rank `i` sends to `j` must
    /// be as long as what `j` expects from `i`.
    #[track_caller]
    pub fn alltoallv<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        send_counts: impl Into<Counts>,
        recv: R,
        recv_counts: impl Into<Counts>,
    ) -> Op<(S, R)> {
        let (send_counts, recv_counts) = (send_counts.into(), recv_counts.into());
        let call = Descriptor::of::<S::Item>(Collective::Alltoallv);
        self.collective(call.send_counts(&send_counts).recv_counts(&recv_counts), (send, recv))
    }

    /// Puts rank `r`'s `send` into block `r` of the root's `recv`. The others' `recv` is ignored.
    #[track_caller]
    pub fn gather<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
        root: usize,
    ) -> Op<(S, R)> {
        self.collective(Descriptor::of::<S::Item>(Collective::Gather).root(root), (send, recv))
    }

    /// As [`gather`](Self::gather), with blocks of any lengths. Only the root's `counts` matter.
    #[track_caller]
    pub fn gatherv<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
        counts: impl Into<Counts>,
        root: usize,
    ) -> Op<(S, R)> {
        let counts = counts.into();
        let call = Descriptor::of::<S::Item>(Collective::Gatherv).root(root);
        self.collective(call.recv_counts(&counts), (send, recv))
    }

    /// Puts block `r` of the root's `send` into rank `r`'s `recv`. The others' `send` is ignored.
    #[track_caller]
    pub fn scatter<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
        root: usize,
    ) -> Op<(S, R)> {
        self.collective(Descriptor::of::<S::Item>(Collective::Scatter).root(root), (send, recv))
    }

    /// As [`scatter`](Self::scatter), with blocks of any lengths. Only the root's `counts` matter.
    #[track_caller]
    pub fn scatterv<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        counts: impl Into<Counts>,
        recv: R,
        root: usize,
    ) -> Op<(S, R)> {
        let counts = counts.into();
        let call = Descriptor::of::<S::Item>(Collective::Scatterv).root(root);
        self.collective(call.send_counts(&counts), (send, recv))
    }
}
