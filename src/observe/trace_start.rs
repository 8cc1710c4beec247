//! The first bytes of a trace file, by which the ranks and the launcher recognize one. They never
//! write to a file that begins otherwise, because that file belongs to the user.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The opening bracket of the array of events, and one event that marks the file as a trace.
pub const TRACE_START: &[u8] =
    b"[\n{\"ph\":\"M\",\"name\":\"unisono_trace\",\"pid\":0,\"args\":{}},\n";

/// Whether the file begins with [`TRACE_START`].
pub fn is_a_trace(file: &File) -> io::Result<bool> {
    let mut first = [0; TRACE_START.len()];
    file.read_at(&mut first, 0)?;
    Ok(first == TRACE_START)
}
