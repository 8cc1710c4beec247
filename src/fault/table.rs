//! Tables with a value for each rank, which stay small while most ranks have the same value.
//!
//! The ranks of a large team tell each other such tables in place of their own values. A value only
//! ever rises, so tables can be merged in any order, any number of times.

use std::iter::once;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Holds each rank at which the value changes, with the new value. It begins with the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Table<T>(Vec<(usize, T)>);

pub(crate) type RankSet = Table<bool>;

impl<T: Copy + Default + PartialEq> Table<T> {
    /// A table in which all other ranks have the default.
    pub fn only(ranks: Range<usize>, value: T) -> Table<T> {
        let mut table = Table::default();
        table.push(ranks.start, value);
        table.push(ranks.end, T::default());
        table
    }

    fn push(&mut self, start: usize, value: T) {
        if value != self.before(self.0.len()) {
            self.0.push((start, value));
        }
    }

    /// The value before the change with this index.
    fn before(&self, index: usize) -> T {
        index.checked_sub(1).map_or_else(T::default, |last| self.0[last].1)
    }

    pub fn get(&self, rank: usize) -> T {
        self.before(self.0.partition_point(|change| change.0 <= rank))
    }

    /// Whether all ranks have the default.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Combines two tables rank by rank.
    pub fn zip<U, V>(&self, other: &Table<U>, combine: impl Fn(T, U) -> V) -> Table<V>
    where
        U: Copy + Default + PartialEq,
        V: Copy + Default + PartialEq,
    {
        let (mut result, mut start, mut left, mut right) = (Table::default(), 0, 0, 0);
        while start != usize::MAX {
            let next_left = self.0.get(left).map_or(usize::MAX, |change| change.0);
            let next_right = other.0.get(right).map_or(usize::MAX, |change| change.0);
            let end = next_left.min(next_right);
            if start < end {
                result.push(start, combine(self.before(left), other.before(right)));
            }
            left += usize::from(next_left == end);
            right += usize::from(next_right == end);
            start = end;
        }
        result
    }

    pub fn map<V: Copy + Default + PartialEq>(&self, change: impl Fn(T) -> V) -> Table<V> {
        self.zip(&RankSet::default(), |value, _| change(value))
    }

    /// The stretches of `ranks` that have one value each, in ascending order.
    pub fn runs(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = (Range<usize>, T)> {
        let first = self.0.partition_point(|change| change.0 <= ranks.start);
        let last = self.0.partition_point(|change| change.0 < ranks.end).max(first);
        let run = move |index: usize| {
            let start = if index == first { ranks.start } else { self.0[index - 1].0 };
            let end = if index == last { ranks.end } else { self.0[index].0 };
            (start..end, self.before(index))
        };
        (first..last).chain(once(last)).map(run).filter(|run| !run.0.is_empty())
    }

    /// Those of `ranks` that have this value.
    pub fn find(&self, ranks: Range<usize>, value: T) -> impl DoubleEndedIterator<Item = usize> {
        self.runs(ranks).filter(move |run| run.1 == value).flat_map(|run| run.0)
    }

    /// How many of `ranks` have this value.
    pub fn count(&self, ranks: Range<usize>, value: T) -> usize {
        self.runs(ranks).filter(|run| run.1 == value).map(|run| run.0.len()).sum()
    }
}

impl<T: Copy + Default + Ord> Table<T> {
    /// Gives each rank the greater of its two values. Returns whether that changed anything.
    pub fn merge(&mut self, other: &Table<T>) -> bool {
        if other.is_empty() || other == self {
            return false;
        }
        let merged = self.zip(other, T::max);
        std::mem::replace(self, merged) != *self
    }

    /// As [`merge`](Self::merge), for one rank.
    pub fn raise(&mut self, rank: usize, value: T) -> bool {
        value > self.get(rank) && self.merge(&Table::only(rank..rank + 1, value))
    }

    pub fn highest(&self) -> T {
        self.0.iter().map(|change| change.1).max().unwrap_or_default()
    }
}

impl RankSet {
    pub fn without(&self, rank: usize) -> RankSet {
        self.zip(&RankSet::only(rank..rank + 1, true), |is_in, is_it| is_in && !is_it)
    }
}

/// A table that this rank passes on to the members with which it is connected, once a tick at most.
#[derive(Default)]
pub(super) struct Gossip<T> {
    pub table: Table<T>,
    is_unsent: bool,
}

impl<T: Copy + Default + Ord> Gossip<T> {
    pub fn merge(&mut self, other: &Table<T>) {
        self.is_unsent |= self.table.merge(other);
    }

    pub fn raise(&mut self, rank: usize, value: T) {
        self.is_unsent |= self.table.raise(rank, value);
    }

    /// The table, if it has changed since the last call.
    pub fn take_news(&mut self) -> Option<Table<T>> {
        std::mem::take(&mut self.is_unsent).then(|| self.table.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::Table;
    use crate::random::Random;

    #[test]
    fn a_table_behaves_as_an_array() {
        for mut random in (0..200).map(Random::new) {
            let (mut table, mut array) = (Table::default(), [0; 12]);
            for _ in 0..8 {
                let (start, value, old) = (random.below(12), random.below(4), array);
                let ranks = start..start + 1 + random.below(12 - start);
                array[ranks.clone()].iter_mut().for_each(|it| *it = value.max(*it));
                assert_eq!(table.merge(&Table::only(ranks, value)), array != old);
                assert!((0..12).map(|rank| table.get(rank)).eq(array));
                let part = random.below(13)..random.below(13);
                let expected = part.clone().filter(|&rank| array[rank] == value);
                assert_eq!(table.count(part.clone(), value), expected.clone().count());
                assert!(table.find(part, value).rev().eq(expected.rev()));
            }
        }
    }
}
