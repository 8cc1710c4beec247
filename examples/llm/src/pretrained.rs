//! A model's files, from a folder or from Hugging Face.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde_json::Value;

use crate::config::{Config, ends_of_text};
use crate::hub;
use crate::model::layout::{EMBEDDINGS, HEAD, Layout};
use crate::tokenizer::Tokenizer;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const WEIGHTS: &str = "model.safetensors";
/// It lists the files of a model that has several in place of `WEIGHTS`.
pub const INDEX: &str = "model.safetensors.index.json";
const GENERATION: &str = "generation_config.json";
/// What a model may have besides, and what a fine-tuned one then needs too.
pub const OPTIONAL: [&str; 4] =
    [GENERATION, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

pub struct Pretrained {
    pub config: Config,
    pub tokenizer: Tokenizer,
    /// The paths of `CONFIG`, of `TOKENIZER`, and of those of `OPTIONAL` that the model has.
    pub files: BTreeMap<&'static str, PathBuf>,
    weights: Vec<PathBuf>,
    digest: OnceLock<blake3::Hash>,
}

impl Pretrained {
    /// `name` is a folder, or else a model on Hugging Face, which is downloaded once.
    pub async fn open(name: &Path) -> Result<Pretrained> {
        let (files, weights) = match name.is_dir() {
            true => list(async |file| Ok(Some(name.join(file)).filter(|it| it.exists())))
                .await
                .with_context(|| format!("cannot use the folder {name:?} as a model"))?,
            false => download(&name.to_string_lossy()).await.with_context(|| {
                format!("{name:?} is no folder, and no model that Hugging Face gives")
            })?,
        };
        let unusable = |path| format!("cannot use {path:?}. --model takes a GPT-2 or a Llama");
        let (config, tokenizer) = (&files[CONFIG], &files[TOKENIZER]);
        let mut config =
            read_json(config).and_then(|it| Config::of(&it)).with_context(|| unusable(config))?;
        if let Some(path) = files.get(GENERATION) {
            let ends = read_json(path).and_then(|it| ends_of_text(&it));
            config.ends_of_text =
                ends.with_context(|| unusable(path))?.unwrap_or(config.ends_of_text);
        }
        let tokenizer =
            Tokenizer::read(tokenizer, config.vocabulary).with_context(|| unusable(tokenizer))?;
        let checked = Weights::map(&weights).and_then(|it| it.check(&mut config));
        checked.with_context(|| format!("cannot use the weights of {name:?}"))?;
        Ok(Pretrained { config, tokenizer, files, weights, digest: OnceLock::new() })
    }

    pub fn weights(&self) -> Result<Weights> {
        Weights::map(&self.weights)
    }

    /// A hash of the weights, which does not depend on the paths or the layout of their files.
    pub fn digest(&self) -> Result<blake3::Hash> {
        let weights = self.weights()?;
        Ok(*self.digest.get_or_init(|| {
            let mut digest = blake3::Hasher::new();
            for (name, tensor) in BTreeMap::from_iter(weights.0.tensors()) {
                digest.update(name.as_bytes()).update(tensor.data());
            }
            digest.finalize()
        }))
    }
}

/// A model's tensors, of which only the boxes that are asked for are read.
pub struct Weights(MmapedSafetensors);

impl Weights {
    fn map(paths: &[PathBuf]) -> Result<Weights> {
        // SAFETY: the hub's client and these examples replace a file, and never write into one.
        Ok(Weights(unsafe { MmapedSafetensors::multi(paths) }?))
    }

    /// A box of a tensor, on the CPU.
    pub fn read(&self, name: &str, bounds: &[Range<usize>], dtype: DType) -> Result<Tensor> {
        let stored = self.find(name)?;
        let (mut shape, rows) = (stored.shape().to_vec(), &bounds[0]);
        let row_bytes = stored.data().len() / std::mem::replace(&mut shape[0], rows.len());
        let bytes = &stored.data()[rows.start * row_bytes..rows.end * row_bytes];
        let mut tensor =
            Tensor::from_raw_buffer(bytes, stored.dtype().try_into()?, &shape, &Device::Cpu)?;
        if let Some(columns) = bounds.get(1).filter(|it| it.len() < shape[1]) {
            tensor = tensor.narrow(1, columns.start, columns.len())?.force_contiguous()?;
        }
        Ok(tensor.to_dtype(dtype)?)
    }

    fn find(&self, name: &str) -> Result<TensorView<'_>> {
        // Of two tied tensors a file has one, and some writers keep the head.
        let head = || self.stored(HEAD).filter(|_| EMBEDDINGS.contains(&name));
        self.stored(name).or_else(head).with_context(|| format!("there is no tensor {name:?}"))
    }

    fn stored(&self, name: &str) -> Option<TensorView<'_>> {
        // A model that was saved without its head has no prefix, as the first GPT-2s were.
        let bare = name.trim_start_matches("transformer.").trim_start_matches("model.");
        self.0.get(name).or_else(|_| self.0.get(bare)).ok()
    }

    fn check(&self, config: &mut Config) -> Result<()> {
        let count = self.0.tensors().len();
        ensure!(config.layers <= count, "{count} tensors cannot make {} layers", config.layers);
        let name = EMBEDDINGS[config.family as usize];
        match (self.stored(name), self.stored(HEAD)) {
            // `transformers` does not tie two tensors that differ, whatever the configuration says.
            (Some(embeddings), Some(head)) => config.is_tied = config.is_tied && head == embeddings,
            (None, _) => ensure!(config.is_tied, "there is no tensor {name:?}"),
            (Some(_), None) => {}
        }
        for weight in Layout::for_serving(config, 1).weights {
            let (name, stored) = (&weight.name, self.find(&weight.name)?);
            let (shape, expected, dtype) = (stored.shape(), &weight.shape, stored.dtype());
            ensure!(shape == expected, "shape mismatch: {name:?} is {shape:?}, not {expected:?}");
            let is_float = matches!(dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64);
            ensure!(is_float, "{name:?} is {dtype:?}, and quantised weights are not supported");
        }
        Ok(())
    }
}

