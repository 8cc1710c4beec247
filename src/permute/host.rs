//! The host's kernel.
//!
//! It walks each plane of the two fastest axes in tiles, so that every cache line on both sides is
//! used whole while it is near. The processor cannot foresee that order, so each tile asks for the
//! lines of the next.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use super::blocks::{self, VECTOR};
use super::{Axis, HostTiling, Permute};
use crate::sys;

const LINE: usize = 64;

impl Permute {
    /// Carries it out between two slices.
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
        // A run that is whole on both sides is one wide element.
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
            // SAFETY: each plane lies within the box, which the caller vouches for.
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
            sys::fence_streams();
        }
    }
}

/// Its methods take the width as a constant, `WIDTH`, which is 0 for the rare ones.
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

#[derive(Clone)]
struct Tile {
    rows: Range<usize>,
    columns: Range<usize>,
}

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
        let tile = |row: usize, column: usize| Tile {
            rows: row..self.down.len.min(row + rows),
            columns: column..self.across.len.min(column + columns),
        };
        let mut current = Some(tile(0, 0));
        while let Some(this) = current {
            current = match (this.columns.end < self.across.len, this.rows.end < self.down.len) {
                (true, _) => Some(tile(this.rows.start, this.columns.end)),
                (false, true) => Some(tile(this.rows.end, 0)),
                (false, false) => None,
            };
            match (&current, following) {
                (Some(next), _) => self.prefetch(next, tiling.prefetch),
                (None, Some(plane)) => plane.prefetch(&tile(0, 0), tiling.prefetch),
                (None, None) => {}
            }
            // SAFETY: the tile lies within the plane.
            unsafe { self.copy_tile::<WIDTH>(this) };
        }
    }

    #[inline(always)]
    fn prefetch(&self, Tile { rows, columns }: &Tile, mode: u8) {
        /// The processor follows a longer run by itself.
        const LONGEST: usize = 2048;
        let lines = |start: *const u8, len: usize| {
            let skew = start.addr() % LINE;
            (0..skew + len.min(LONGEST)).step_by(LINE).map(move |at| start.wrapping_add(at))
        };
        if mode & 1 != 0 && (self.across.from == self.width || columns.len() == 1) {
            for row in rows.clone() {
                lines(self.source(row, columns.start), columns.len() * self.width)
                    .for_each(sys::prefetch_for_later);
            }
        }
        if mode & 2 != 0 && (self.down.into == self.width || rows.len() == 1) {
            for column in columns.clone() {
                let (start, end) = (self.target(rows.start, column), rows.len() * self.width);
                if !self.streams {
                    lines(start, end).for_each(sys::prefetch_to_write);
                    continue;
                }
                // Only a line that is partly written goes through the cache.
                let is_run = self.down.into != self.width;
                let edges = [(rows.start == 0, 0), (rows.end == self.down.len, end)];
                for (_, at) in edges.into_iter().filter(|edge| edge.0 || is_run) {
                    if !(start.addr() + at).is_multiple_of(LINE) {
                        sys::prefetch_to_write(start.wrapping_add(at));
                    }
                }
            }
        }
    }

    /// # Safety
    /// As for `copy`, and the tile lies within the plane.
    #[inline(always)]
    unsafe fn copy_tile<const WIDTH: usize>(&self, Tile { rows, columns }: Tile) {
        let is_aligned = (self.into.addr() | self.across.into).is_multiple_of(self.width);
        // SAFETY: each branch covers the tile once. `stream_column` shifts it within the plane.
        unsafe {
            if WIDTH >= 4 && self.streams && is_aligned {
                columns.for_each(|column| self.stream_column::<WIDTH>(rows.clone(), column));
            } else if WIDTH != 0 && (self.across.from, self.down.into) == (WIDTH, WIDTH) {
                let side = VECTOR / WIDTH;
                let (row_end, column_end) =
                    (rows.end - rows.len() % side, columns.end - columns.len() % side);
                for column in (columns.start..column_end).step_by(side) {
                    for row in (rows.start..row_end).step_by(side) {
                        let (from, into) = (self.source(row, column), self.target(row, column));
                        blocks::transpose::<WIDTH>(from, self.down.from, into, self.across.into);
                    }
                }
                self.copy_singly::<WIDTH>(row_end..rows.end, columns.start..column_end);
                self.copy_singly::<WIDTH>(rows, column_end..columns.end);
            } else {
                self.copy_singly::<WIDTH>(rows, columns);
            }
        }
    }

    /// # Safety
    /// As for `copy_tile`.
    #[inline(always)]
    unsafe fn copy_singly<const WIDTH: usize>(&self, rows: Range<usize>, columns: Range<usize>) {
        for column in columns {
            for row in rows.clone() {
                let (from, into) = (self.source(row, column), self.target(row, column));
                // SAFETY: the element lies within the plane.
                unsafe {
                    match WIDTH {
                        0 if self.streams && self.width >= LINE => {
                            sys::stream(from, into, self.width)
                        }
                        0 => copy_nonoverlapping(from, into, self.width),
                        _ => copy_nonoverlapping(from, into, WIDTH),
                    }
                }
            }
        }
    }

    /// Streaming pays only for whole lines. So in each column the border between two tiles moves
    /// back to the start of a line, and only the column's two ends go through the cache.
    ///
    /// # Safety
    /// As for `copy_tile`. The column is contiguous, and its elements are aligned.
    #[inline(always)]
    unsafe fn stream_column<const WIDTH: usize>(&self, rows: Range<usize>, column: usize) {
        let (in_line, skew) = (LINE / WIDTH, self.target(0, column).addr() % LINE / WIDTH);
        let end = if rows.end == self.down.len { rows.end } else { rows.end - skew };
        let mut row = rows.start.saturating_sub(skew);
        // SAFETY: all rows lie below `end`, and a line is streamed only from its start.
        unsafe {
            if rows.start == 0 && skew > 0 {
                row = end.min(in_line - skew);
                self.copy_singly::<WIDTH>(0..row, column..column + 1);
            }
            while row + in_line <= end {
                let (from, into) = (self.source(row, column), self.target(row, column));
                blocks::stream_line::<WIDTH>(from, self.down.from, into);
                row += in_line;
            }
            self.copy_singly::<WIDTH>(row..end, column..column + 1);
        }
    }
}
