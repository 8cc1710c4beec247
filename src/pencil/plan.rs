//! [`Plan`]: from one layout to another.

use std::fmt;
use std::marker::PhantomData;

use super::stored::StoredBox;
use super::untyped::UntypedPlan;
use super::{Exchange, Layout};
use crate::codec::Codec;
use crate::{Buffer, Comm, Element, Error, Op, Result, SendBuffer};

/// One rank's part in moving an array of `T` from one [`Layout`] to another: a transpose, a reshape,
/// or both at once. It is cheap to clone.
///
/// All ranks must make the plan from the same arguments. If their layouts, exchanges or codecs
/// differ, running the plan gives [`Error::Mismatch`].
#[derive(Clone)]
pub struct Plan<T> {
    pub(super) untyped: UntypedPlan,
    element: PhantomData<T>,
}

impl<T: Element> Plan<T> {
    /// Intersects the boxes of the two layouts. Not collective. The plan serves for `comm`, and for
    /// any other team of the same ranks in the same order.
    ///
    /// # Errors
    /// [`Error::InvalidPlan`] if the layouts differ in shape or are not for a team of this size, or
    /// if `T` is wider than 32 bytes.
    pub fn new<const N: usize>(comm: &Comm, from: &Layout<N>, into: &Layout<N>) -> Result<Plan<T>> {
        if from.shape() != into.shape() {
            return Err(Error::plan(format_args!(
                "the layouts are of the shapes {:?} and {:?}. Give both the same, and turn the \
                 axes with `with_order`",
                from.shape(),
                into.shape()
            )));
        }
        let shift = std::array::from_fn(|axis| from.halo()[axis].max(into.halo()[axis]));
        let copies = |sender, receiver| {
            let target = StoredBox::new(into, receiver, shift);
            Vec::from_iter(StoredBox::new(from, sender, shift).copy_into(&target, size_of::<T>()))
        };
        UntypedPlan::new::<T, N>(comm, "transpose", &[from, into], (), copies).map(Plan::of)
    }

    pub(super) fn of(untyped: UntypedPlan) -> Plan<T> {
        Plan { untyped, element: PhantomData }
    }

    /// The same plan with another way of exchanging blocks.
    pub fn with_exchange(self, exchange: Exchange) -> Plan<T> {
        Plan::of(self.untyped.with_exchange(exchange))
    }

    /// The same plan, compressing the blocks that leave a host. Between hosts its exchange is then
    /// pipelined. A chunk that does not shrink goes as it is.
    ///
    /// On a GPU the codec must be [`FixedRate`](crate::codec::FixedRate).
    pub fn with_codec(self, codec: impl Codec<T> + 'static) -> Plan<T> {
        Plan::of(self.untyped.with_codec(codec, None))
    }

    /// The exchange that the plan uses, which may differ from the one that was asked for.
    pub fn exchange(&self) -> Exchange {
        self.untyped.schedule.exchange
    }

    /// The elements that this rank's input must have, at least.
    pub fn input_len(&self) -> usize {
        self.untyped.schedule.lens[0] / size_of::<T>()
    }

    /// The elements that this rank's output must have, at least.
    pub fn output_len(&self) -> usize {
        self.untyped.schedule.lens[1] / size_of::<T>()
    }

    /// The bytes of scratch that a run on the host borrows from the rank's pool: no more than the
    /// largest array of any rank, or than 128 KiB.
    pub fn scratch_bytes(&self) -> usize {
        self.untyped.scratch_bytes()
    }

    /// The most bytes of device memory that a run on a GPU borrows from the team's pool.
    #[cfg(feature = "cuda")]
    pub fn device_scratch_bytes(&self) -> usize {
        crate::gpu::permute_scratch_bytes(&self.untyped.schedule)
    }

    /// Fills the box in `output` from all ranks' `input`, which stays as it is. It is a collective.
    ///
    /// Both may be longer than they need to be. The output's halo, if it has one, stays as it is.
    /// On a GPU it needs NVRTC, and cannot be captured into a graph.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors).
    ///
    /// # Cancel safety
    /// Dropping the [`Op`] detaches it.
    #[track_caller]
    pub fn run<I, O>(&self, comm: &mut Comm, input: I, output: O) -> Op<(I, O)>
    where
        I: SendBuffer<Item = T>,
        O: Buffer<Item = T>,
    {
        comm.permute(&self.untyped.schedule, self.untyped.signature(), input, output)
    }
}

impl<T> fmt::Debug for Plan<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.untyped.describe("Plan", formatter)
    }
}
