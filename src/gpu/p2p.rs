//! The data of a tagged `send` or `recv` on device memory, once the matcher has paired the two.
//!
//! These always take the native path, because NCCL has no tags and needs the whole team to connect.
//! After the data the sender sends a confirmation. The receiver may have read the send buffer
//! directly, and must know that the sender had not aborted and reused that buffer meanwhile.

use std::rc::Rc;

use futures::future::LocalBoxFuture;

use super::call::{Extents, Locations};
use super::cuda::copy;
use super::native::{DeviceMessage, Link, Phase, route};
use super::team::TeamGpu;
use super::thread::AbortGuard;
use crate::buffer::{Memory, Span};
use crate::error::Fallible;
use crate::p2p::DeviceTransfer;

/// A `send`, `recv` or `sendrecv` on device memory.
pub(super) struct TaggedCall {
    pub gpu: Rc<TeamGpu>,
    pub memory: Rc<Memory>,
    pub extents: Extents,
    pub locations: Locations,
}

impl TaggedCall {
    /// Runs `transfer` once the call's buffers are ready, and quarantines them if it does not
    /// finish.
    fn run(
        self: Rc<Self>,
        transfer: impl AsyncFnOnce(Link) -> Fallible + 'static,
    ) -> LocalBoxFuture<'static, Fallible> {
        Box::pin(async move {
            let TaggedCall { gpu, memory, extents, locations } = &*self;
            let thread = gpu.start_thread(locations)?;
            let mut guard = AbortGuard::new(thread);
            thread.wait_for_buffers(locations).await?;
            guard.protect(memory, false);
            transfer(Link { group: &gpu.group, thread, routes: &gpu.routes, extents: *extents })
                .await?;
            guard.disarm();
            Ok(())
        })
    }
}

impl DeviceTransfer for TaggedCall {
    fn send(
        self: Rc<Self>,
        rank: usize,
        key: u64,
        data: Span,
    ) -> LocalBoxFuture<'static, Fallible> {
        self.run(async move |link| {
            let message = DeviceMessage { link, rank, key, state: Rc::default() };
            route::send(&message, data).await?;
            message.send_value(Phase::Confirmation, 0_u8).await
        })
    }

    fn recv(
        self: Rc<Self>,
        rank: usize,
        key: u64,
        into: Span,
    ) -> LocalBoxFuture<'static, Fallible> {
        self.run(async move |link| {
            let message = DeviceMessage { link, rank, key, state: Rc::default() };
            route::recv(&message, into, false).await?;
            message.recv_value::<u8>(Phase::Confirmation).await.map(drop)
        })
    }

    fn address(&self, span: Span) -> u64 {
        self.extents.0[span.region.0].0 + span.offset as u64
    }

    fn copy(
        self: Rc<Self>,
        (dropped, from): (Rc<Memory>, u64),
        into: Span,
    ) -> LocalBoxFuture<'static, Fallible> {
        self.run(async move |Link { thread, extents, .. }| {
            let mut guard = AbortGuard::new(thread);
            guard.protect(&dropped, false);
            // SAFETY: the message is as long as `into`, and the guards keep both buffers.
            thread.launch(move |it, stream| unsafe {
                copy(stream, from, it.address(extents, into), into.len)
            });
            thread.synchronize().await.map(|()| guard.disarm())
        })
    }
}
