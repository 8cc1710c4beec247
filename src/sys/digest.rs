//! Fingerprints that ranks compare. They are part of the protocol, so unlike the hashers of `std`
//! and of the hash-table crates they must not change with a compiler or a dependency.

use std::hash::{Hash, Hasher};

/// A 64-bit fingerprint of `value` that follows from `previous`.
#[inline]
pub(crate) fn chain(previous: u64, value: impl Hash) -> u64 {
    let mut digest = Digest(previous);
    value.hash(&mut digest);
    digest.finish()
}

#[derive(Default)]
pub(crate) struct Digest(u64);

const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

impl Hasher for Digest {
    /// One-to-one in the state and in the word, so a single differing word never cancels out.
    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.0 = (self.0 ^ word).wrapping_mul(ODD).rotate_left(29).wrapping_add(ODD);
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }

    #[inline]
    fn write_u8(&mut self, byte: u8) {
        self.write_u64(byte.into());
    }

    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.write_u64(u64::from_le_bytes(word));
        }
    }

    #[inline]
    fn finish(&self) -> u64 {
        let mixed = (self.0 ^ self.0 >> 32).wrapping_mul(ODD);
        mixed ^ mixed >> 32
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::chain;

    #[test]
    fn neighbouring_inputs_all_differ() {
        let mut seen = HashSet::new();
        for previous in 0..16 {
            for (a, b) in (0..64).flat_map(|a| (0..64).map(move |b| (a, b))) {
                assert!(seen.insert(chain(chain(0, previous), (1u64 << a, b as u64))));
            }
        }
    }
}
