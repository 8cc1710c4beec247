//! The one loop behind every built-in operator.
//!
//! The loop loads a row of lanes from each input in turn, keeps the running totals in registers,
//! and stores them after the last input. A *block* is up to four rows that go through the inputs
//! together. Lanes are independent of each other, so the result does not depend on how elements
//! fall into rows. The code works on plain arrays, which the compiler turns into SIMD instructions
//! once everything is inlined into a kernel.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::isa::{Baseline, Isa};
use super::operands::Operands;

/// What an operator does to a row of `N` lanes: it lifts each input's elements to totals, combines
/// the totals from left to right, and finishes them into elements again.
pub trait RowOp {
    type Element: Pod;
    /// The running result of a lane.
    type Total: Pod;

    /// Turns a row of input number `input` into totals.
    fn lift<const N: usize>(
        isa: impl Isa,
        row: [Self::Element; N],
        operands: &Operands,
        input: usize,
    ) -> [Self::Total; N];

    fn combine(left: Self::Total, right: Self::Total) -> Self::Total;

    /// Turns totals into results. `None` asks for the row to be [redone](RowOp::redo) slowly.
    fn finish<const N: usize>(
        isa: impl Isa,
        totals: [Self::Total; N],
        operands: &Operands,
    ) -> Option<[Self::Element; N]>;

    /// Folds a range of bytes for which `finish` gave `None`.
    fn redo(_operands: &Operands, _range: Range<usize>) {}
}

/// A loop over at most four rows, unrolled by hand. The compiler does not always unroll a real loop
/// early enough to keep the totals in registers.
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
struct Unmasked;

impl Access for Unmasked {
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

/// Folds all whole rows, `ROWS` at a time while that many remain. Returns the offset of the rest.
#[inline(always)]
pub fn in_rows<Op: RowOp, const N: usize, const ROWS: usize>(
    isa: impl Isa,
    operands: &Operands,
) -> usize {
    let at = if const { ROWS > 1 } { in_blocks::<Op, N, ROWS>(isa, operands, 0) } else { 0 };
    in_blocks::<Op, N, 1>(isa, operands, at)
}

/// Folds all bytes without masked accesses: in rows, then `SHORT` lanes at a time, then singly.
#[inline(always)]
pub fn in_shrinking_rows<Op: RowOp, const N: usize, const SHORT: usize, const ROWS: usize>(
    isa: impl Isa,
    operands: &Operands,
) {
    let at = in_rows::<Op, N, ROWS>(isa, operands);
    let at = in_blocks::<Op, SHORT, 1>(isa, operands, at);
    if at < operands.bytes() {
        in_single_lanes::<Op>(operands, at);
    }
}

/// Folds the bytes from `at` on, one element at a time.
#[inline(never)]
pub fn in_single_lanes<Op: RowOp>(operands: &Operands, at: usize) {
    in_blocks::<Op, 1, 1>(Baseline, operands, at);
}

/// Folds all bytes with the user's function.
pub fn with_function<T: Pod>(operands: &Operands, combine: impl Fn(T, T) -> T) {
    operands.fill(0..operands.bytes(), |at| {
        operands.column(at).reduce(&combine).expect("a fold has an input")
    });
}

/// Folds all whole blocks from byte `at` on. Returns the offset of the rest.
#[inline(always)]
fn in_blocks<Op: RowOp, const N: usize, const ROWS: usize>(
    isa: impl Isa,
    operands: &Operands,
    mut at: usize,
) -> usize {
    let bytes = size_of::<[[Op::Element; N]; ROWS]>();
    while at + bytes <= operands.bytes() {
        // SAFETY: the block ends within the operands.
        unsafe { block::<Op, N, ROWS>(isa, Unmasked, operands, at) };
        at += bytes;
    }
    at
}

/// Folds `ROWS` rows from byte `at` on.
///
/// # Safety
///
/// `ROWS` consecutive accesses from `at` on end within the operands.
#[inline(always)]
pub unsafe fn block<Op: RowOp, const N: usize, const ROWS: usize>(
    isa: impl Isa,
    access: impl Access,
    operands: &Operands,
    at: usize,
) {
    let bytes = access.bytes::<[Op::Element; N]>();
    let mut totals = [[Op::Total::zeroed(); N]; ROWS];
    for_rows!(row in ROWS, {
        // SAFETY: a fold has a first input, and the caller promises that the row is within it.
        let first = unsafe { access.read(operands.input_at(0, at + row * bytes)) };
        totals[row] = Op::lift(isa, first, operands, 0);
    });

    let mut input = 1;
    while input < operands.opaque_input_count() {
        for_rows!(row in ROWS, {
            // SAFETY: the input exists, and the caller promises that the row is within it.
            let next = unsafe { access.read(operands.input_at(input, at + row * bytes)) };
            let next: [_; N] = Op::lift(isa, next, operands, input);
            let (totals, mut lane) = (&mut totals[row], 0);
            while lane < N {
                totals[lane] = Op::combine(totals[lane], next[lane]);
                lane += 1;
            }
        });
        input += 1;
    }

    for_rows!(row in ROWS, {
        let start = at + row * bytes;
        let Some(results) = Op::finish(isa, totals[row], operands) else {
            return Op::redo(operands, start..at + ROWS * bytes);
        };
        // SAFETY: the row is within the output. If the output is also an input, the row has been
        // read by now.
        unsafe { access.write(results, operands.output().add(start)) };
    });
}
