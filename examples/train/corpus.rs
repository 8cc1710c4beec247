//! The text: reading it, holding some out, and drawing examples from it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use fastrand::Rng;
use walkdir::WalkDir;

use crate::model::{CONTEXT, Example};

/// Every rank holds the text, and a model this small cannot use more.
const MOST_BYTES: usize = 16 << 20;
/// Enough for the held-out tenth to hold examples.
const LEAST_BYTES: usize = 200;
const PIECES: usize = 50;

/// Joins the files into one text. Of a folder it takes the files that are text and not hidden.
pub fn read(paths: &[PathBuf]) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for path in paths {
        if !path.is_dir() {
            let is_text = append(path, &mut text)?;
            ensure!(is_text, "{path:?} has NUL bytes, so it is not text. Name a plain text file");
            continue;
        }
        let visible = WalkDir::new(path).sort_by_file_name().into_iter().filter_entry(|entry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        });
        for entry in visible {
            let file = entry?.into_path();
            if file.is_file() && text.len() <= MOST_BYTES {
                append(&file, &mut text)?;
            }
        }
    }
    let length = text.len();
    ensure!(
        length >= LEAST_BYTES,
        "{paths:?} has {length} bytes of text, and training takes {LEAST_BYTES}. Name more files"
    );
    if length > MOST_BYTES {
        eprintln!("train: using only the first {} MiB of the text", MOST_BYTES >> 20);
        text.truncate(MOST_BYTES);
    }
    Ok(text)
}

/// Adds a file, with no byte order mark and with Unix line ends. Returns whether it was text.
fn append(path: &Path, text: &mut Vec<u8>) -> Result<bool> {
    let failed = || format!("cannot read {path:?}");
    let file = File::open(path).with_context(failed)?;
    let mut decoded = DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    // Twice the room, since line ends may shrink by half.
    let room = 2 * (MOST_BYTES + 1).saturating_sub(text.len());
    let mut bytes = Vec::new();
    decoded.by_ref().take(room as u64).read_to_end(&mut bytes).with_context(failed)?;
    let is_text = !bytes.contains(&0);
    if is_text {
        let characters = bytes.chunk_by(|&first, &second| [first, second] == *b"\r\n");
        text.extend(characters.map(|it| if it[0] == b'\r' { b'\n' } else { it[0] }));
    }
    Ok(is_text)
}

/// Nine tenths of a text to learn from, and a tenth to be judged on.
#[derive(Default)]
pub struct Corpus {
    pub training: Vec<u8>,
    pub held_out: Vec<u8>,
}

impl Corpus {
    /// Holds out pieces from all over the text, whose end may be unlike its start.
    pub fn new(text: &[u8]) -> Corpus {
        let mut corpus = Corpus::default();
        for (index, piece) in text.chunks(text.len() / PIECES).enumerate() {
            let part = if index % 10 == 9 { &mut corpus.held_out } else { &mut corpus.training };
            part.extend(piece);
        }
        corpus
    }
}

/// `count` examples from random places in `text`.
pub fn draw(text: &[u8], count: usize, random: &mut Rng) -> Vec<Example> {
    let example = |start: usize| Example {
        context: std::array::from_fn(|offset| text[start + offset]),
        next: text[start + CONTEXT],
    };
    (0..count).map(|_| example(random.usize(..text.len() - CONTEXT))).collect()
}
