//! A [message](super::wire) that UCX takes from device memory to device memory, on the issuer's thread.

use std::pin::pin;

use futures::future::{select, try_join};

use super::device::Device;
use super::issuer::{Pace, Station};
use super::wire::{Part, Passage};
use crate::buffer::Span;
use crate::digest;
use crate::error::Fallible;
use crate::transport::ucx::DeviceWorker;

impl Device {
    fn ucx(&mut self) -> Fallible<&mut DeviceWorker> {
        let worker = self.ucx.take().map_or_else(|| DeviceWorker::new(&self.config), Ok)?;
        Ok(self.ucx.insert(worker))
    }
}

impl Station {
    fn progress_ucx<T>(&self, look: impl FnOnce(&mut DeviceWorker) -> T) -> Fallible<T> {
        let mut device = self.device()?;
        device.check()?;
        let worker = device.ucx()?;
        if worker.progress() {
            self.stir();
        }
        Ok(look(worker))
    }
}

impl Passage<'_> {
    /// The receiver accepts with the address of its worker.
    pub async fn propose_ucx(&self) -> Fallible<bool> {
        let len: u16 = self.collect(Part::Trial(0)).await?;
        if len > 0 {
            let (rank, address) =
                (self.rank, self.collect_bytes(Part::Trial(1), len.into()).await?);
            self.issuer.tell(move |device| device.ucx().map(|it| it.introduce(rank, address)));
        }
        Ok(len > 0)
    }

    pub async fn consider_ucx(&self) -> Fallible<bool> {
        let address = match self.peer().reaches_gpus() {
            true => self.issuer.ask(|device| Ok(device.ucx()?.address()?)).await?,
            false => Vec::new(),
        };
        let len = u16::try_from(address.len()).unwrap_or(0);
        self.post(Part::Trial(0), len).await?;
        if len > 0 {
            self.post_bytes(Part::Trial(1), &address).await?;
        }
        Ok(len > 0)
    }

    pub async fn send_through_ucx(&self, data: Span) -> Fallible {
        let (extents, rank, tag) = (self.extents, self.rank, self.tag(self.team.rank));
        let written = self.issuer.flush();
        self.standing.is_lent.set(true);
        self.settle(data.len);
        written.await?;
        self.team.gpu.is_open_to_ucx.set(true);
        self.issuer.tell(move |device| {
            let from = device.address(extents, data);
            // SAFETY: the span was checked, and is kept until the message or the device has ended.
            device.ucx().map(|worker| unsafe { worker.send(rank, tag, from, data.len) })
        });
        self.await_transfer(tag).await?;
        self.standing.is_lent.set(false);
        self.await_other_end().await
    }

    pub async fn recv_through_ucx(&self, into: Span) -> Fallible {
        let (extents, tag) = (self.extents, self.tag(self.rank));
        // UCX knows nothing of the work on the stream, which may still be using the span.
        self.issuer.flush().await?;
        self.team.gpu.is_open_to_ucx.set(true);
        self.issuer.tell(move |device| {
            let address = device.address(extents, into);
            // SAFETY: as for a send.
            device.ucx().map(|worker| unsafe { worker.recv(tag, address, into.len) })
        });
        self.await_transfer(tag).await?;
        self.settle(into.len);
        self.await_other_end().await
    }

    fn tag(&self, sender: usize) -> u64 {
        digest::chain(Part::Piece(0).under(self.key), sender)
    }

    async fn await_transfer(&self, tag: u64) -> Fallible {
        let rank = self.rank;
        let look =
            move |station: &Station| station.progress_ucx(|worker| worker.outcome(tag, rank));
        self.issuer.watch(Pace::Eager, look).await?
    }

    /// The other end may need this one's worker to go on, though the transfer has ended here.
    async fn await_other_end(&self) -> Fallible {
        let receipts =
            try_join(self.post(Part::Receipt(0), 0_u8), self.collect::<u8>(Part::Receipt(0)));
        let serving = self.issuer.watch(Pace::Eager, |station| station.progress_ucx(|_| None));
        select(pin!(async { receipts.await.map(drop) }), pin!(serving)).await.factor_first().0
    }
}
