//! Moving bytes between two ranks.

pub(crate) mod shm;
pub(crate) mod ucx;

use std::rc::Rc;

use crate::buffer::{Memory, Span};
use crate::error::Fault;

/// A way to pass messages to some peers, on which the team builds its collectives.
///
/// Messages from one peer with one `key` pair up in the order in which they were started.
/// Dropping a transfer gives it up; it holds on to `memory` if it cannot stop at once.
pub(crate) trait Wire {
    type Transfer: Future<Output = Result<(), TransferError>> + Unpin;

    fn send(&self, key: u64, memory: &Rc<Memory>, data: Span) -> Self::Transfer;

    /// A message of another length is an error. One that is shorter than `into` and at most 16 KiB,
    /// with its envelope, has then been delivered all the same.
    fn recv(&self, key: u64, memory: &Rc<Memory>, into: Span) -> Self::Transfer;
}

/// Why a transfer failed. A wire does not know the peer's rank, which differs from team to team.
#[derive(Debug)]
pub(crate) enum TransferError {
    Lost(String),
    Length { sent: usize, expected: usize },
    Fault(Box<Fault>),
}

impl TransferError {
    pub fn at(self, peer: usize) -> Box<Fault> {
        match self {
            TransferError::Lost(reason) => Box::new(Fault::Lost { peer, reason }),
            TransferError::Length { sent, expected } => {
                Box::new(Fault::Length { peer, sent, expected })
            }
            TransferError::Fault(fault) => fault,
        }
    }
}

impl From<Box<Fault>> for TransferError {
    fn from(fault: Box<Fault>) -> TransferError {
        TransferError::Fault(fault)
    }
}
