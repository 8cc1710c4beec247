//! From text to a model's tokens and back.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

/// Tokenizing takes some hundred bytes of memory for each byte, so long texts go in pieces.
const PIECE_BYTES: usize = 64 << 10;

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads a `tokenizer.json`, for a model that has so many tokens.
    pub fn read(path: &Path, vocabulary: usize) -> Result<Tokenizer> {
        let mut tokenizer = tokenizers::Tokenizer::from_file(path).map_err(|it| anyhow!(it))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|it| anyhow!(it))?;
        // Text that spells "<|endoftext|>" is text, and not that token.
        tokenizer.set_encode_special_tokens(true);
        let count = tokenizer.get_vocab(true).into_values().max().map_or(0, |it| it as usize + 1);
        ensure!(count <= vocabulary, "it has {count} tokens, and the model {vocabulary}");
        Ok(Tokenizer(tokenizer))
    }

    /// The text's tokens, after any with which the model expects a text to begin.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut end = piece_len(text);
        let mut tokens = self.encode_piece(&text[..end], true)?;
        while end < text.len() {
            // Some tokenizers put a space before a text. So a piece that follows a word is encoded
            // with that word's last character, whose tokens are then left out.
            let start = end - usize::from(is_cut(&text.as_bytes()[end - 1..=end]));
            let (cut, context) = (end, self.encode_piece(&text[start..end], false)?);
            end += piece_len(&text[cut..]);
            match self.encode_piece(&text[start..end], false)?.strip_prefix(&context[..]) {
                Some(rest) => tokens.extend(rest),
                None => tokens.extend(self.encode_piece(&text[cut..end], false)?),
            }
        }
        Ok(tokens)
    }

    /// The text that `tokens` add to `prompt`. Alone, some tokenizers would drop its first space.
    pub fn decode_after(&self, prompt: &[u32], tokens: &[u32]) -> Result<String> {
        let decode = |tokens: &[u32]| self.0.decode(tokens, false).map_err(|it| anyhow!(it));
        let both = decode(&[prompt, tokens].concat())?;
        both.strip_prefix(&decode(prompt)?).map_or_else(|| decode(tokens), |it| Ok(it.into()))
    }

    fn encode_piece(&self, piece: &str, is_first: bool) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(piece, is_first).map_err(|it| anyhow!(it))?.get_ids().into())
    }
}

/// A token does not span the end of a word and the space after it, so the text is cut there.
fn is_cut(pair: &[u8]) -> bool {
    pair[0].is_ascii_graphic() && matches!(pair[1], b' ' | b'\n')
}

fn piece_len(text: &str) -> usize {
    let late = text.as_bytes().windows(2).skip(PIECE_BYTES).take(PIECE_BYTES).position(is_cut);
    late.map_or(text.floor_char_boundary(2 * PIECE_BYTES), |it| PIECE_BYTES + it + 1)
}
