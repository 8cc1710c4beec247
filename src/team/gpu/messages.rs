//! `send` and `recv` on device memory. They always take the native [wire](super::wire), as NCCL
//! has no tags, and needs the whole team to connect.

use std::rc::Rc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use super::device::Extents;
use super::wire::{Part, Passage, Standing};
use super::{Claims, Risk};
use crate::buffer::{Memory, Span};
use crate::error::Fallible;
use crate::p2p::DeviceTransfer;
use crate::team::Team;

struct DeviceCarrier {
    team: Rc<Team>,
    memory: Rc<Memory>,
    claims: Claims,
}

impl Team {
    /// For an point-to-point call whose borrowed buffers are ready.
    pub fn gpu_device_transfer(
        self: &Rc<Self>,
        memory: Rc<Memory>,
        claims: Claims,
    ) -> Rc<dyn DeviceTransfer> {
        Rc::new(DeviceCarrier { team: self.clone(), memory, claims })
    }
}

impl DeviceCarrier {
    async fn carry(
        self: Rc<Self>,
        (rank, key, span): (usize, u64, Span),
        pass: impl AsyncFnOnce(&Passage) -> Fallible,
    ) -> Fallible {
        let (team, mut risk) = (&*self.team, Risk::new(&self.team));
        let issuer = team.issuer(&self.claims)?;
        issuer.await_earlier_work(&self.claims).await?;
        risk.expose(self.memory.clone());
        let standing = Standing::new(span, false);
        let extents = Extents::of(&self.claims);
        pass(&Passage { team, issuer, extents, rank, key, standing }).await?;
        risk.pass();
        Ok(())
    }
}

impl DeviceTransfer for DeviceCarrier {
    fn send(
        self: Rc<Self>,
        rank: usize,
        key: u64,
        data: Span,
    ) -> LocalBoxFuture<'static, Fallible> {
        let sending = self.carry((rank, key, data), async move |passage| {
            if passage.collect::<u8>(Part::Answer).await? == 0 {
                return Ok(());
            }
            passage.send(data).await?;
            passage.post(Part::Confirmation, 0_u8).await
        });
        sending.boxed_local()
    }

    fn recv(
        self: Rc<Self>,
        rank: usize,
        key: u64,
        into: Span,
    ) -> LocalBoxFuture<'static, Fallible> {
        let receiving = self.carry((rank, key, into), async move |passage| {
            passage.post(Part::Answer, 1_u8).await?;
            passage.recv(into, false).await?;
            passage.collect::<u8>(Part::Confirmation).await.map(drop)
        });
        receiving.boxed_local()
    }
}
