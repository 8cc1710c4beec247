//! Reading text files, whatever their byte order mark and line ends.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use walkdir::WalkDir;

/// The shortest text of which the held-out tenth still yields training examples.
const MIN_BYTES: usize = 200;

/// Joins the files into one text. A folder stands for the files in it that are text and not hidden.
pub fn read(paths: &[PathBuf], max_bytes: usize) -> Result<Vec<u8>> {
    read_with(paths, max_bytes, |_| false, |_, _| ())
}

/// Like [`read`], but leaves out the entries of folders for which `is_skipped` holds. `begin` is called
/// with each file's path and the text so far, before that file is added.
pub fn read_with(
    paths: &[PathBuf],
    max_bytes: usize,
    is_skipped: impl Fn(&Path) -> bool,
    mut begin: impl FnMut(&Path, &mut Vec<u8>),
) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for path in paths {
        if !path.is_dir() {
            let is_text = append(path, &mut text, max_bytes, &mut begin)?;
            ensure!(is_text, "{path:?} has NUL bytes, so it is not text. Name a plain text file");
            continue;
        }
        let visible = WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(|entry| {
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            entry.depth() == 0 || !(is_hidden || is_skipped(entry.path()))
        });
        for entry in visible {
            let file = entry?.into_path();
            if file.is_file() && text.len() <= max_bytes {
                append(&file, &mut text, max_bytes, &mut begin)?;
            }
        }
    }
    let length = text.len();
    ensure!(
        length >= MIN_BYTES,
        "{paths:?} has {length} bytes of text, and training takes {MIN_BYTES}. Name more files"
    );
    if length > max_bytes {
        let program = crate::program_name();
        eprintln!("{program}: using only the first {} MiB of the text", max_bytes >> 20);
        text.truncate(max_bytes);
    }
    Ok(text)
}

/// Adds a file, with no byte order mark and with Unix line ends. Returns whether it was text.
fn append(
    path: &Path,
    text: &mut Vec<u8>,
    max_bytes: usize,
    begin: impl FnOnce(&Path, &mut Vec<u8>),
) -> Result<bool> {
    let failed = || format!("cannot read {path:?}");
    let file = File::open(path).with_context(failed)?;
    let mut decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    // Read twice what still fits, because converting CRLF line ends may halve the length.
    let room = 2 * (max_bytes + 1).saturating_sub(text.len());
    let mut bytes = Vec::new();
    decoded.by_ref().take(room as u64).read_to_end(&mut bytes).with_context(failed)?;
    let is_text = !bytes.contains(&0);
    if is_text && !bytes.is_empty() {
        begin(path, text);
        let characters = bytes.chunk_by(|&first, &second| [first, second] == *b"\r\n");
        text.extend(characters.map(|it| if it[0] == b'\r' { b'\n' } else { it[0] }));
    }
    Ok(is_text)
}
