//! The route through pinned memory, which works between any two ranks.
//!
//! The sender copies a piece to the host and sends it over the host's transport, and the receiver
//! copies it to its device. Several pieces are under way, so that copies overlap with the network.

use super::message::{DeviceMessage, Link, Phase, add_pinned, in_pieces};
use crate::buffer::Span;
use crate::error::Fallible;
use crate::gpu::cuda::{MemoryKind, copy, upload};

/// The length of a piece, and how many are under way at once.
const PIECES: (usize, usize) = (1 << 20, 4);

pub(super) async fn send(message: &DeviceMessage<'_>, data: Span) -> Fallible {
    let Link { thread, extents, .. } = message.link;
    let send_piece = async |index, piece: Span| {
        let downloading = thread.call(move |device| {
            let from = device.address(extents, piece);
            let pinned = device.allocate(MemoryKind::Pinned, piece.len)?;
            // SAFETY: `address` has checked the span, and the pool keeps the pinned buffer.
            unsafe { copy(&device.stream(), from, pinned.address, piece.len) }.map(|()| pinned)
        });
        let (downloaded, memory) = (thread.synchronize(), message.new_memory());
        message.note_submitted(piece.len);
        let span = add_pinned(&memory, &downloading.await?, piece.len);
        downloaded.await?;
        message.send_from_host(Phase::Piece(index), &memory, span).await
    };
    in_pieces(data, PIECES, send_piece).await
}

pub(super) async fn recv(message: &DeviceMessage<'_>, into: Span) -> Fallible {
    let Link { thread, extents, .. } = message.link;
    let recv_piece = async |index, piece: Span| {
        let pinned = thread.call(move |it| Ok(it.allocate(MemoryKind::Pinned, piece.len)?)).await?;
        let (memory, from) = (message.new_memory(), pinned.address);
        let span = add_pinned(&memory, &pinned, piece.len);
        message.recv_on_host(Phase::Piece(index), &memory, span).await?;
        // SAFETY: `address` checks the span, and the pool keeps the pinned buffer.
        thread.launch(move |device, stream| unsafe {
            upload(stream, from, device.address(extents, piece), piece.len)
        });
        message.note_submitted(piece.len);
        thread.synchronize().await
    };
    in_pieces(into, PIECES, recv_piece).await
}
