//! The kernel that runs a [`Permute`] on host memory.
//!
//! A *plane* is spanned by the target's fastest axis and the source's fastest axis. The kernel
//! walks each plane in *tiles* of a few cache lines each way, so that every line of both arrays is
//! used completely while it is in the cache. It copies a tile in *strips* of columns, one source
//! cache line wide. The hardware prefetcher cannot predict that order, so while the kernel copies
//! one tile it prefetches the lines of the next.

use std::ops::Range;
use std::ptr::{self, copy_nonoverlapping};

use super::{Axis, HostTiling, Permute, simd};
use crate::os;

const LINE: usize = 64;
/// The most bytes of a contiguous run that are prefetched. The hardware prefetcher finds the rest.
const LONGEST_PREFETCH: usize = 2048;

impl Permute {
    /// Runs the copy between two slices.
    pub fn apply(&self, from: &[u8], into: &mut [u8], tiling: HostTiling) {
        let [read, written] = self.reach();
        assert!(read <= from.len() && written <= into.len(), "a box reaches past its array");
        // SAFETY: both slices are long enough, and one is borrowed exclusively.
        unsafe { self.run(from.as_ptr(), into.as_mut_ptr(), tiling) }
    }

    /// # Safety
    /// Both arrays are as long as [`reach`](Self::reach) says. No byte is both read and written.
    pub unsafe fn run(&self, from: *const u8, into: *mut u8, tiling: HostTiling) {
        let [fastest, second, third] = self.axes;
        // An axis that is contiguous in both arrays is treated as one wide element.
        let whole = match (fastest.from, fastest.into) == (self.width, self.width) {
            true => Permute {
                width: self.width * fastest.len,
                axes: [second, third, Axis::UNIT],
                ..*self
            },
            false => *self,
        };
        let Permute { width, axes: [down, second, third], .. } = whole;
        let is_swapped = whole.source_order()[0] == 2;
        let (across, outer) = if is_swapped { (third, second) } else { (second, third) };
        let plane = |index: usize| Plane {
            from: from.wrapping_add(self.from + index * outer.from),
            into: into.wrapping_add(self.into + index * outer.into),
            width,
            down,
            across,
            streams: tiling.streams && (down.into == width || width >= LINE),
        };
        for index in 0..outer.len {
            let (this, next) = (plane(index), (index + 1 < outer.len).then(|| plane(index + 1)));
            // SAFETY: each plane lies within the box, and the caller promises that the box is
            // valid.
            unsafe {
                match width {
                    1 => this.copy::<1>(tiling, next),
                    2 => this.copy::<2>(tiling, next),
                    4 => this.copy::<4>(tiling, next),
                    8 => this.copy::<8>(tiling, next),
                    16 => this.copy::<16>(tiling, next),
                    _ => this.copy::<0>(tiling, next),
                }
            }
        }
        if tiling.streams {
            os::fence_streams();
        }
    }
}

/// One plane of a copy. The methods take the element's width as a constant, `WIDTH`, so that the
/// compiler can specialise them. `WIDTH` is 0 for the uncommon widths, which are read from `width`.
#[derive(Clone, Copy)]
struct Plane {
    from: *const u8,
    into: *mut u8,
    width: usize,
    /// The target's fastest axis. Its indices are rows, and those along `across` are columns.
    down: Axis,
    across: Axis,
    streams: bool,
}

/// The cache lines of a tile in one array that are still to be prefetched: `runs` runs of `len`
/// bytes, `stride` apart, from address `next` on.
#[derive(Default)]
struct Prefetches {
    next: usize,
    stride: usize,
    runs: usize,
    len: usize,
}

impl Prefetches {
    /// Prefetches the next `runs` runs.
    #[inline(always)]
    fn issue(&mut self, runs: usize, prefetch: impl Fn(*const u8)) {
        for _ in 0..runs.min(self.runs) {
            let mut line = self.next / LINE * LINE;
            while line < self.next + self.len {
                prefetch(ptr::without_provenance(line));
                line += LINE;
            }
            (self.next, self.runs) = (self.next + self.stride, self.runs - 1);
        }
    }
}

/// Rows and columns of a plane.
type Tile = (Range<usize>, Range<usize>);

impl Plane {
    #[inline(always)]
    fn source(&self, row: usize, column: usize) -> *const u8 {
        self.from.wrapping_add(row * self.down.from + column * self.across.from)
    }

    #[inline(always)]
    fn target(&self, row: usize, column: usize) -> *mut u8 {
        self.into.wrapping_add(row * self.down.into + column * self.across.into)
    }

    /// # Safety
    /// As for [`Permute::run`], and streaming stores are fenced afterwards.
    #[inline(never)]
    unsafe fn copy<const WIDTH: usize>(self, tiling: HostTiling, following: Option<Plane>) {
        let [rows, columns] = [tiling.written, tiling.read].map(|it| it.div_ceil(self.width));
        let tile = |row: usize, column: usize| {
            (row..self.down.len.min(row + rows), column..self.across.len.min(column + columns))
        };
        let mut current = Some(tile(0, 0));
        while let Some((rows, columns)) = current {
            current = match (columns.end < self.across.len, rows.end < self.down.len) {
                (true, _) => Some(tile(rows.start, columns.end)),
                (false, true) => Some(tile(rows.end, 0)),
                (false, false) => None,
            };
            let [mut read, mut written, mut ends] = match (&current, following) {
                (Some(next), _) => self.prefetches_for(next),
                (None, Some(plane)) => plane.prefetches_for(&tile(0, 0)),
                (None, None) => Default::default(),
            };
            // Each strip issues its share of the prefetches, so that waiting for memory overlaps
            // with copying.
            let side = LINE.checked_div(WIDTH).unwrap_or(1);
            let strips = columns.len().div_ceil(side);
            let shares = [&read, &written, &ends].map(|lines| lines.runs.div_ceil(strips));
            for start in columns.clone().step_by(side) {
                read.issue(shares[0], os::prefetch_for_later);
                written.issue(shares[1], os::prefetch_to_write);
                ends.issue(shares[2], os::prefetch_to_write);
                // SAFETY: the strip lies within the plane.
                unsafe {
                    self.copy_strip::<WIDTH>(rows.clone(), start..columns.end.min(start + side))
                };
            }
        }
    }

