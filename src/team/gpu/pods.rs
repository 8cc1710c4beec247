//! The [collectives over pods](TwoLevel::run_on_pods) on device memory.

use std::sync::Arc;

use super::Work;
use super::device::failed;
use super::issuer::{Issuer, Pace};
use super::layout::{FEW_STEPS, Layout, with_few_steps};
use crate::call::Call;
use crate::coll::CollectiveContext;
use crate::coll::algo;
use crate::coll::hier::{IntraHost, ScratchPool, Subset, TwoLevel};
use crate::error::Fallible;
use crate::gpu::cuda::is_idle;
use crate::team::Operation;

/// The most that a rank carries between pods at a time.
const CHUNK: usize = 8 << 20;

impl Operation<'_> {
    pub(super) async fn run_on_pods(
        &self,
        issuer: &Issuer,
        work: &Arc<Work>,
        layout: &Layout,
    ) -> Fallible {
        let (pods, rank) = (layout.pods.as_ref().expect("there are pods"), self.team.rank);
        let (pod, position) = pods.place(rank);
        let (members, has_nccl) = (pods.members(pod), layout.has_nccl);
        let _turn = if has_nccl { self.take_turn(layout, work).await? } else { None };
        // A kernel of NCCL's can hold up this rank's calls to CUDA until its pod has caught up. By
        // then it must owe the other pods nothing for earlier chunks, or they could wait in a ring.
        let ends_transfers = has_nccl;
        self.run_on_device(issuer, work, ends_transfers, async |context| {
            let spare = ScratchPool::default();
            let intra_host = Inside { context, issuer, work, members, position, has_nccl, spare };
            let levels = TwoLevel {
                context,
                intra_host,
                ranks: &Vec::from_iter(0..self.team.size()),
                rank,
                hosts: pods,
                rules: &FEW_STEPS,
                call: &work.call,
                is_mean: work.is_mean(),
                slice: CHUNK,
                pools: &Default::default(),
            };
            levels.run_on_pods(self.team.context.config.pod_allreduce).await
        })
        .await
    }
}

/// This rank's pod.
struct Inside<'a, T> {
    context: &'a T,
    issuer: &'a Issuer,
    work: &'a Arc<Work>,
    members: &'a [usize],
    position: usize,
    has_nccl: bool,
    spare: ScratchPool,
}

impl<T: CollectiveContext> IntraHost for Inside<'_, T> {
    async fn run(&self, call: &Call) -> Fallible {
        if self.has_nccl {
            return self.through_nccl(call).await;
        }
        let (size, in_team) = (self.members.len(), |position: usize| self.members[position]);
        let group = Subset::new(self.context, 0, (self.position, size), &in_team, &self.spare);
        let call = Call { folds_once: self.work.is_mean(), ..call.clone() };
        Box::pin(algo::run(&group, &call, with_few_steps(&call, size))).await
    }
}

impl<T> Inside<'_, T> {
    /// It has a stream of its own, which the host orders with the context's.
    async fn through_nccl(&self, call: &Call) -> Fallible {
        let work = self.work.clone();
        let plan = work.plan_for(call, self.position, self.members.len());
        self.issuer.flush().await?;
        self.issuer.tell(move |device| {
            let stream = device.pod_stream.clone();
            // SAFETY: the operation keeps its buffers, and the ranks have agreed on the call.
            unsafe { device.run(&stream, &work, &plan) }
        });
        let finished = self.issuer.watch(Pace::Eager, |station| {
            let device = station.device()?;
            device.check()?;
            Ok(is_idle(&device.pod_stream).map_err(failed)?.then_some(()))
        });
        finished.await
    }
}
