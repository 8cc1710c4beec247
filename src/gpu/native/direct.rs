//! The direct route, between ranks of one host: the receiver's GPU reads the sender's memory.
//!
//! For each piece, the sender waits until its stream has written the data, and then sends the
//! address. The receiver copies from there, waits for its own stream, and sends an acknowledgement.
//! If CUDA IPC cannot map the send buffer, the sender first copies the piece to memory that it can.

use super::message::{DeviceMessage, Link, Phase, in_pieces};
use crate::buffer::Span;
use crate::error::Fallible;
use crate::gpu::cuda::{ExportedAddress, MemoryKind, PeerAddress, copy, copy_between_contexts};

/// The most that one message stages on the device.
const PIECE: usize = 64 << 20;

pub(super) async fn propose(message: &DeviceMessage<'_>) -> Fallible<bool> {
    let probe = message.link.thread.call(|device| Ok(device.export_probe()?));
    message.send_value(Phase::Probe(0), probe.await?).await?;
    Ok(message.recv_value::<u8>(Phase::Probe(1)).await? == 1)
}

/// Mapping fails if the sender's GPU is hidden from this process, or if there is no peer access.
pub(super) async fn answer_proposal(message: &DeviceMessage<'_>) -> Fallible<bool> {
    let (probe, peer) = (message.recv_value(Phase::Probe(0)).await?, message.rank);
    let works = message.link.thread.call(move |it| Ok(it.import(&probe, peer).is_ok())).await?;
    message.send_value(Phase::Probe(1), u8::from(works)).await?;
    Ok(works)
}

pub(super) async fn send(message: &DeviceMessage<'_>, data: Span) -> Fallible {
    in_pieces(data, (PIECE, 1), |index, piece| send_piece(message, index, piece)).await
}

pub(super) async fn recv(
    message: &DeviceMessage<'_>,
    into: Span,
    is_only_folded: bool,
) -> Fallible {
    let may_defer = is_only_folded && into.len <= PIECE;
    in_pieces(into, (PIECE, 1), |index, piece| recv_piece(message, index, piece, may_defer)).await
}

async fn send_piece(message: &DeviceMessage<'_>, index: usize, data: Span) -> Fallible {
    let (Link { thread, extents, .. }, is_in_process) = (message.link, message.is_in_process());
    let exporting = thread.call(move |device| {
        let address = device.address(extents, data);
        let exported = device.export(address)?;
        if is_in_process || exported.is_mappable() {
            return Ok((exported, None));
        }
        let staging = device.allocate(MemoryKind::Device, data.len)?;
        // SAFETY: `address` has checked the span, and the pool keeps the staging buffer.
        unsafe { copy(&device.stream(), address, staging.address, data.len) }?;
        Ok((device.export(staging.address)?, Some(staging)))
    });
    let written = thread.synchronize();
    let (exported, staging) = exporting.await?;
    message.set_being_read(staging.is_none());
    message.note_submitted(data.len);
    written.await?;
    message.send_value(Phase::Piece(index), exported).await?;
    message.recv_value::<u8>(Phase::Ack(index)).await?;
    message.set_being_read(false);
    Ok(())
}

/// The copy is first only recorded as a deferred receive. With `may_defer`, the algorithm then gets
/// a chance to submit its fold, which reads the peer's memory and so makes the copy unnecessary.
async fn recv_piece(
    message: &DeviceMessage<'_>,
    index: usize,
    into: Span,
    may_defer: bool,
) -> Fallible {
    let exported: ExportedAddress = message.recv_value(Phase::Piece(index)).await?;
    let (Link { group, thread, extents, .. }, peer) = (message.link, message.rank);
    thread.submit(move |device| {
        let address = device.address(extents, into);
        let PeerAddress { address: from, other_context } = device.import(&exported, peer)?;
        let Some(context) = other_context else {
            device.deferred_receives.insert(address, from);
            return Ok(());
        };
        // SAFETY: the sender's piece is as long as this one, and the import keeps it allocated.
        unsafe { copy_between_contexts(&device.stream(), (from, context), address, into.len) }
    });
    if may_defer {
        message.note_submitted(into.len);
        group.executor().yield_now().await;
    }
    thread.submit(move |device| {
        let address = device.address(extents, into);
        let Some(from) = device.deferred_receives.remove(&address) else { return Ok(()) };
        // SAFETY: the sender's piece is as long as this one, and the import keeps it allocated.
        unsafe { copy(&device.stream(), from, address, into.len) }
    });
    message.note_submitted(if may_defer { 0 } else { into.len });
    thread.synchronize().await?;
    message.send_value(Phase::Ack(index), 0_u8).await
}
