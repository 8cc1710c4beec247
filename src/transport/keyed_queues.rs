//! First-in, first-out queues by key, as message matching needs them.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

/// A key's oldest item is held inline, so the usual single one allocates nothing.
pub(crate) struct Queues<T> {
    by_key: FxHashMap<u64, (T, VecDeque<T>)>,
    len: usize,
}

impl<T> Default for Queues<T> {
    fn default() -> Self {
        Queues { by_key: FxHashMap::default(), len: 0 }
    }
}

impl<T> Queues<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn has(&self, key: u64) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn push(&mut self, key: u64, item: T) {
        self.len += 1;
        match self.by_key.entry(key) {
            Entry::Occupied(mut queue) => queue.get_mut().1.push_back(item),
            Entry::Vacant(place) => drop(place.insert((item, VecDeque::new()))),
        }
    }

    pub fn pop(&mut self, key: u64) -> Option<T> {
        let Entry::Occupied(mut queue) = self.by_key.entry(key) else { return None };
        self.len -= 1;
        Some(match queue.get_mut().1.pop_front() {
            Some(next) => std::mem::replace(&mut queue.get_mut().0, next),
            None => queue.remove().0,
        })
    }

    pub fn remove(&mut self, key: u64, item: &T)
    where
        T: PartialEq,
    {
        let all: Vec<T> = std::iter::from_fn(|| self.pop(key)).collect();
        all.into_iter().filter(|other| other != item).for_each(|other| self.push(key, other));
    }
}
