//! The 64-bit digests from which fingerprints are made.
//!
//! Ranks compare digests, so a digest is part of the protocol, and must not change with the
//! compiler or a dependency. It is therefore computed from postcard's wire format, which is
//! specified, and not through `std::hash::Hash`, which is not. A digest detects mistakes; it is not
//! cryptographic.

use postcard::ser_flavors::Flavor;
use serde::Serialize;

/// The digest of `value`, seeded with the digest `previous` of all that came before it.
pub(crate) fn chain(previous: u64, value: impl Serialize) -> u64 {
    let digest = postcard::serialize_with_flavor(&value, Digest(previous));
    digest.expect("a fingerprint takes any value whose length is known")
}

/// As [`chain`], for one number and in a few instructions.
#[inline]
pub(crate) fn chain_word(previous: u64, word: u64) -> u64 {
    Digest(previous).add(word).finish()
}

/// Strips from a result of `std::any::type_name` all that may differ between compilers, or between
/// two programs that share the type: paths, lifetimes and spacing.
pub(crate) fn plain_type_name(name: &str) -> String {
    let mut plain = String::new();
    let mut is_lifetime = false;
    for word in name.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_') {
        let end = word.trim_start_matches(|it: char| it.is_alphanumeric() || it == '_');
        match (std::mem::replace(&mut is_lifetime, end == "'"), end) {
            (true, ">") if plain.ends_with('<') => drop(plain.pop()),
            (true, ">") => plain.push('>'),
            (true, _) | (_, ":" | "'") => {}
            (false, _) => plain.push_str(word.trim_end()),
        }
    }
    plain.replace(',', ", ").replace(';', "; ")
}

/// The running state of a digest.
#[derive(Clone, Copy, Default)]
pub(crate) struct Digest(u64);

const ODD: u64 = 0x9e37_79b9_7f4a_7c15;

impl Digest {
    /// Mixes a word in. The step is one-to-one in both the state and the word, so inputs that
    /// differ in a single word never have the same digest.
    #[inline]
    #[must_use]
    pub fn add(self, word: u64) -> Digest {
        Digest((self.0 ^ word).wrapping_mul(ODD).rotate_left(29).wrapping_add(ODD))
    }

    #[inline]
    pub fn finish(self) -> u64 {
        let mixed = (self.0 ^ self.0 >> 32).wrapping_mul(ODD);
        mixed ^ mixed >> 32
    }
}

impl Flavor for Digest {
    type Output = u64;

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        *self = self.add(byte.into());
        Ok(())
    }

    fn finalize(self) -> postcard::Result<u64> {
        Ok(self.finish())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn neighbouring_inputs_all_differ() {
        let mut seen = HashSet::new();
        for previous in 0..16 {
            for (a, b) in (0..64).flat_map(|a| (0..64).map(move |b| (a, b))) {
                assert!(seen.insert(chain(chain(0, previous), (1u64 << a, b as u64))));
            }
        }
    }

    #[test]
    fn a_fingerprint_is_that_of_the_specified_bytes() {
        let bytes = [2, b'h', b'i', 1, 2, 0xac, 0x02, 7];
        let expected = bytes.iter().fold(Digest(5), |digest, &byte| digest.add(byte.into()));
        assert_eq!(chain(5, ("hi", Some(&[300_usize, 7][..]))), expected.finish());
    }

    #[test]
    fn a_types_name_is_the_same_however_a_compiler_spells_it() {
        for (spellings, plain) in [
            (["app::model::Pair", "Pair"], "Pair"),
            (["[a::Pair<b::Left, f32>; 3]", "[Pair<Left,f32>;3]"], "[Pair<Left, f32>; 3]"),
            (["core::option::Option<a::View<'_>>", "std::option::Option<View>"], "Option<View>"),
            (["a::View<'_, 'a, &'_ str>", "View<&str>"], "View<&str>"),
        ] {
            assert_eq!(spellings.map(plain_type_name), [plain; 2]);
        }
    }
}
