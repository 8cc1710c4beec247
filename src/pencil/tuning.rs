//! Choosing by measurement. Each time is the slowest rank's, so all ranks choose alike.

use std::time::Instant;

use super::{Exchange, Plan};
use crate::api::Sequence;
use crate::permute::{DeviceTiling, HostTiling};
use crate::{Buffer, Comm, Element, Error, Reduce, Result};

const WARM_UPS: usize = 2;
const TRIALS: usize = 5;

/// How much is measured in making a plan. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Effort {
    /// Nothing.
    #[default]
    Estimate,
    /// The grid of ranks, where that is open.
    Measure,
    /// The [`Exchange`].
    Patient,
    /// The shape of the kernel's tiles.
    Exhaustive,
}

impl<T: Element> Plan<T> {
    /// The same plan with the exchange and the kernel that prove fastest on two buffers from
    /// `allocate`, which is given a length. Pass [`Comm::alloc`], or make the kind of buffer, on the
    /// host or on a GPU, that the plan will run on. Each candidate is run seven times.
    ///
    /// It is collective, and all ranks choose alike.
    ///
    /// # Errors
    /// As for [any collective](Comm#errors). If `allocate` fails on a rank, all get its error, and
    /// the team goes on. Ranks that measure with different efforts get a mismatch, and go on too.
    ///
    /// # Dropping
    /// It makes many calls, and dropping it leaves out the rest. Ranks that go on with those get a
    /// mismatch, which ends the team.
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
        let plan = match Trials::new(calls.comm, lens, effort, allocate).await {
            Ok(mut trials) => trials.tune(self, effort).await,
            Err(error) => Err(error),
        };
        calls.end();
        plan
    }
}

pub(super) struct Trials<'a, B> {
    comm: &'a mut Comm,
    /// Absent while a plan has them.
    buffers: Option<(B, B)>,
    is_on_device: bool,
}

impl<'a, T: Element, B: Buffer<Item = T>> Trials<'a, B> {
    pub async fn new(
        comm: &'a mut Comm,
        [input, output]: [usize; 2],
        effort: Effort,
        mut allocate: impl FnMut(&Comm, usize) -> Result<B>,
    ) -> Result<Self> {
        let buffers = allocate(comm, input).and_then(|it| Ok((it, allocate(comm, output)?)));
        let own = (format!("tuned with Effort::{effort:?}"), buffers.as_ref().err().cloned());
        let (calls, errors): (Vec<String>, Vec<Option<Error>>) =
            comm.allgather_value(&own).await?.into_iter().unzip();
        // A rank that ended its trials early would pair its next calls with the others' trials.
        if let Some(other) = calls.iter().position(|call| *call != calls[0]) {
            return Err(comm.mismatch([0, other], [0, other].map(|rank| calls[rank].clone())));
        }
        let buffers = errors.into_iter().flatten().next().map_or(buffers, Err)?;
        let is_on_device = B::ON_DEVICE;
        Ok(Trials { comm, buffers: Some(buffers), is_on_device })
    }

    pub async fn tune(&mut self, mut plan: Plan<T>, effort: Effort) -> Result<Plan<T>> {
        let alone = |plan: &Plan<T>| vec![plan.clone()];
        if effort >= Effort::Patient {
            let exchanges = [Exchange::Direct, Exchange::Pipelined, Exchange::Alltoall];
            let plans = exchanges.map(|it| (it, plan.clone().with_exchange(it)));
            let possible = plans.into_iter().filter(|(asked, plan)| *asked == plan.exchange());
            plan = self.fastest(possible.map(|it| it.1).collect(), alone).await?;
        }
        if effort >= Effort::Exhaustive {
            let program = || plan.program.clone();
            let plans = match self.is_on_device {
                true => DeviceTiling::candidates(size_of::<T>())
                    .map(|tiling| Plan::of(program().changed(|it| it.device_tiling = tiling)))
                    .collect(),
                false => HostTiling::candidates()
                    .map(|tiling| Plan::of(program().changed(|it| it.host_tiling = tiling)))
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

    /// The median of the nanoseconds that all of `plans` take.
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
