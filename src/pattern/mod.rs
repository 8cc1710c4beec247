//! Communication patterns: which ranks exchange data in which round. Nothing here moves data.
//!
//! The patterns count ranks by their *place*, which is a rank's distance ahead of the root (MPICH's
//! relative rank). So one pattern serves for every root.

mod groups;
mod hosts;
mod relays;
mod ring;
mod rounds;
mod tree;

pub(crate) use groups::Groups;
pub(crate) use hosts::Hosts;
pub(crate) use relays::Relays;
pub(crate) use ring::Ring;
pub(crate) use rounds::rounds;
pub(crate) use tree::Tree;

/// A rank that holds a partial result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub rank: usize,
    /// How many ranks' values the partial result combines.
    pub weight: usize,
}

impl Member {
    /// A rank that holds only its own value.
    pub fn alone(rank: usize) -> Member {
        Member { rank, weight: 1 }
    }
}
