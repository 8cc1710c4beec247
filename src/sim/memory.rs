//! A rank's memory, in which every byte knows whether it has a value and who is using it.

use crate::buffer::{Region, Span};

/// Fails with what the rank did wrong.
pub type Checked<T = ()> = Result<T, &'static str>;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    value: Option<u8>,
    writable: bool,
    has_writer: bool,
    readers: u16,
}

#[derive(Default)]
pub struct Memory {
    regions: Vec<Vec<Cell>>,
    /// Whether the memory keeps no bytes and checks nothing, so that huge calls can be timed.
    is_timing_only: bool,
}

impl Memory {
    pub fn new(is_timing_only: bool) -> Memory {
        Memory { regions: Vec::new(), is_timing_only }
    }

    /// A region that has no values and may not be written.
    pub fn allocate(&mut self, len: usize) -> Span {
        self.regions.push(vec![Cell::default(); if self.is_timing_only { 0 } else { len }]);
        Span { region: Region(self.regions.len() - 1), offset: 0, len }
    }

    pub fn allow_writing(&mut self, span: Span) {
        for cell in self.cells(span) {
            cell.writable = true;
        }
    }

    /// Claims a span until [`Memory::release`].
    pub fn hold(&mut self, span: Span, access: Access) -> Checked {
        for cell in self.cells(span) {
            match access {
                _ if cell.has_writer => return Err("used bytes that are being written"),
                Access::Read => cell.readers += 1,
                Access::Write if cell.readers > 0 => return Err("wrote bytes that are being read"),
                Access::Write if !cell.writable => return Err("wrote outside output and scratch"),
                Access::Write => cell.has_writer = true,
            }
        }
        Ok(())
    }

    pub fn release(&mut self, span: Span) {
        for cell in self.cells(span) {
            cell.has_writer = false;
            cell.readers = cell.readers.saturating_sub(1);
        }
    }

    pub fn load(&mut self, span: Span) -> Checked<Vec<u8>> {
        let cells = self.cells(span);
        let mut bytes = Vec::with_capacity(cells.len());
        for cell in cells {
            let Some(byte) = cell.value else { return Err("read bytes that were never written") };
            bytes.push(byte);
        }
        Ok(bytes)
    }

    pub fn store(&mut self, span: Span, bytes: &[u8]) {
        for (cell, &byte) in self.cells(span).iter_mut().zip(bytes) {
            cell.value = Some(byte);
        }
    }

    fn cells(&mut self, span: Span) -> &mut [Cell] {
        if self.is_timing_only || span.is_empty() {
            return &mut [];
        }
        &mut self.regions[span.region.0][span.offset..span.offset + span.len]
    }
}
