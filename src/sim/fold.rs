//! Operators for the simulator, over elements that remember how they came about.

use bytemuck::{Pod, Zeroable};

use crate::random::scramble;

/// Twelve bytes, so that no cut at a power of two is right by luck.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Element {
    pub value: u64,
    /// How many ranks' values it combines.
    pub ranks: u16,
    /// The longest chain of folds behind it.
    pub roundings: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fold {
    /// A wrapping sum: exact, however it is grouped.
    Sum,
    /// A weighted mean of `f64`.
    Mean,
    /// A hash that changes with the order, the grouping and the weights of the parts.
    Trace,
}

impl Fold {
    /// A rank's own value.
    pub fn element(self, random: u64) -> Element {
        let value = if self == Fold::Mean { ((random % 1000) as f64).to_bits() } else { random };
        Element { value, ranks: 1, roundings: 0 }
    }

    /// Folds vectors, given as bytes, element by element.
    pub fn vectors(self, parts: &[&[u8]]) -> Vec<u8> {
        let parts: Vec<_> = parts.iter().map(|part| elements(part)).collect();
        let column = |index: usize| self.apply(parts.iter().map(|part| part[index]));
        bytemuck::cast_slice(&Vec::from_iter((0..parts[0].len()).map(column))).to_vec()
    }

    fn apply(self, parts: impl Iterator<Item = Element>) -> Element {
        let mut result = Element::zeroed();
        for Element { value, ranks, roundings } in parts {
            result.ranks += ranks;
            result.roundings = (roundings + 1).max(result.roundings);
            result.value = match self {
                Fold::Sum => value.wrapping_add(result.value),
                Fold::Trace => scramble(scramble(result.value ^ u64::from(ranks)) ^ value),
                Fold::Mean => {
                    let (mean, share) = (f64::from_bits(result.value), f64::from(ranks));
                    (mean + (f64::from_bits(value) - mean) * share / f64::from(result.ranks))
                        .to_bits()
                }
            };
        }
        result
    }

    /// Whether two results are the same, for all that another grouping may change.
    pub fn agree(self, left: Element, right: Element) -> bool {
        left.ranks == right.ranks
            && match self {
                Fold::Sum => left.value == right.value,
                Fold::Mean => {
                    (f64::from_bits(left.value) - f64::from_bits(right.value)).abs() < 1e-9
                }
                Fold::Trace => true,
            }
    }
}

pub fn elements(bytes: &[u8]) -> &[Element] {
    bytemuck::cast_slice(bytes)
}
