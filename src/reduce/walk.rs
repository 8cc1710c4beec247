//! The one loop behind every built-in operator.
//!
//! It takes a row of lanes from each input in turn, keeps the running totals in registers, and
//! stores them only after the last input. A lane never sees its neighbours, so the result does not
//! depend on how elements fall into rows. The compiler turns each row into vector instructions.

use std::ops::Range;

use bytemuck::Pod;

use super::isa::{Baseline, Isa};

/// The arguments of a fold. To hold one is to know that its memory can be used.
pub struct Job<'a> {
    inputs: &'a [*const u8],
    weights: Option<&'a [u32]>,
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
        Job { inputs, weights, output, bytes }
    }

    #[inline(always)]
    pub fn inputs(&self) -> usize {
        self.inputs.len()
    }

    #[inline(always)]
    pub fn weights(&self) -> Option<&'a [u32]> {
        self.weights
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

/// What an operator does to a row of `N` lanes.
pub trait Rule {
    type Element: Pod;
    /// The running result of a lane.
    type Total: Pod;
    /// What the rule works out once for a job.
    type Setup: Copy;

    fn setup(job: &Job) -> Self::Setup;

    /// Turns a row of input number `input` into totals.
    fn enter<const N: usize>(
        isa: impl Isa,
        row: [Self::Element; N],
        job: &Job,
        input: usize,
    ) -> [Self::Total; N];

    fn combine(left: Self::Total, right: Self::Total) -> Self::Total;

    /// Turns totals into results, or gives `None` to have the row [redone](Rule::redo).
    fn leave<const N: usize>(
        isa: impl Isa,
        totals: [Self::Total; N],
        setup: Self::Setup,
    ) -> Option<[Self::Element; N]>;

    /// Folds a range of bytes that `leave` has turned down.
    fn redo(_job: &Job, _range: Range<usize>) {}
}

/// Applies `change` to each lane. Unlike `array::map`, it is sure to be inlined, and it is quick in
/// an unoptimised build.
#[inline(always)]
pub fn map<A: Copy, B: Copy, const N: usize>(row: [A; N], change: impl Fn(A) -> B) -> [B; N] {
    let mut changed = [change(row[0]); N];
    let mut lane = 1;
    while lane < N {
        changed[lane] = change(row[lane]);
        lane += 1;
    }
    changed
}

/// Folds a job in blocks of `ROWS` rows of `N` lanes, then in single rows, then the rest.
#[inline(always)]
pub fn in_rows<R: Rule, I: Isa, const N: usize, const ROWS: usize>(isa: I, job: &Job) {
    let setup = R::setup(job);
    let row = N * size_of::<R::Element>();
    let mut at = 0;
    // SAFETY: each block ends within the job's bytes.
    unsafe {
        if const { ROWS > 1 } {
            while job.bytes - at >= ROWS * row {
                block::<R, I, N, ROWS, false>(isa, job, setup, at);
                at += ROWS * row;
            }
        }
        while job.bytes - at >= row {
            block::<R, I, N, 1, false>(isa, job, setup, at);
            at += row;
        }
        if at == job.bytes {
            return;
        }
        if const { I::MASKS } {
            block::<R, I, N, 1, true>(isa, job, setup, at);
        } else {
            in_single_lanes::<R>(job, at);
        }
    }
}

/// Folds a job from byte `at` on, an element at a time.
#[inline(never)]
pub fn in_single_lanes<R: Rule>(job: &Job, mut at: usize) {
    let setup = R::setup(job);
    while at + size_of::<R::Element>() <= job.bytes {
        // SAFETY: the element ends within the job's bytes.
        unsafe { block::<R, _, 1, 1, false>(Baseline, job, setup, at) };
        at += size_of::<R::Element>();
    }
}

/// Folds a job with the user's function.
pub fn with_function<T: Pod>(job: &Job, combine: impl Fn(T, T) -> T) {
    job.fill(0..job.bytes, |at| job.column(at).reduce(&combine).expect("a job has an input"));
}

/// Folds `ROWS` rows from byte `at` on, or if `PART`, the less than one row that is left.
///
/// # Safety
///
/// The block lies within the job's bytes.
#[inline(always)]
unsafe fn block<R: Rule, I: Isa, const N: usize, const ROWS: usize, const PART: bool>(
    isa: I,
    job: &Job,
    setup: R::Setup,
    at: usize,
) {
    let bytes = if PART { job.bytes - at } else { N * size_of::<R::Element>() };
    // SAFETY: a job has at least one input, each with `ROWS` times `bytes` bytes from `at` on. So
    // has the output, whose rows are written only after all inputs are read there.
    unsafe {
        let mut totals = [enter::<R, I, N, PART>(isa, job, 0, at, bytes); ROWS];
        let mut row = 1;
        while row < ROWS {
            totals[row] = enter::<R, I, N, PART>(isa, job, 0, at + row * bytes, bytes);
            row += 1;
        }
        let mut input = 1;
        while input < job.inputs.len() {
            let mut row = 0;
            while row < ROWS {
                let next = enter::<R, I, N, PART>(isa, job, input, at + row * bytes, bytes);
                let mut lane = 0;
                while lane < N {
                    totals[row][lane] = R::combine(totals[row][lane], next[lane]);
                    lane += 1;
                }
                row += 1;
            }
            input += 1;
        }
        let mut row = 0;
        while row < ROWS {
            let at = at + row * bytes;
            match R::leave(isa, totals[row], setup) {
                Some(results) if PART => isa.write_part(results, job.output.add(at), bytes),
                Some(results) => job.output.add(at).cast::<[_; N]>().write_unaligned(results),
                None => return R::redo(job, at..at + (ROWS - row) * bytes),
            }
            row += 1;
        }
    }
}

/// Reads a row of one input as totals.
///
/// # Safety
///
/// The input exists and has `bytes` bytes from `at` on, which are a whole row unless `PART`.
#[inline(always)]
unsafe fn enter<R: Rule, I: Isa, const N: usize, const PART: bool>(
    isa: I,
    job: &Job,
    input: usize,
    at: usize,
    bytes: usize,
) -> [R::Total; N] {
    // SAFETY: the caller promises the bounds, and any bits are valid elements.
    let row = unsafe {
        let from = job.inputs.get_unchecked(input).add(at);
        if PART { isa.read_part(from, bytes) } else { from.cast::<[_; N]>().read_unaligned() }
    };
    R::enter(isa, row, job, input)
}
