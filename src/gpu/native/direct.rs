//! The direct route, between ranks of one host: the receiver's GPU reads the sender's memory.
//!
//! For each piece, the sender waits until its stream has written the data, and then says where that
//! is. The receiver copies from there, waits for its own stream, and sends an acknowledgement. Within
//! a process that is the send buffer itself, and between processes a copy in a staging buffer.

use bytemuck::{Pod, Zeroable};
use cudarc::driver::result;

use super::message::{DeviceMessage, Link, Phase, in_pieces};
use crate::buffer::Span;
use crate::error::Fallible;
use crate::gpu::cuda::{ExportedAddress, MemoryKind, PeerAddress, SharedId};
use crate::gpu::cuda::{copy, copy_between_contexts, gpu_error};
use crate::gpu::device::Device;
use crate::os::{self, MailboxName};

/// The most that one message stages on the device.
const PIECE: usize = 64 << 20;

/// A staging buffer that starts with a random value. It is zeroed if the sender could not make one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Probe {
    staging: SharedId,
    value: [u8; 16],
}

pub(super) async fn propose(message: &DeviceMessage<'_>) -> Fallible<bool> {
    let (mailbox, peer) = (message.recv_value(Phase::Probe(0)).await?, message.rank);
    let staged = message.link.thread.call(move |device| {
        device.peer_memory.readers.insert(peer, mailbox);
        let value = os::random();
        let Ok(staging) = device.peer_memory.stage_for(peer, value.len()) else { return Ok(None) };
        let (address, stream) = (staging.mapping.address, device.stream());
        // SAFETY: the buffer is long enough, and a copy from pageable memory has read that on return.
        unsafe { result::memcpy_htod_async(address, &value, stream.cu_stream()) }
            .map_err(gpu_error)?;
        Ok(Some((Probe { staging: staging.id, value }, staging)))
    });
    let staged = staged.await?;
    message.link.thread.synchronize().await?;
    message.send_value(Phase::Probe(1), staged.as_ref().map_or(Probe::zeroed(), |it| it.0)).await?;
    Ok(message.recv_value::<u8>(Phase::Probe(2)).await? == 1)
}

/// Mapping fails if the sender's GPU is hidden from this process, or if there is no peer access. With
/// an IOMMU in the way it can succeed and yet read garbage, so the probe's value must come back.
pub(super) async fn answer_proposal(message: &DeviceMessage<'_>) -> Fallible<bool> {
    let thread = message.link.thread;
    let mailbox = thread.call(|it| Ok(it.peer_memory.mailbox().map(|it| it.name).ok())).await?;
    message.send_value(Phase::Probe(0), mailbox.unwrap_or(MailboxName::zeroed())).await?;
    let probe: Probe = message.recv_value(Phase::Probe(1)).await?;
    let works = mailbox.is_some()
        && thread.call(move |it| Ok(read_probe(it, probe) == Some(probe.value))).await?;
    message.send_value(Phase::Probe(2), u8::from(works)).await?;
    Ok(works)
}

/// Copies to this GPU first, as a message does.
fn read_probe(device: &mut Device, probe: Probe) -> Option<[u8; 16]> {
    let (from, mut value) = (device.peer_memory.map(probe.staging).ok()?, [0; 16]);
    let own = device.allocate(MemoryKind::Device, value.len()).ok()?;
    let stream = device.stream();
    // SAFETY: the device keeps both buffers, and a copy to pageable memory has ended on return.
    unsafe {
        copy(&stream, from, own.address, value.len()).ok()?;
        result::memcpy_dtoh_async(&mut value, own.address, stream.cu_stream()).ok()?;
    }
    Some(value)
}

pub(super) async fn send(message: &DeviceMessage<'_>, data: Span) -> Fallible {
    match message.is_in_process() {
        _ if data.is_empty() => Ok(()),
        true => send_in_place(message, data).await,
        false => in_pieces(data, (PIECE, 1), |index, it| send_staged(message, index, it)).await,
    }
}

