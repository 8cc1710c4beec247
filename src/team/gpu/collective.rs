//! The engine's part in a collective on device memory.
//!
//! Each call stands between two meetings on the host. The first shows that all ranks make the same
//! call. The second shows that all have finished it: a rank that gives up lets go of its buffers,
//! and aborts NCCL's kernels halfway, and a peer could take either for data.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};

use super::ahead::{Hold, Launch};
use super::issuer::Issuer;
use super::layout::{Layout, Path, with_few_steps};
use super::{Risk, Work};
use crate::buffer::Blocks;
use crate::call::{Call, Collective};
use crate::config::GpuChoice;
use crate::engine::{Executor, until};
use crate::error::{Fallible, Fault};
use crate::gpu::nccl::Plan;
use crate::reduce::Reducer;
use crate::team::{Operation, Task, Team};

/// How long after NCCL's sockets a dying process may close its others, while its GPU is cleared.
const DYING: Duration = Duration::from_secs(2);

/// Buffers up to this length are quicker by way of the host than with a kernel.
const SHORT: usize = 256 << 10;

/// What holds of at least one rank's part in a call.
#[derive(Clone, Copy)]
struct AnyRank {
    is_ahead: bool,
    is_long: bool,
    is_unregistered: bool,
}

/// Keeps the progress thread from spinning for a call that the GPU needs no help with. It would hold the
/// engine's lock against the caller's next call, and slow the thread that NCCL starts for that.
struct Leisure<'a>(&'a Executor);

impl<'a> Leisure<'a> {
    fn new(executor: &'a Executor) -> Self {
        executor.unhurried.update(|count| count + 1);
        Leisure(executor)
    }
}

impl Drop for Leisure<'_> {
    fn drop(&mut self) {
        self.0.unhurried.update(|count| count - 1);
    }
}

/// A work's place in its team's list. Dropping it, run or not, releases the stream that it holds.
struct Listing(Arc<Work>, Risk);

impl Drop for Listing {
    fn drop(&mut self) {
        let Listing(work, Risk { team, .. }) = self;
        let remains = (work.end(), team.gpu.works.borrow_mut().pop_front());
        // Freeing these calls CUDA, which may wait for a stream that only the engine can release.
        team.executor().requests.discard(Box::new(remains));
    }
}

impl Team {
    /// The task that carries out `work`. It must be enqueued.
    pub fn gpu_task(self: &Rc<Self>, work: Arc<Work>, reducer: Option<Reducer>) -> Task {
        self.gpu.works.borrow_mut().push_back(work.clone());
        let mut listing = Listing(work, Risk::new(self));
        Task::Script(Some(Box::new(move |operation| {
            Box::pin(async move {
                let Listing(work, risk) = &mut listing;
                Operation { inner: operation.with_reducer(reducer.as_ref()), ..operation }
                    .run_on_gpu(work, risk)
                    .await?;
                risk.pass();
                Ok(None)
            })
        })))
    }
}

