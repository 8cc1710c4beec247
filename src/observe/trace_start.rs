//! How a timeline begins. A file that begins otherwise is a user's, and is never written.
//!
//! The `unisono` command compiles this file too, so it imports nothing from the library.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub const TRACE_START: &[u8] =
    b"[\n{\"ph\":\"M\",\"name\":\"unisono_trace\",\"pid\":0,\"args\":{}},\n";

pub fn is_a_trace(file: &File) -> io::Result<bool> {
    let mut first = [0; TRACE_START.len()];
    file.read_at(&mut first, 0)?;
    Ok(first == TRACE_START)
}
