//! The text: holding some out, and drawing examples from it.

use fastrand::Rng;

use crate::model::{CONTEXT, Example};

const PIECES: usize = 50;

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