impl Operation<'_> {
    async fn run_on_gpu(&self, work: &Arc<Work>, risk: &mut Risk) -> Fallible {
        let (team, gpu) = (self.team, &self.team.gpu);
        team.executor().note_progress();
        let issuer = team.issuer(&work.claims)?;
        let layout = match gpu.layout.get() {
            Some(layout) => layout,
            None => self.connect(issuer).await.map(|layout| gpu.layout.get_or_init(|| layout))?,
        };
        let (launch, path) =
            (self.await_launch_or_data(issuer, work).await?, layout.path(team, work));
        let is_unattended = matches!((&launch, path), (Some(_), Path::Nccl));
        let _leisure = is_unattended.then(|| Leisure::new(team.executor()));
        let any = self.meet(work, launch.is_some()).await?;
        if launch.is_none() {
            risk.expose(self.memory.clone());
        }
        let may_shortcut = team.context.config.gpu != GpuChoice::Nccl && work.permuting.is_none();
        let is_for_the_host = match path {
            _ if work.is_local() => false,
            Path::Nccl => false,
            Path::Named(_) => any.is_ahead,
            Path::Pods | Path::Native => any.is_ahead || may_shortcut && !any.is_long,
        };
        let outcome = match path {
            _ if is_for_the_host => self.through_mirrors(issuer, work, launch).await,
            Path::Nccl => {
                risk.is_registered = !any.is_unregistered;
                self.through_nccl(issuer, work, launch, layout, any).await
            }
            _ if let Some(launch) = &launch => issuer.pass(&launch.end).await,
            Path::Pods => Box::pin(self.run_on_pods(issuer, work, layout)).await,
            Path::Named(algorithm) => self.run_natively(issuer, work, algorithm).await,
            Path::Native => {
                self.run_natively(issuer, work, with_few_steps(&work.call, team.size())).await
            }
        };
        self.unless_an_echo(outcome).await?;
        team.executor().note_progress();
        let has_used_nccl =
            layout.has_nccl && !is_for_the_host && matches!(path, Path::Nccl | Path::Pods);
        gpu.path.set(Some(if has_used_nccl { GpuChoice::Nccl } else { GpuChoice::Native }));
        self.agree().await
    }

    async fn meet(&self, work: &Work, is_ahead: bool) -> Fallible<AnyRank> {
        let is_long = work.claims.iter().any(|claim| claim.len > SHORT);
        let is_unregistered = is_ahead || !work.is_registrable();
        let all = self.allgather([is_ahead, is_long, is_unregistered].map(u8::from)).await?;
        let [is_ahead, is_long, is_unregistered] =
            [0, 1, 2].map(|it| all.iter().any(|one| one[it] != 0));
        Ok(AnyRank { is_ahead, is_long, is_unregistered })
    }

    /// Holds an error of NCCL's or CUDA's back for a while. It may be the echo of a peer's end, whose
    /// report would say more.
    pub(super) async fn unless_an_echo(&self, outcome: Fallible) -> Fallible {
        if outcome.as_ref().is_err_and(|fault| matches!(**fault, Fault::System(_))) {
            self.team.context.after(DYING).await;
        }
        outcome
    }

    /// Returns the caller's launch, or else nothing once the buffers are ready for the engine's.
    /// Leaving that wait to the stream would have NCCL spin meanwhile, on all ranks' GPUs.
    async fn await_launch_or_data(&self, issuer: &Issuer, work: &Work) -> Fallible<Option<Launch>> {
        if work.is_open() {
            let ready = pin!(issuer.await_earlier_work(&work.claims));
            if let Either::Left((ready, _)) = select(ready, until(|| !work.is_open())).await {
                ready?;
                if work.take_if_open() {
                    return Ok(None);
                }
            }
        }
        work.await_caller().await;
        self.team.executor().note_progress();
        let launch = work.take_launch()?;
        if launch.is_none() {
            issuer.await_earlier_work(&work.claims).await?;
        }
        Ok(launch)
    }

    async fn through_nccl(
        &self,
        issuer: &Issuer,
        work: &Arc<Work>,
        launch: Option<Launch>,
        layout: &Layout,
        any: AnyRank,
    ) -> Fallible {
        if let Collective::Gatherv | Collective::Scatterv | Collective::Alltoallv =
            work.call.collective
        {
            self.agree_on_lengths(&work.plan()).await?;
        }
        if let Some(launch) = launch {
            return issuer.pass(&launch.end).await;
        }
        let _turn = if any.is_ahead { None } else { self.take_turn(layout, work).await? };
        let work = work.clone();
        issuer.tell(move |device| {
            let stream = device.stream();
            // SAFETY: the operation keeps its buffers, and the ranks have agreed on the plan.
            unsafe {
                match any.is_unregistered {
                    true => device.run(&stream, &work, &work.plan()),
                    false => device.run_registered(&stream, &work),
                }
            }
        });
        issuer.flush().await
    }

    /// For blocks whose length only their two ends know.
    async fn agree_on_lengths(&self, plan: &Plan) -> Fallible {
        let (sent, expected) = plan.lengths();
        let outgoing = self.memory.scratch_from(bytemuck::cast_slice(&sent))?;
        let incoming = self.memory.scratch(outgoing.len)?;
        let [input, output] = [outgoing, incoming].map(|it| Blocks::even(it, size_of::<usize>()));
        self.run(&Call::moving(Collective::Alltoall, 0, input, output)).await?;
        let sent: Vec<usize> = bytemuck::pod_collect_to_vec(&self.memory.read(incoming));
        if let Some(peer) = (0..sent.len()).find(|&peer| sent[peer] != expected[peer]) {
            return Err(Fault::Length { peer, sent: sent[peer], expected: expected[peer] }.into());
        }
        // Only now is it known that no other pair differs.
        self.agree().await
    }

    /// If any rank holds a stream, or all buffers are short, all ranks go by way of the host.
    async fn through_mirrors(
        &self,
        issuer: &Issuer,
        work: &Arc<Work>,
        launch: Option<Launch>,
    ) -> Fallible {
        if let Some(Launch { hold: Some(hold), end }) = launch {
            let Hold { arrival, mirrors, .. } = &hold;
            issuer.pass(arrival).await?;
            self.run_on_mirrors(work, mirrors).await?;
            drop(hold);
            return issuer.pass(&end).await;
        }
        let own = work.clone();
        let filling = issuer.ask(move |device| {
            let stream = device.stream();
            // SAFETY: the operation keeps its buffers.
            unsafe { device.fill_mirrors(&stream, &own) }
        });
        let filled = issuer.flush();
        let mirrors = filling.await?;
        filled.await?;
        self.run_on_mirrors(work, &mirrors).await?;
        let work = work.clone();
        issuer.tell(move |device| {
            let stream = device.stream();
            // SAFETY: as above.
            unsafe { device.copy_back(&stream, &work, &mirrors) }
        });
        issuer.flush().await
    }
}
