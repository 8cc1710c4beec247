//! Seeded random choices, for the simulators of collectives and of faults.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

pub struct Random(TestRng);

impl Random {
    pub fn new(seed: u64) -> Random {
        let words = [scramble(seed), scramble(!seed)];
        Random(TestRng::from_seed(RngAlgorithm::XorShift, bytemuck::bytes_of(&words)))
    }

    pub fn number(&mut self) -> u64 {
        self.0.next_u64()
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.number() as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }
}

/// A hash that takes neighbouring numbers far apart.
pub fn scramble(number: u64) -> u64 {
    let product = u128::from(number ^ 0x5555_5555_5555_5555) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}
