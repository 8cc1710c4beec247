//! The memory that one fold works on.

use std::ops::Range;

use bytemuck::Pod;

/// The inputs and the output of a fold. Whoever makes a value promises that the memory is valid, so
/// kernels that take one can be safe functions.
pub struct Operands<'a> {
    inputs: &'a [*const u8],
    /// A copy of `inputs.len()`, for the volatile read in `opaque_input_count`.
    count: usize,
    /// The sum of the weights.
    ranks: u64,
    /// How many ranks each input stands for. An empty list means one rank each.
    weights: &'a [u32],
    output: *mut u8,
    bytes: usize,
}

impl<'a> Operands<'a> {
    /// # Safety
    ///
    /// As for [`Reducer::fold`](super::Reducer::fold), for as long as the value lives.
    #[inline(always)]
    pub unsafe fn new(
        inputs: &'a [*const u8],
        weights: Option<&'a [u32]>,
        output: *mut u8,
        bytes: usize,
    ) -> Self {
        debug_assert!((1..=1 << 21).contains(&inputs.len()));
        debug_assert!(weights.is_none_or(|weights| weights.len() == inputs.len()));
        let ranks = weights.map_or(inputs.len() as u64, total);
        Operands {
            inputs,
            count: inputs.len(),
            ranks,
            weights: weights.unwrap_or(&[]),
            output,
            bytes,
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn input_count(&self) -> usize {
        self.count
    }

    /// The number of ranks that the inputs stand for.
    #[inline(always)]
    pub fn ranks(&self) -> u64 {
        self.ranks
    }

    /// The number of inputs, hidden from the optimiser. As a loop's bound, it keeps the compiler
    /// from unrolling the loop, which only adds code, and from vectorising across inputs, which
    /// needs slow gather instructions.
    #[inline(always)]
    pub fn opaque_input_count(&self) -> usize {
        // SAFETY: the pointer comes from a reference.
        unsafe { (&raw const self.count).read_volatile() }
    }

    /// The number of ranks that one input stands for.
    #[inline(always)]
    pub fn weight(&self, input: usize) -> u64 {
        self.weights.get(input).map_or(1, |&weight| weight.into())
    }

    /// # Safety
    ///
    /// The input exists, and `at` is at most [`bytes`](Self::bytes).
    #[inline(always)]
    pub unsafe fn input_at(&self, input: usize, at: usize) -> *const u8 {
        // SAFETY: the caller promises both bounds.
        unsafe { self.inputs.get_unchecked(input).add(at) }
    }

    #[inline(always)]
    pub fn output(&self) -> *mut u8 {
        self.output
    }

    /// The elements at byte `at` of each input.
    pub fn column<T: Pod>(&self, at: usize) -> impl Iterator<Item = T> {
        assert!(at + size_of::<T>() <= self.bytes);
        // SAFETY: the element is in bounds, and any bits are a valid `T`.
        self.inputs.iter().map(move |input| unsafe { input.add(at).cast::<T>().read_unaligned() })
    }

    /// Sets each element in a range of the output's bytes to what `element` gives for its offset.
    pub fn fill<T: Pod>(&self, range: Range<usize>, element: impl Fn(usize) -> T) {
        assert!(range.end <= self.bytes);
        for index in 0..range.len().checked_div(size_of::<T>()).unwrap_or(0) {
            let at = range.start + index * size_of::<T>();
            // SAFETY: the element lies within the range, which is in bounds.
            unsafe { self.output.add(at).cast::<T>().write_unaligned(element(at)) }
        }
    }
}

fn total(weights: &[u32]) -> u64 {
    weights.iter().map(|&weight| u64::from(weight)).sum()
}
