//! From the user's files to tokens.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use example_support::text;
use unisono_llm::pretrained::Pretrained;

use crate::Options;
use crate::output::{LOCK, is_of_a_job};

/// Every rank holds the tokens.
const MAX_BYTES: usize = 256 << 20;

pub fn read(options: &Options, pretrained: &Pretrained) -> Result<Vec<u32>> {
    let mut starts = Vec::new();
    let begin = |file: &Path, text: &mut Vec<u8>| {
        text.extend(text.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
        starts.push((file.to_owned(), text.len()));
    };
    let bytes = text::read_with(&options.paths, MAX_BYTES, is_of_a_model(options), begin)?;
    pretrained
        .tokenizer
        .encode(decode(&bytes, &starts)?)
        .context("cannot turn the text into tokens")
}

/// Recognizes the model's folder and any job's output folder, which are not text. If the user names
/// such a folder itself as text, this recognizes the model's files in it.
fn is_of_a_model(options: &Options) -> impl Fn(&Path) -> bool {
    let named = [&options.model, &options.output].map(|folder| folder.canonicalize().ok());
    let has_model = move |folder: &Path| {
        folder.join(LOCK).exists()
            || folder.canonicalize().is_ok_and(|it| named.contains(&Some(it)))
    };
    move |path| {
        is_of_a_job(path) && path.parent().is_some_and(&has_model)
            || path.is_dir() && has_model(path)
    }
}

/// `starts` has each file, and where in `bytes` it starts.
fn decode<'a>(bytes: &'a [u8], starts: &[(PathBuf, usize)]) -> Result<&'a str> {
    let error = match str::from_utf8(bytes) {
        Ok(text) => return Ok(text),
        Err(error) => error,
    };
    let valid = &bytes[..error.valid_up_to()];
    // The limit has cut a character in two.
    if error.error_len().is_none() && bytes.len() == MAX_BYTES {
        return Ok(str::from_utf8(valid)?);
    }
    let (file, start) = starts.iter().rfind(|it| it.1 <= valid.len()).expect("one starts at 0");
    let line = 1 + valid[*start..].iter().filter(|&&it| it == b'\n').count();
    bail!("line {line} of {file:?} is not UTF-8. Convert it, as with iconv -f cp1252 -t utf8")
}
