//! A team's collectives on device memory.
//!
//! NCCL checks nothing, so each call stands between two meetings on the host. The first shows that
//! all ranks make the same call, and have their data ready. The second shows that all have finished
//! it: an aborted kernel stops waiting for data, and a peer could take what it sent for a result.
//!
//! Calls to CUDA and NCCL can block, so they are left to the team's [issuer]. The engine only asks
//! an event whether it is complete, and not on the helper.

mod device;
mod issuer;

use std::cell::{Cell, OnceCell};
use std::future::pending;
use std::pin::pin;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaEvent;
use cudarc::driver::sys::CUcontext;
use futures::channel::oneshot;
use futures::future::{Either, select};

use self::issuer::Issuer;
use super::{Operation, Team};
use crate::buffer::{Blocks, Memory};
use crate::call::{Call, Collective};
use crate::cuda::{Claim, OffHelper, failure, reach};
use crate::engine::{helper, until};
use crate::error::{Error, Fallible, Fault};
use crate::nccl::{Plan, UniqueId};

/// The buffers of a call, in the order of their regions. There is at least one.
pub(crate) type Claims = OffHelper<Vec<Claim>>;

#[derive(Default)]
pub(crate) struct Gpu {
    /// That of the team's first device buffer.
    pub context: OnceCell<CUcontext>,
    issuer: OnceCell<Issuer>,
    /// The memory of a call that was given up while the GPU may have been using it.
    stranded: Cell<Option<Rc<Memory>>>,
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // The issuer has not ended in time, so the GPU may never be off these buffers.
        std::mem::forget(self.stranded.take());
    }
}

/// What ranks compare to see whether NCCL takes them for two on one GPU.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    gpu: [u8; 16],
    /// A digest of `NCCL_HOSTID`.
    host: u64,
}

/// Aborts NCCL if the operation is dropped or fails.
struct AbortOnDrop<'a>(Operation<'a>, &'a Issuer);

impl Drop for AbortOnDrop<'_> {
    fn drop(&mut self) {
        let AbortOnDrop(operation, issuer) = self;
        operation.team.gpu.stranded.set(Some(operation.memory.clone()));
        issuer.stop();
    }
}

impl Operation<'_> {
    /// Carries out `plan`, which was made from a call of `collective` on the claimed buffers.
    pub async fn run_on_gpu(&self, collective: Collective, plan: Plan, claims: Claims) -> Fallible {
        let issuer = match self.team.gpu.issuer.get() {
            Some(issuer) => issuer,
            None => self.connect(&claims).await?,
        };
        await_earlier_work(issuer, &claims).await?;
        self.team.executor().note_progress();
        match collective {
            Collective::Gatherv | Collective::Scatterv | Collective::Alltoallv => {
                self.agree_on_lengths(&plan).await?
            }
            _ => self.agree().await?,
        }

        let guard = AbortOnDrop(*self, issuer);
        let (launched, end) = oneshot::channel();
        let reported = issuer.ask(async move |device| device.run(&plan, &claims, launched).await);
        let seen = async {
            let Ok(end) = end.await else { return pending().await };
            see_complete(&end).await
        };
        if let Either::Left((Err(fault), _)) = select(pin!(reported), pin!(seen)).await {
            // NCCL's error may be the echo of a peer's end, whose report would say more.
            self.team.world.after(2 * helper::WATCH).await;
            return Err(fault);
        }
        std::mem::forget(guard);
        self.team.executor().note_progress();
        self.agree().await
    }

    /// For blocks whose length only their two ends know. It does the work of `agree` too.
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

    /// Makes the team's communicator. No rank enters NCCL until all have loaded it.
    async fn connect(&self, claims: &Claims) -> Fallible<&Issuer> {
        self.agree().await?;
        let (team, rank, size) = (self.team, self.team.rank, self.team.size());
        let issuer = Issuer::start(team, OffHelper::new(claims[0].context.clone()))?;
        let issuer = team.gpu.issuer.get_or_init(|| issuer);
        let guard = AbortOnDrop(*self, issuer);
        let all = self.allgather(issuer.ask(async |device| device.whereabouts()).await?).await?;
        let id = match rank {
            0 => issuer.ask(async |device| Ok(device.nccl.unique_id()?)).await?,
            _ => UniqueId::zeroed(),
        };
        let id = self.broadcast(id, 0).await?;
        let connect = issuer.ask(async move |device| {
            device.connect(id, rank, size).await.map_err(|refusal| match shared_gpu(&all) {
                Some(error) if refusal.is_invalid_usage => error.into(),
                _ => refusal.into(),
            })
        });
        connect.await?;
        std::mem::forget(guard);
        Ok(issuer)
    }
}

/// Leaving this wait to the stream would have NCCL spin meanwhile, on all ranks' GPUs and hosts.
async fn await_earlier_work(issuer: &Issuer, claims: &[Claim]) -> Fallible {
    let failed = failure("earlier work on a buffer");
    for claim in claims {
        let ready = claim.ready.clone().map_err(failed)?;
        let watched = ready.clone();
        let reported = issuer.ask(async move |_| Ok(reach(&watched).await.map_err(failed)?));
        if let Either::Right((report, _)) = select(see_complete(&ready), pin!(reported)).await {
            report?;
        }
    }
    Ok(())
}

/// A thread that is spinning anyway sees it sooner than the issuer can tell.
fn see_complete(event: &CudaEvent) -> impl Future<Output = ()> + Unpin {
    until(|| !helper::is_current() && event.is_complete())
}

fn shared_gpu(all: &[Whereabouts]) -> Option<Error> {
    let twin = |rank: usize| Some((all[..rank].iter().position(|it| *it == all[rank])?, rank));
    let (first, second) = (0..all.len()).find_map(twin)?;
    Some(Error::Unavailable {
        what: "NCCL".into(),
        problem: format!(
            "ranks {first} and {second} share a GPU, which it refuses. Give each rank its own \
             GPU, or, for testing, each rank's process its own value of NCCL_HOSTID"
        ),
    })
}

impl Team {
    /// Frees the communicator, the stream and the thread, and then what the GPU was still using.
    pub(super) async fn release_gpu(&self) {
        let Some(issuer) = self.gpu.issuer.get() else { return };
        issuer.stop();
        select(until(|| issuer.has_ended()), self.world.after(self.world.config.timeout)).await;
        if issuer.has_ended()
            && let Some(memory) = self.gpu.stranded.take()
            && Rc::strong_count(&memory) == 1
        {
            let mut buffers = Vec::new();
            memory.clear(&mut buffers);
            self.executor().tickets.discard(Box::new(buffers));
        }
    }
}
