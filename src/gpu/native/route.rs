//! Sending and receiving one message, by the route that its two ends agree on.
//!
//! The sender starts with a header that holds the length and the route. For the first long message
//! to a rank, the route is only a proposal: the best one that the sender knows. The two ends then
//! try it, and keep to pinned memory from then on if it does not work. So no route needs a setting.

use bytemuck::{Pod, Zeroable};

use super::message::GpuRoute::{self, Direct, Pinned, Ucx};
use super::message::{DeviceMessage, Phase};
use super::{direct, pinned, ucx};
use crate::buffer::Span;
use crate::error::{Fallible, Fault};

/// Up to this length, pinned memory is the quickest route between processes.
const SHORT: usize = 64 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    len: usize,
    route: u32,
    is_proposal: u32,
}

pub(crate) async fn send(message: &DeviceMessage<'_>, data: Span) -> Fallible {
    let (routes, len) = (&message.link.routes.by_rank, data.len);
    let known = routes.borrow().get(&message.rank).copied();
    let (route, is_proposal) = match known {
        _ if message.is_in_process() => (Direct, false),
        _ if len <= SHORT => (Pinned, false),
        Some(route) => (route, false),
        None if message.peer().shm_peer().is_some() => (Direct, true),
        None if message.peer().reaches_gpus() => (Ucx, true),
        None => (Pinned, false),
    };
    let header = Header { len, route: route as u32, is_proposal: is_proposal.into() };
    message.send_value(Phase::Header, header).await?;
    let route = match route {
        Direct if is_proposal && !direct::propose(message).await? => Pinned,
        Ucx if is_proposal && !ucx::propose(message).await? => Pinned,
        route => route,
    };
    if len > SHORT {
        routes.borrow_mut().insert(message.rank, route);
    }
    message.begin(len);
    match route {
        Direct => direct::send(message, data).await,
        Ucx => ucx::send(message, data).await,
        Pinned => pinned::send(message, data).await,
    }
}

/// Data that `is_only_folded` is read by one fold and nothing else, so it may never reach `into`.
pub(crate) async fn recv(
    message: &DeviceMessage<'_>,
    into: Span,
    is_only_folded: bool,
) -> Fallible {
    let Header { len, route, is_proposal } = message.recv_value(Phase::Header).await?;
    let (peer, is_proposal) = (message.rank, is_proposal != 0);
    if len != into.len {
        return Err(Fault::Length { peer, sent: len, expected: into.len }.into());
    }
    let route = match GpuRoute::from_repr(route as usize) {
        Some(Direct) if is_proposal && !direct::answer_proposal(message).await? => Pinned,
        Some(Ucx) if is_proposal && !ucx::answer_proposal(message).await? => Pinned,
        Some(route) => route,
        None => return Err(Fault::Lost { peer, reason: "it named an unknown route".into() }.into()),
    };
    message.begin(len);
    match route {
        Direct => direct::recv(message, into, is_only_folded).await,
        Ucx => ucx::recv(message, into).await,
        Pinned => pinned::recv(message, into).await,
    }
}