pub(super) async fn recv(
    message: &DeviceMessage<'_>,
    into: Span,
    is_only_folded: bool,
) -> Fallible {
    match message.is_in_process() {
        _ if into.is_empty() => Ok(()),
        true => recv_in_place(message, into, is_only_folded).await,
        false => in_pieces(into, (PIECE, 1), |index, it| recv_staged(message, index, it)).await,
    }
}

async fn send_staged(message: &DeviceMessage<'_>, index: usize, data: Span) -> Fallible {
    let (Link { thread, extents, .. }, peer) = (message.link, message.rank);
    let staging = thread.call(move |device| {
        let (from, staging) =
            (device.address(extents, data), device.peer_memory.stage_for(peer, data.len)?);
        // SAFETY: `address` has checked the span, and the device keeps the staging buffer.
        unsafe { copy(&device.stream(), from, staging.mapping.address, data.len) }?;
        Ok(staging)
    });
    let written = thread.synchronize();
    let staging = staging.await?;
    message.note_submitted(data.len);
    written.await?;
    message.send_value(Phase::Piece(index), staging.id).await?;
    message.recv_value::<u8>(Phase::Ack(index)).await.map(drop)
}

async fn recv_staged(message: &DeviceMessage<'_>, index: usize, into: Span) -> Fallible {
    let (staging, link) = (message.recv_value(Phase::Piece(index)).await?, message.link);
    let extents = link.extents;
    link.thread.launch(move |device, stream| {
        let from = device.peer_memory.map(staging)?;
        // SAFETY: the sender's piece is as long as this one, and the mapping keeps it allocated.
        unsafe { copy(stream, from, device.address(extents, into), into.len) }
    });
    message.note_submitted(into.len);
    link.thread.synchronize().await?;
    message.send_value(Phase::Ack(index), 0_u8).await
}

async fn send_in_place(message: &DeviceMessage<'_>, data: Span) -> Fallible {
    let Link { thread, extents, .. } = message.link;
    let exporting = thread.call(move |it| Ok(it.peer_memory.export(it.address(extents, data))));
    let written = thread.synchronize();
    let exported = exporting.await?;
    message.set_being_read(true);
    message.note_submitted(data.len);
    written.await?;
    message.send_value(Phase::Piece(0), exported).await?;
    message.recv_value::<u8>(Phase::Ack(0)).await?;
    message.set_being_read(false);
    Ok(())
}

/// The copy is first only recorded as a deferred receive. With `may_defer`, the algorithm then gets
/// a chance to submit its fold, which reads the peer's memory and so makes the copy unnecessary.
async fn recv_in_place(message: &DeviceMessage<'_>, into: Span, may_defer: bool) -> Fallible {
    let exported: ExportedAddress = message.recv_value(Phase::Piece(0)).await?;
    let (Link { group, thread, extents, .. }, peer) = (message.link, message.rank);
    thread.submit(move |device| {
        let address = device.address(extents, into);
        let PeerAddress { address: from, other_context } = device.import(&exported, peer)?;
        let Some(context) = other_context else {
            device.deferred_receives.insert(address, from);
            return Ok(());
        };
        // SAFETY: the sender's data is as long as this span, and the import keeps it allocated.
        unsafe { copy_between_contexts(&device.stream(), (from, context), address, into.len) }
    });
    if may_defer {
        message.note_submitted(into.len);
        group.executor().yield_now().await;
    }
    thread.submit(move |device| {
        let address = device.address(extents, into);
        let Some(from) = device.deferred_receives.remove(&address) else { return Ok(()) };
        // SAFETY: the sender's data is as long as this span, and the import keeps it allocated.
        unsafe { copy(&device.stream(), from, address, into.len) }
    });
    message.note_submitted(if may_defer { 0 } else { into.len });
    thread.synchronize().await?;
    message.send_value(Phase::Ack(0), 0_u8).await
}