    /// The prefetches for a tile: one set in the source, and two in the target.
    #[inline(always)]
    fn prefetches_for(&self, (rows, columns): &Tile) -> [Prefetches; 3] {
        let lines = |start: *const u8, stride, runs, (step, count): (usize, usize)| {
            let len = if step == self.width { count * self.width } else { self.width };
            Prefetches { next: start.addr(), stride, runs, len: len.min(LONGEST_PREFETCH) }
        };
        let (from, into) =
            (self.source(rows.start, columns.start), self.target(rows.start, columns.start));
        let read = lines(from, self.down.from, rows.len(), (self.across.from, columns.len()));
        let written = lines(into, self.across.into, columns.len(), (self.down.into, rows.len()));
        if !self.streams {
            return [read, written, Prefetches::default()];
        }
        // With streaming stores, only the partly written lines at a column's two ends go through
        // the cache, so only those are prefetched.
        let edge = |border: usize, is_end: bool| {
            let is_ragged = !(border | self.across.into).is_multiple_of(LINE);
            let is_needed = is_ragged && (is_end || self.down.into != self.width);
            Prefetches {
                next: border,
                len: 1,
                runs: if is_needed { written.runs } else { 0 },
                ..written
            }
        };
        let end = self.target(rows.end - 1, columns.start).addr() + self.width;
        [read, edge(into.addr(), rows.start == 0), edge(end, rows.end == self.down.len)]
    }

    /// # Safety
    /// As for `copy`, and the strip lies within the plane.
    #[inline(always)]
    unsafe fn copy_strip<const WIDTH: usize>(&self, rows: Range<usize>, columns: Range<usize>) {
        let is_aligned = (self.into.addr() | self.across.into).is_multiple_of(self.width);
        let is_dense = (self.across.from, self.down.into) == (WIDTH, WIDTH);
        // SAFETY: each branch covers the strip once. `stream_column` shifts it within the plane.
        unsafe {
            if WIDTH >= 4 && self.streams && is_aligned {
                columns.for_each(|column| self.stream_column::<WIDTH>(rows.clone(), column));
            } else if WIDTH != 0 && is_dense {
                let side = simd::side(WIDTH);
                let (row_end, column_end) =
                    (rows.end - rows.len() % side, columns.end - columns.len() % side);
                for row in (rows.start..row_end).step_by(side) {
                    for column in (columns.start..column_end).step_by(side) {
                        let (from, into) = (self.source(row, column), self.target(row, column));
                        simd::transpose::<WIDTH>(from, self.down.from, into, self.across.into);
                    }
                }
                self.copy_elements::<WIDTH>(row_end..rows.end, columns.start..column_end);
                self.copy_elements::<WIDTH>(rows, column_end..columns.end);
            } else {
                self.copy_elements::<WIDTH>(rows, columns);
            }
        }
    }

    /// # Safety
    /// As for `copy_strip`.
    #[inline(always)]
    unsafe fn copy_elements<const WIDTH: usize>(&self, rows: Range<usize>, columns: Range<usize>) {
        for column in columns {
            for row in rows.clone() {
                let (from, into) = (self.source(row, column), self.target(row, column));
                // SAFETY: the element lies within the plane.
                unsafe {
                    match WIDTH {
                        0 if self.streams && self.width >= LINE => {
                            os::stream(from, into, self.width)
                        }
                        0 => copy_nonoverlapping(from, into, self.width),
                        _ => copy_nonoverlapping(from, into, WIDTH),
                    }
                }
            }
        }
    }

    /// Copies one column with streaming stores. Those are fast only for whole cache lines. So in
    /// each column the border between two tiles is moved back to the start of a line, and only the
    /// column's two ends go through the cache.
    ///
    /// # Safety
    /// As for `copy_strip`. The column is contiguous, and its elements are aligned.
    #[inline(always)]
    unsafe fn stream_column<const WIDTH: usize>(&self, rows: Range<usize>, column: usize) {
        let (in_line, skew) = (LINE / WIDTH, self.target(0, column).addr() % LINE / WIDTH);
        let end = if rows.end == self.down.len { rows.end } else { rows.end - skew };
        let mut row = rows.start.saturating_sub(skew);
        // SAFETY: all rows lie below `end`, and a line is streamed only from its start.
        unsafe {
            if rows.start == 0 && skew > 0 {
                row = end.min(in_line - skew);
                self.copy_elements::<WIDTH>(0..row, column..column + 1);
            }
            while row + in_line <= end {
                let (from, into) = (self.source(row, column), self.target(row, column));
                simd::stream_line::<WIDTH>(from, self.down.from, into);
                row += in_line;
            }
            self.copy_elements::<WIDTH>(row..end, column..column + 1);
        }
    }
}
