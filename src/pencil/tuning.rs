//! Choosing among plans by measurement, as FFTW's planner does.
//!
//! The ranks run each candidate together, and reduce their times to the maximum. So all ranks see
//! the same times, and make the same choice.

use std::time::Instant;

use super::{Exchange, Plan};
use crate::api::Sequence;
use crate::error::WireError;
use crate::permute::{DeviceTiling, HostTiling};
use crate::{Buffer, Comm, Element, Reduce, Result};

const WARM_UPS: usize = 2;
const TRIALS: usize = 5;

/// How much is measured in making a plan. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Effort {
    /// Nothing is measured.
    #[default]
    Estimate,
    /// The grid of ranks is measured, unless the caller has given it.
    Measure,
    /// The [`Exchange`] is measured too.
    Patient,
    /// The shape of the kernel's tiles is measured too.
    Exhaustive,
}

impl<T: Element> Plan<T> {
    /// The same plan with the exchange and the kernel that prove fastest on two buffers from
    /// `allocate`, which is given a length. Pass [`Comm::alloc`], or make the kind of buffer, on the
    /// host or on a GPU, that the plan will run on. Each candidate is run seven times.
    ///
    /// Tuning is collective, and all ranks make the same choice.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors). If `allocate` fails on a rank, all get its error, and
    /// the team goes on. Ranks that measure with different efforts get a mismatch, and go on too.
    ///
    /// # Cancel safety
    /// Tuning makes many collectives, and dropping the future leaves out the rest. Ranks that go on
    /// with those get a mismatch, which ends the team.
    pub async fn tuned<B: Buffer<Item = T>>(
        self,
        comm: &mut Comm,
        effort: Effort,
        allocate: impl FnMut(&Comm, usize) -> Result<B>,
    ) -> Result<Plan<T>> {
        if effort < Effort::Patient {
            return Ok(self);
        }
        let lens = [self.input_len(), self.output_len()];
        let calls = Sequence::begin(comm, "a Plan::tuned that was dropped");
        let tuner = Tuner::new(calls.comm, lens, effort, allocate);
        let plan = async { tuner.await?.tune(self).await }.await;
        calls.end();
        plan
    }
}

/// Times candidate plans on a pair of buffers.
pub(super) struct Tuner<'a, B> {
    comm: &'a mut Comm,
    effort: Effort,
    /// The input and the output. `None` while a plan runs on them.
    buffers: Option<(B, B)>,
}

impl<'a, T: Element, B: Buffer<Item = T>> Tuner<'a, B> {
    /// Allocates the buffers. Collective: the ranks check that all have succeeded, and that all
    /// have the same effort.
    pub async fn new(
        comm: &'a mut Comm,
        [input, output]: [usize; 2],
        effort: Effort,
        mut allocate: impl FnMut(&Comm, usize) -> Result<B>,
    ) -> Result<Self> {
        let buffers = allocate(comm, input).and_then(|it| Ok((it, allocate(comm, output)?)));
        let own_error = buffers.as_ref().err().cloned().map(WireError::from);
        let own = (format!("tuned with Effort::{effort:?}"), own_error);
        let (calls, errors): (Vec<String>, Vec<Option<WireError>>) =
            comm.allgather_value(&own).await?.into_iter().unzip();
        // A rank that ended its trials early would pair its next calls with the others' trials.
        if let Some(other) = calls.iter().position(|call| *call != calls[0]) {
            return Err(comm.mismatch([0, other], [0, other].map(|rank| calls[rank].clone())));
        }
        // All ranks return the first error. The rank that it came from keeps its source.
        let first = errors.into_iter().flatten().next().filter(|it| Some(it) != own.1.as_ref());
        let buffers = first.map_or(buffers, |error| Err(error.into()))?;
        Ok(Tuner { comm, effort, buffers: Some(buffers) })
    }

    /// Chooses the plan's exchange and then its tiling, as far as the effort goes.
    pub async fn tune(&mut self, mut plan: Plan<T>) -> Result<Plan<T>> {
        let alone = |plan: &Plan<T>| vec![plan.clone()];
        if self.effort >= Effort::Patient {
            let exchanges = [Exchange::Direct, Exchange::Pipelined, Exchange::Alltoall];
            let plans = exchanges.map(|it| (it, plan.clone().with_exchange(it)));
            let possible =
                plans.into_iter().filter(|(requested, plan)| *requested == plan.exchange());
            plan = self.fastest(possible.map(|it| it.1).collect(), alone).await?;
        }
        if self.effort >= Effort::Exhaustive {
            let untyped = || plan.untyped.clone();
            let plans = match B::ON_DEVICE {
                true => DeviceTiling::candidates(size_of::<T>())
                    .map(|tiling| Plan::of(untyped().with_change(|it| it.device_tiling = tiling)))
                    .collect(),
                false => HostTiling::candidates()
                    .map(|tiling| Plan::of(untyped().with_change(|it| it.host_tiling = tiling)))
                    .collect(),
            };
            plan = self.fastest(plans, alone).await?;
        }
        Ok(plan)
    }

    /// The candidate whose `plans` take the least time.
    pub async fn fastest<C>(
        &mut self,
        mut candidates: Vec<C>,
        plans: impl Fn(&C) -> Vec<Plan<T>>,
    ) -> Result<C> {
        let mut best = (u64::MAX, 0);
        if candidates.len() > 1 {
            for (index, plans) in Vec::from_iter(candidates.iter().map(plans)).iter().enumerate() {
                best = best.min((self.time(plans).await?, index));
            }
        }
        Ok(candidates.swap_remove(best.1))
    }

    /// The nanoseconds that the slowest rank takes to run all of `plans`, as the median of the
    /// trials.
    async fn time(&mut self, plans: &[Plan<T>]) -> Result<u64> {
        let mut times = Vec::new();
        for _ in 0..WARM_UPS + TRIALS {
            self.comm.barrier().await?;
            let start = Instant::now();
            for plan in plans {
                let (input, output) = self.buffers.take().expect("an error ends the trials");
                self.buffers = Some(plan.run(self.comm, input, output).await?);
            }
            times.push(start.elapsed().as_nanos() as u64);
        }
        let mut times = self.comm.allreduce(times.split_off(WARM_UPS), Reduce::Max).await?;
        Ok(*times.select_nth_unstable(TRIALS / 2).1)
    }
}
