//! A model's files, from a folder or from Hugging Face.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::hub;
use super::model::Sizes;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const FILES: [&str; 3] = [CONFIG, TOKENIZER, WEIGHTS];

/// Tokenizing takes some hundred bytes of memory for each byte, so long texts go in pieces.
const PIECE_BYTES: usize = 64 << 10;

pub struct Pretrained {
    pub sizes: Sizes,
    /// The token that ends a text, and stands before one.
    pub end_of_text: u32,
    /// The paths of `FILES`.
    pub files: [PathBuf; 3],
    tokenizer: Tokenizer,
}

impl Pretrained {
    /// `name` is a folder, or else a model on Hugging Face, which is downloaded once.
    pub async fn open(name: &Path) -> Result<Pretrained> {
        let mut files = FILES.map(|file| name.join(file));
        if !name.is_dir() {
            let failed = || format!("{name:?} is no folder, and no model that Hugging Face gives");
            for (path, file) in files.iter_mut().zip(FILES) {
                *path = hub::get(&name.to_string_lossy(), file).await.with_context(failed)?;
            }
        }
        let [config, tokenizer, weights] = &files;
        let unusable = |path| format!("cannot use {path:?}. --model takes a GPT-2 with {FILES:?}");
        let (sizes, end_of_text) = read_config(config).with_context(|| unusable(config))?;
        let tokenizer = read_tokenizer(tokenizer, sizes).with_context(|| unusable(tokenizer))?;
        map(weights).with_context(|| unusable(weights))?;
        Ok(Pretrained { sizes, end_of_text, files, tokenizer })
    }

    /// The weights as `f32`, each read when it is asked for.
    pub fn weights(&self, device: &Device) -> Result<VarBuilder<'static>> {
        let weights = lazily(&self.files[2], device)?;
        // The first GPT-2s were saved without their language-model head, and so without its prefix.
        Ok(match weights.contains_tensor("wte.weight") {
            true => weights.rename_f(|name| name.trim_start_matches("transformer.").into()),
            false => weights,
        })
    }

    /// A hash of the weights, which does not depend on the path or the layout of their file.
    pub fn digest(&self) -> Result<blake3::Hash> {
        let (weights, mut digest) = (map(&self.files[2])?, blake3::Hasher::new());
        let mut tensors = weights.tensors();
        tensors.sort_by(|first, second| first.0.cmp(&second.0));
        for (name, tensor) in tensors {
            digest.update(name.as_bytes()).update(tensor.data());
        }
        Ok(digest.finalize())
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            // A token never spans the end of a word and the space after it, so the text is cut there.
            let is_cut =
                |pair: &[u8]| pair[0].is_ascii_graphic() && matches!(pair[1], b' ' | b'\n');
            let late =
                text.as_bytes().windows(2).skip(PIECE_BYTES).take(PIECE_BYTES).position(is_cut);
            let cut =
                late.map_or(text.floor_char_boundary(2 * PIECE_BYTES), |it| PIECE_BYTES + it + 1);
            let piece =
                self.tokenizer.encode_fast(&text[..cut], false).map_err(|it| anyhow!(it))?;
            tokens.extend(piece.get_ids());
            text = &text[cut..];
        }
        Ok(tokens)
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!(error))
    }
}

fn read_config(path: &Path) -> Result<(Sizes, u32)> {
    let config: Value = serde_json::from_slice(&fs::read(path)?)?;
    for (key, supported) in [
        ("model_type", json!("gpt2")),
        ("activation_function", json!("gelu_new")),
        ("scale_attn_weights", json!(true)),
        ("scale_attn_by_inverse_layer_idx", json!(false)),
        ("tie_word_embeddings", json!(true)),
    ] {
        let value = config.get(key).unwrap_or(&supported);
        ensure!(*value == supported, "its {key} is {value}, and only {supported} is supported");
    }
    let end_of_text = config["eos_token_id"].as_u64().context("it has no eos_token_id")?;
    let sizes: Sizes = serde_json::from_value(config)?;
    let Sizes { width, heads, vocabulary, positions, .. } = sizes;
    ensure!(
        width > 0 && width.is_multiple_of(heads),
        "{heads} heads cannot share a width of {width}"
    );
    ensure!(positions > 0, "it has no positions");
    ensure!(end_of_text < vocabulary as u64, "its eos_token_id is not in its vocabulary");
    Ok((sizes, end_of_text.try_into()?))
}

fn read_tokenizer(path: &Path, sizes: Sizes) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path).map_err(|error| anyhow!(error))?;
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    // Text that spells "<|endoftext|>" is text, and not that token.
    tokenizer.set_encode_special_tokens(true);
    let count = tokenizer.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
    ensure!(count <= sizes.vocabulary, "it has {count} tokens, and the model {}", sizes.vocabulary);
    Ok(tokenizer)
}

/// The tensors in a file as `f32`, each read when it is asked for.
pub fn lazily(path: &Path, device: &Device) -> Result<VarBuilder<'static>> {
    Ok(VarBuilder::from_backend(Box::new(map(path)?), DType::F32, device.clone()))
}

fn map(path: &Path) -> Result<MmapedSafetensors> {
    // SAFETY: the hub's client and these examples replace a file, and never write into one.
    Ok(unsafe { MmapedSafetensors::new(path) }?)
}
