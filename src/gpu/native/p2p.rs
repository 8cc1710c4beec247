//! The data of a tagged `send` or `recv` on device memory, once the matcher has paired the two.
//!
//! These always take the native path, because NCCL has no tags and needs the whole team to connect.
//! The sender first waits for one byte, which is zero if the receiver discards the message. After
//! the data it sends a confirmation: the receiver may have read the send buffer directly, and must
//! know that the sender had not aborted and reused that buffer meanwhile.

use super::message::{DeviceMessage, Link, Phase};
use super::route;
use crate::buffer::Span;
use crate::error::Fallible;

/// Sends `span` to `rank`, or receives it from `rank`.
pub(crate) async fn transfer(
    link: Link<'_>,
    rank: usize,
    key: u64,
    span: Span,
    is_send: bool,
) -> Fallible {
    let message = &DeviceMessage { link, rank, key, state: Default::default() };
    if !is_send {
        message.send_value(Phase::ClearToSend, 1_u8).await?;
        route::recv(message, span, false).await?;
        message.recv_value::<u8>(Phase::Confirmation).await?;
    } else if message.recv_value::<u8>(Phase::ClearToSend).await? != 0 {
        route::send(message, span).await?;
        message.send_value(Phase::Confirmation, 0_u8).await?;
    }
    Ok(())
}
