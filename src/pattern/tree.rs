//! The k-nomial tree.

use super::rounds::Hop;
use super::{Ring, rounds};

/// One rank's node in a k-nomial tree.
///
/// Write each rank's place in base `radix`. Clearing the lowest nonzero digit gives the place of
/// its parent, so a subtree is a run of consecutive places that starts with its own root. With
/// radix 2 this is the binomial tree.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tree {
    pub parent: Option<usize>,
    /// The number of ranks in this node's subtree, itself among them.
    pub len: usize,
    ring: Ring,
    radix: usize,
}

impl Tree {
    pub fn new(ring: Ring, root: usize, radix: usize) -> Tree {
        let radix = radix.min(ring.size).max(2);
        let place = ring.behind(root);
        if place == 0 {
            return Tree { parent: None, len: ring.size, ring, radix };
        }
        let mut reach = 1;
        while place.is_multiple_of(reach * radix) {
            reach *= radix;
        }
        let parent = ring.behind(place % (reach * radix));
        Tree { parent: Some(parent), len: reach.min(ring.size - place), ring, radix }
    }

    pub fn is_leaf(self) -> bool {
        self.len == 1
    }

    /// Each child's rank, and where its subtree lies within this one. The nearest comes first.
    pub fn children(self) -> impl DoubleEndedIterator<Item = (usize, Hop)> {
        let hops = rounds(self.len, self.radix).flat_map(|round| round.hops());
        hops.map(move |hop| (self.ring.ahead(hop.offset), hop))
    }

    /// The children's ranks: the largest subtree first, and of equal ones the nearest.
    pub fn largest_first(self) -> impl Iterator<Item = usize> {
        let hops = rounds(self.len, self.radix).rev().flat_map(|round| round.hops());
        hops.map(move |hop| self.ring.ahead(hop.offset))
    }

    /// The most children that any node of the tree has: those of the root.
    pub fn most_children(self) -> usize {
        Tree { len: self.ring.size, ..self }.children().count()
    }
}
