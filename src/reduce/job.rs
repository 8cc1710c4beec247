//! The memory that one fold works on.

use std::ops::Range;

use bytemuck::Pod;

/// The arguments of a fold. To hold one is to know that its memory can be used.
pub struct Job<'a> {
    inputs: &'a [*const u8],
    /// The number of inputs again, at an address of its own.
    count: usize,
    /// The sum of the weights.
    ranks: u64,
    /// Empty for all ones.
    weights: &'a [u32],
    output: *mut u8,
    bytes: usize,
}

impl<'a> Job<'a> {
    /// # Safety
    ///
    /// As for [`Reducer::fold`](super::Reducer::fold), for as long as the job lives.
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
        Job { inputs, count: inputs.len(), ranks, weights: weights.unwrap_or(&[]), output, bytes }
    }

    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn inputs(&self) -> usize {
        self.count
    }

    /// The number of ranks that the inputs stand for.
    #[inline(always)]
    pub fn ranks(&self) -> u64 {
        self.ranks
    }

    /// As a loop's bound, this keeps the compiler from unrolling the loop, which only adds code,
    /// and from vectorising across inputs, which takes gathers.
    #[inline(always)]
    pub fn inputs_opaquely(&self) -> usize {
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
    /// The input exists, and `at` is within the job's bytes.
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

    /// Sets each element in a range of bytes of the output to `element(its offset)`.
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
