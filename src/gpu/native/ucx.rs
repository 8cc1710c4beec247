//! The route through UCX, from device memory to device memory, if UCX was built for CUDA.
//!
//! The transfer uses the device's own [worker](crate::gpu::ucx), which the launch thread polls. UCX
//! knows nothing of streams, so each end first waits for its stream. Afterwards the ends exchange
//! acknowledgements, because one may need the other's worker to make progress until then.

use std::pin::pin;

use futures::future::{select, try_join};

use super::message::{DeviceMessage, Link, Phase};
use crate::buffer::Span;
use crate::digest;
use crate::error::Fallible;
use crate::gpu::thread::{Polling, SharedDevice};
use crate::gpu::ucx::DeviceWorker;

/// The receiver accepts with the address of its worker, and declines with an empty one.
pub(super) async fn propose(message: &DeviceMessage<'_>) -> Fallible<bool> {
    let len: u16 = message.recv_value(Phase::Probe(0)).await?;
    if len > 0 {
        let (rank, address) =
            (message.rank, message.recv_bytes(Phase::Probe(1), len.into()).await?);
        message.link.thread.submit(move |it| it.ucx().map(|ucx| ucx.add_peer(rank, address)));
    }
    Ok(len > 0)
}

pub(super) async fn answer_proposal(message: &DeviceMessage<'_>) -> Fallible<bool> {
    let address = match message.peer().reaches_gpus() {
        true => message.link.thread.call(|device| Ok(device.ucx()?.address()?)).await?,
        false => Vec::new(),
    };
    let len = u16::try_from(address.len()).unwrap_or(0);
    message.send_value(Phase::Probe(0), len).await?;
    if len > 0 {
        message.send_bytes(Phase::Probe(1), &address).await?;
    }
    Ok(len > 0)
}

pub(super) async fn send(message: &DeviceMessage<'_>, data: Span) -> Fallible {
    let (Link { group, thread, extents, .. }, rank) = (message.link, message.rank);
    let (written, tag) = (thread.synchronize(), tag(message, group.rank));
    message.set_being_read(true);
    message.note_submitted(data.len);
    written.await?;
    thread.has_used_ucx.set(true);
    thread.submit(move |device| {
        let from = device.address(extents, data);
        // SAFETY: `address` has checked the span, which is kept until the transfer or the device
        // ends.
        device.ucx().map(|worker| unsafe { worker.send(rank, tag, from, data.len) })
    });
    wait_for_transfer(message, tag).await?;
    message.set_being_read(false);
    exchange_acks(message).await
}

pub(super) async fn recv(message: &DeviceMessage<'_>, into: Span) -> Fallible {
    let (Link { thread, extents, .. }, tag) = (message.link, tag(message, message.rank));
    thread.synchronize().await?;
    thread.has_used_ucx.set(true);
    thread.submit(move |device| {
        let address = device.address(extents, into);
        // SAFETY: as in `send`.
        device.ucx().map(|worker| unsafe { worker.recv(tag, address, into.len) })
    });
    wait_for_transfer(message, tag).await?;
    message.note_submitted(into.len);
    exchange_acks(message).await
}

fn tag(message: &DeviceMessage, sender: usize) -> u64 {
    digest::chain(message.key, sender)
}

async fn wait_for_transfer(message: &DeviceMessage<'_>, tag: u64) -> Fallible {
    let rank = message.rank;
    let look = move |shared: &SharedDevice| progress(shared, |it| it.take_outcome(tag, rank));
    message.link.thread.poll(Polling::Spin, look).await?
}

async fn exchange_acks(message: &DeviceMessage<'_>) -> Fallible {
    let acks =
        try_join(message.send_value(Phase::Ack(0), 0_u8), message.recv_value::<u8>(Phase::Ack(0)));
    let polling = message.link.thread.poll(Polling::Spin, |shared| progress(shared, |_| None));
    select(pin!(async { acks.await.map(drop) }), pin!(polling)).await.factor_first().0
}

fn progress<T>(shared: &SharedDevice, look: impl FnOnce(&mut DeviceWorker) -> T) -> Fallible<T> {
    let mut device = shared.lock()?;
    device.check()?;
    let worker = device.ucx()?;
    if worker.progress() {
        shared.note_progress();
    }
    Ok(look(worker))
}
