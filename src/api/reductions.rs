//! Collectives that combine data.

use super::{Comm, Op};
use crate::buffer::{Buffer, SendBuffer};
use crate::call::{Collective, Counts, Descriptor};
use crate::reduce::Operator;

/// # Combining data
///
/// `operator` is a [`Reduce`](crate::Reduce) or an [`Operator`] of your own. Every rank gets the
/// same bits, and so does every run with the same layout and settings. Errors are as described
/// [above](Comm#errors); an operator that makes no sense for the type is a bad argument. Dropping
/// the [`Op`] [detaches](Op#cancel-safety) it.
impl Comm {
    /// Combines all ranks' buffers, element by element, and leaves the result in each.
    ///
    /// ```
    /// # use unisono::{Comm, Reduce};
    /// # futures::executor::block_on(async {
    /// let mut comms = Comm::local(2)?;
    /// let first = comms[0].allreduce(vec![1.0, 2.0], Reduce::Avg);
    /// let second = comms[1].allreduce(vec![3.0, 6.0], Reduce::Avg);
    /// assert_eq!([first.await?, second.await?], [[2.0, 4.0], [2.0, 4.0]]);
    /// # unisono::Result::<()>::Ok(()) }).unwrap();
    /// ```
    #[inline]
    #[track_caller]
    pub fn allreduce<B: Buffer>(
        &mut self,
        buffer: B,
        operator: impl Into<Operator<B::Item>>,
    ) -> Op<B> {
        self.collective(Descriptor::folding(Collective::Allreduce, operator.into()), buffer)
    }

    /// As [`allreduce`](Self::allreduce), from `send` into a `recv` of the same length.
    #[track_caller]
    pub fn allreduce_into<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
        operator: impl Into<Operator<S::Item>>,
    ) -> Op<(S, R)> {
        self.collective(Descriptor::folding(Collective::Allreduce, operator.into()), (send, recv))
    }

    /// Combines all ranks' buffers into the root's. The others' stay as they are.
    #[track_caller]
    pub fn reduce<B: Buffer>(
        &mut self,
        buffer: B,
        operator: impl Into<Operator<B::Item>>,
        root: usize,
    ) -> Op<B> {
        self.collective(Descriptor::folding(Collective::Reduce, operator.into()).root(root), buffer)
    }

    /// As [`reduce`](Self::reduce), into the root's `recv`. The other ranks' `recv` is ignored.
    #[track_caller]
    pub fn reduce_into<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
        operator: impl Into<Operator<S::Item>>,
        root: usize,
    ) -> Op<(S, R)> {
        self.collective(
            Descriptor::folding(Collective::Reduce, operator.into()).root(root),
            (send, recv),
        )
    }

    /// Combines all ranks' `send`, and gives rank `r` block `r` of the result. `send` is as long as
    /// `recv` times the number of ranks.
    #[track_caller]
    pub fn reduce_scatter<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        recv: R,
        operator: impl Into<Operator<S::Item>>,
    ) -> Op<(S, R)> {
        self.collective(
            Descriptor::folding(Collective::ReduceScatter, operator.into()),
            (send, recv),
        )
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), with the result in this rank's own block of
    /// `buffer`, where [`allgather_in_place`](Self::allgather_in_place) expects it. The other
    /// blocks stay as they are.
    #[track_caller]
    pub fn reduce_scatter_in_place<B: Buffer>(
        &mut self,
        buffer: B,
        operator: impl Into<Operator<B::Item>>,
    ) -> Op<B> {
        self.collective(Descriptor::folding(Collective::ReduceScatter, operator.into()), buffer)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), with blocks of any lengths. All ranks give the
    /// same lengths, and `recv` is as long as this rank's block.
    #[track_caller]
    pub fn reduce_scatterv<S: SendBuffer, R: Buffer<Item = S::Item>>(
        &mut self,
        send: S,
        counts: impl Into<Counts>,
        recv: R,
        operator: impl Into<Operator<S::Item>>,
    ) -> Op<(S, R)> {
        let counts = counts.into();
        let call = Descriptor::folding(Collective::ReduceScatterv, operator.into());
        self.collective(call.send_counts(&counts), (send, recv))
    }

    /// Leaves in rank `r`'s buffer the combination of those of ranks `0..=r`.
    #[track_caller]
    pub fn scan<B: Buffer>(&mut self, buffer: B, operator: impl Into<Operator<B::Item>>) -> Op<B> {
        self.collective(Descriptor::folding(Collective::Scan, operator.into()), buffer)
    }

    /// Leaves in rank `r`'s buffer the combination of those of ranks `0..r`. Rank 0's stays as it is.
    #[track_caller]
    pub fn exclusive_scan<B: Buffer>(
        &mut self,
        buffer: B,
        operator: impl Into<Operator<B::Item>>,
    ) -> Op<B> {
        self.collective(Descriptor::folding(Collective::ExclusiveScan, operator.into()), buffer)
    }
}
