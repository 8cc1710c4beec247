//! Seeded numbers, which are the same on every rank and in every run.

use std::hash::{DefaultHasher, Hash, Hasher};

/// A number that depends on nothing but `seed`.
pub fn number(seed: impl Hash) -> usize {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish() as usize
}

/// A length in `low..=high`, as likely to be in one octave as in another.
pub fn length(seed: impl Hash, low: usize, high: usize) -> usize {
    let fraction = (number(seed) % 10_001) as f64 / 10_000.0;
    (low as f64 * (high as f64 / low as f64).powf(fraction)) as usize
}

/// `len` elements that repeat `period`.
pub fn repeated<T: Copy>(period: &[T], len: usize) -> Vec<T> {
    let mut elements = period.repeat(len.div_ceil(period.len().max(1)));
    elements.truncate(len);
    elements
}

/// Bytes with a prime period, which are quick to make however many.
pub fn bytes(seed: impl Hash, len: usize) -> Vec<u8> {
    let seed = number(seed);
    repeated(&Vec::from_iter((0..len.min(251)).map(|index| number((seed, index)) as u8)), len)
}
