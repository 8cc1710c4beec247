//! The one loop behind every built-in operator.
//!
//! It takes a row of lanes from each input in turn, keeps the running totals in registers, and
//! stores them only after the last input. A lane never sees its neighbours, so the result does not
//! depend on how elements fall into rows. The compiler turns each row into vector instructions.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::isa::{Baseline, Isa};
use super::job::Job;

/// What an operator does to a row of `N` lanes.
pub trait Rule {
    type Element: Pod;
    /// The running result of a lane.
    type Total: Pod;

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
        job: &Job,
    ) -> Option<[Self::Element; N]>;

    /// Folds a range of bytes that `leave` has turned down.
    fn redo(_job: &Job, _range: Range<usize>) {}
}

/// Applies `change` to each lane. Unlike `array::map`, it is sure to be inlined, and it is quick in
/// an unoptimised build.
#[inline(always)]
pub fn map<A: Copy, B: Pod, const N: usize>(row: [A; N], change: impl Fn(A) -> B) -> [B; N] {
    let mut changed = [B::zeroed(); N];
    let mut lane = 0;
    while lane < N {
        changed[lane] = change(row[lane]);
        lane += 1;
    }
    changed
}

/// A loop over at most four rows, written out. Left as a loop, it is not always unrolled in time
/// for the totals to stay in registers.
macro_rules! for_rows {
    ($row:ident in $rows:ident, $body:block) => {
        const { assert!($rows <= 4) };
        for_rows!($row in $rows, $body, 0 1 2 3)
    };
    ($row:ident in $rows:ident, $body:block, $($index:literal)*) => {$(
        if const { $index < $rows } {
            let $row: usize = $index;
            $body
        }
    )*};
}

/// How rows pass between memory and registers.
pub trait Access: Copy {
    /// The bytes that one access touches.
    fn bytes<Row>(self) -> usize;

    /// # Safety
    ///
    /// `from` is readable for [`bytes`](Access::bytes).
    unsafe fn read<Row: Pod>(self, from: *const u8) -> Row;

    /// # Safety
    ///
    /// `to` is writable for [`bytes`](Access::bytes).
    unsafe fn write<Row: Pod>(self, row: Row, to: *mut u8);
}

#[derive(Clone, Copy)]
struct Whole;

impl Access for Whole {
    #[inline(always)]
    fn bytes<Row>(self) -> usize {
        size_of::<Row>()
    }

    #[inline(always)]
    unsafe fn read<Row: Pod>(self, from: *const u8) -> Row {
        // SAFETY: the caller promises the bounds, and any bits are a valid row.
        unsafe { from.cast::<Row>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn write<Row: Pod>(self, row: Row, to: *mut u8) {
        // SAFETY: the caller promises the bounds.
        unsafe { to.cast::<Row>().write_unaligned(row) }
    }
}

/// Folds as many whole rows as fit, `ROWS` at a time while it can. Returns where it stopped.
#[inline(always)]
pub fn in_rows<R: Rule, const N: usize, const ROWS: usize>(isa: impl Isa, job: &Job) -> usize {
    let at = if const { ROWS > 1 } { in_blocks::<R, N, ROWS>(isa, job, 0) } else { 0 };
    in_blocks::<R, N, 1>(isa, job, at)
}

/// Folds a whole job without masks: in rows, then in `SHORT` lanes, then in single ones.
#[inline(always)]
pub fn in_shrinking_rows<R: Rule, const N: usize, const SHORT: usize, const ROWS: usize>(
    isa: impl Isa,
    job: &Job,
) {
    let at = in_rows::<R, N, ROWS>(isa, job);
    let at = in_blocks::<R, SHORT, 1>(isa, job, at);
    if at < job.bytes() {
        in_single_lanes::<R>(job, at);
    }
}

/// Folds a job from byte `at` on, an element at a time.
#[inline(never)]
pub fn in_single_lanes<R: Rule>(job: &Job, at: usize) {
    in_blocks::<R, 1, 1>(Baseline, job, at);
}

/// Folds a job with the user's function.
pub fn with_function<T: Pod>(job: &Job, combine: impl Fn(T, T) -> T) {
    job.fill(0..job.bytes(), |at| job.column(at).reduce(&combine).expect("a job has an input"));
}

/// Folds as many blocks as fit from byte `at` on. Returns where it stopped.
#[inline(always)]
fn in_blocks<R: Rule, const N: usize, const ROWS: usize>(
    isa: impl Isa,
    job: &Job,
    mut at: usize,
) -> usize {
    let bytes = size_of::<[[R::Element; N]; ROWS]>();
    while at + bytes <= job.bytes() {
        // SAFETY: the block ends within the job's bytes.
        unsafe { block::<R, N, ROWS>(isa, Whole, job, at) };
        at += bytes;
    }
    at
}

/// Folds `ROWS` rows from byte `at` on.
///
/// # Safety
///
/// That many accesses end within the job's bytes.
#[inline(always)]
pub unsafe fn block<R: Rule, const N: usize, const ROWS: usize>(
    isa: impl Isa,
    access: impl Access,
    job: &Job,
    at: usize,
) {
    let bytes = access.bytes::<[R::Element; N]>();
    let mut totals = [[R::Total::zeroed(); N]; ROWS];
    for_rows!(row in ROWS, {
        // SAFETY: a job has a first input, and the caller promises that the row is within it.
        let first = unsafe { access.read(job.input_at(0, at + row * bytes)) };
        totals[row] = R::enter(isa, first, job, 0);
    });

    let mut input = 1;
    while input < job.inputs_opaquely() {
        for_rows!(row in ROWS, {
            // SAFETY: the input exists, and the caller promises that the row is within it.
            let next = unsafe { access.read(job.input_at(input, at + row * bytes)) };
            let next: [_; N] = R::enter(isa, next, job, input);
            let (totals, mut lane) = (&mut totals[row], 0);
            while lane < N {
                totals[lane] = R::combine(totals[lane], next[lane]);
                lane += 1;
            }
        });
        input += 1;
    }

    for_rows!(row in ROWS, {
        let start = at + row * bytes;
        let Some(results) = R::leave(isa, totals[row], job) else {
            return R::redo(job, start..at + ROWS * bytes);
        };
        // SAFETY: the row is within the output. If that is also an input, it has been read by now.
        unsafe { access.write(results, job.output().add(start)) };
    });
}
