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
use super::connect::{Layout, Path};
use super::issuer::Issuer;
use super::{Risk, Work};
use crate::buffer::Blocks;
use crate::call::{Call, Collective};
use crate::config::GpuChoice;
use crate::engine::until;
use crate::error::{Fallible, Fault};
use crate::nccl::Plan;
use crate::reduce::Reducer;
use crate::team::{Operation, Task, Team};

/// How long after NCCL's sockets a dying process may close its others, while its GPU is cleared.
const DYING: Duration = Duration::from_secs(2);

/// A work's place in its team's list. Dropping it, run or not, releases the stream that it holds.
struct Listing(Arc<Work>, Risk);

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.end();
        self.1.team.gpu.works.borrow_mut().pop_front();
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
                Operation { reducer: reducer.as_ref(), ..operation }.run_on_gpu(work, risk).await?;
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
        let launch = self.await_launch_or_data(issuer, work).await?;
        let is_any_ahead = self.allgather(u8::from(launch.is_some())).await?.contains(&1);
        if launch.is_none() {
            risk.expose(self.memory.clone());
        }
        let path = layout.path(team, &work.call);
        let outcome = match (path, launch) {
            (Path::Nccl, launch) => {
                self.through_nccl(issuer, work, launch, layout, is_any_ahead).await
            }
            (Path::Native(_), Some(launch)) if work.is_local() => issuer.pass(&launch.end).await,
            (Path::Native(algorithm), None) if !is_any_ahead || work.is_local() => {
                self.run_natively(issuer, work, algorithm).await
            }
            (Path::Native(_), launch) => self.through_mirrors(issuer, work, launch).await,
        };
        if outcome.as_ref().is_err_and(|fault| matches!(**fault, Fault::System(_))) {
            // It may be the echo of a peer's end, whose report would say more.
            team.world.after(DYING).await;
        }
        outcome?;
        team.executor().note_progress();
        gpu.path.set(Some(if let Path::Nccl = path { GpuChoice::Nccl } else { GpuChoice::Native }));
        self.agree().await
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
        is_any_ahead: bool,
    ) -> Fallible {
        if let Collective::Gatherv | Collective::Scatterv | Collective::Alltoallv =
            work.call.collective
        {
            self.agree_on_lengths(&work.plan()).await?;
        }
        if let Some(launch) = launch {
            return issuer.pass(&launch.end).await;
        }
        let _turn = match is_any_ahead {
            true => None,
            false => self.take_turn(layout, work.claims[0].stream.context().ordinal()).await?,
        };
        let work = work.clone();
        issuer.tell(move |device| {
            let stream = device.stream();
            // SAFETY: the operation keeps its buffers, and the ranks have agreed on the plan.
            unsafe { device.run(&stream, &work, &work.plan()) }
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

    /// If any rank holds a stream, all ranks go by way of the host.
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
        let mirrors = filling.await?;
        issuer.flush().await?;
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
