//! How the two ends of a [message](super::wire) agree on its way.
//!
//! The sender says which it is. Before the first long message to a rank it proposes the best that it
//! knows, the receiver tries that, and if it does not work they keep to pinned memory.

use bytemuck::{Pod, Zeroable};
use strum::FromRepr;

use super::wire::{Part, Passage};
use crate::error::{Fallible, Fault};
use crate::gpu::cuda::Location;

/// Up to this length pinned memory is quicker between processes.
const SHORT: usize = 64 << 10;

/// How device memory gets to another rank without NCCL. See [`Comm::gpu_route`](crate::Comm::gpu_route).
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[non_exhaustive]
pub enum GpuRoute {
    /// That rank's GPU reads it, within the process or through CUDA IPC.
    Direct,
    /// UCX takes it from this GPU to that one.
    Ucx,
    /// It is copied through pinned memory on both hosts.
    Pinned,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Heading {
    len: usize,
    route: u32,
    is_proposal: u32,
}

impl Passage<'_> {
    /// Tells the receiver of a message of `len` bytes, and returns its route.
    pub async fn announce(&self, len: usize) -> Fallible<GpuRoute> {
        let routes = &self.team.gpu.routes;
        let known = routes.borrow().get(&self.rank).copied();
        let (mut route, is_proposal) = match known {
            _ if self.is_in_process() => (GpuRoute::Direct, false),
            _ if len <= SHORT => (GpuRoute::Pinned, false),
            Some(route) => (route, false),
            None if self.peer().shm_peer().is_some() => (GpuRoute::Direct, true),
            None if self.peer().reaches_gpus() => (GpuRoute::Ucx, true),
            None => (GpuRoute::Pinned, false),
        };
        let heading = Heading { len, route: route as u32, is_proposal: is_proposal.into() };
        self.post(Part::Heading, heading).await?;
        if is_proposal && !self.propose(route).await? {
            route = GpuRoute::Pinned;
        }
        if len > SHORT {
            routes.borrow_mut().insert(self.rank, route);
        }
        Ok(route)
    }

    /// The route of the message that is announced, which must have `expected` bytes.
    pub async fn heed(&self, expected: usize) -> Fallible<GpuRoute> {
        let Heading { len, route, is_proposal } = self.collect(Part::Heading).await?;
        let peer = self.rank;
        if len != expected {
            return Err(Fault::Length { peer, sent: len, expected }.into());
        }
        let route = GpuRoute::from_repr(route as usize)
            .ok_or_else(|| Fault::Lost { peer, reason: "it named an unknown route".into() })?;
        let works = is_proposal == 0 || self.consider(route).await?;
        Ok(if works { route } else { GpuRoute::Pinned })
    }

    async fn propose(&self, route: GpuRoute) -> Fallible<bool> {
        if route == GpuRoute::Ucx {
            return self.propose_ucx().await;
        }
        let sample = self.issuer.ask(|device| Ok(device.sample()?));
        self.post(Part::Trial(0), sample.await?).await?;
        Ok(self.collect::<u8>(Part::Trial(1)).await? == 1)
    }

    /// A shared-memory peer's memory cannot be mapped if its GPU is hidden from this process, or the two have
    /// no peer access.
    async fn consider(&self, route: GpuRoute) -> Fallible<bool> {
        if route == GpuRoute::Ucx {
            return self.consider_ucx().await;
        }
        let sample: Location = self.collect(Part::Trial(0)).await?;
        let peer = self.rank;
        let works = self.issuer.ask(move |device| Ok(device.reach(&sample, peer).is_ok())).await?;
        self.post(Part::Trial(1), u8::from(works)).await?;
        Ok(works)
    }
}