/// The paths of [`Pretrained::files`], and those of the weights.
type Paths = (BTreeMap<&'static str, PathBuf>, Vec<PathBuf>);

/// Asks the hub only if the cache lacks a file that is needed.
async fn download(model: &str) -> Result<Paths> {
    match list(async |file| hub::cached(model, file)).await {
        Ok(paths) => Ok(paths),
        Err(_) => {
            let is_optional =
                |file: &str| OPTIONAL.contains(&file) || [WEIGHTS, INDEX].contains(&file);
            list(async |file| hub::get(model, file, is_optional(file)).await).await
        }
    }
}

/// `find` gives the path of a file, if the model has it. The weights come last, so a cache that has
/// them has all the rest.
async fn list(find: impl AsyncFn(&str) -> Result<Option<PathBuf>>) -> Result<Paths> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let need = async |file: &str| find(file).await?.with_context(|| format!("it has no {file}"));
    let mut files =
        BTreeMap::from([(CONFIG, need(CONFIG).await?), (TOKENIZER, need(TOKENIZER).await?)]);
    for file in OPTIONAL {
        files.extend(find(file).await?.map(|path| (file, path)));
    }
    if let Some(weights) = find(WEIGHTS).await? {
        return Ok((files, vec![weights]));
    }
    let Some(index) = find(INDEX).await? else { bail!("it has no {WEIGHTS}, and no {INDEX}") };
    let listed = read_json(&index).and_then(|it| Ok(Index::deserialize(it)?));
    let listed = listed.with_context(|| format!("cannot read {index:?}"))?;
    let mut weights = Vec::new();
    for file in BTreeSet::from_iter(listed.weight_map.into_values()) {
        // The index comes from a stranger, and must not decide where a download goes.
        let is_plain = !file.starts_with('.') && !file.contains('/');
        ensure!(is_plain, "{index:?} names {file:?}, which is not in the model's folder");
        weights.push(need(&file).await?);
    }
    Ok((files, weights))
}

pub fn read_json(path: &Path) -> Result<Value> {
    Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?)
}
