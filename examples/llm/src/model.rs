//! GPT-2 without dropout: whole, or with its heads, hidden units and vocabulary divided among ranks.
//!
//! Activations have a row for each token, so one pass can take sequences of different lengths.

use std::ops::Range;

use candle_core::{D, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_nn::ops::{layer_norm_slow, softmax};
use serde::Deserialize;
use unisono::train::candle::TensorParallel;

/// The sizes in a `config.json`.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Sizes {
    #[serde(rename = "vocab_size")]
    pub vocabulary: usize,
    #[serde(rename = "n_positions")]
    pub positions: usize,
    #[serde(rename = "n_embd")]
    pub width: usize,
    #[serde(rename = "n_layer")]
    pub layers: usize,
    #[serde(rename = "n_head")]
    pub heads: usize,
    #[serde(rename = "n_inner")]
    pub hidden: Option<usize>,
    #[serde(rename = "layer_norm_epsilon")]
    pub epsilon: f32,
}

pub struct Gpt2 {
    /// The tokens that this rank embeds and scores.
    pub vocabulary: Range<usize>,
    split: Split,
    head_width: usize,
    tokens: Tensor,
    positions: Tensor,
    layers: Vec<Layer>,
    last_norm: Norm,
}

/// The keys and values of a sequence so far, for each layer and for this rank's heads.
#[derive(Default)]
pub struct Cache {
    len: usize,
    layers: Vec<[Tensor; 2]>,
}

struct Layer {
    attention: Branch,
    perceptron: Branch,
}

/// A norm and two matrices. A rank has some columns of the first and the matching rows of the
/// second, so what lies between them needs no communication, and one sum joins the results.
struct Branch {
    norm: Norm,
    first: [Tensor; 2],
    second: [Tensor; 2],
}

struct Norm {
    scale: Tensor,
    shift: Tensor,
    epsilon: f32,
}

impl Gpt2 {
    /// Loads the whole model or, with a team, this rank's part. The team may not have more ranks
    /// than the model has heads.
    pub fn new(sizes: Sizes, weights: &VarBuilder, team: Option<TensorParallel>) -> Result<Gpt2> {
        let Sizes { width, .. } = sizes;
        let (split, weights) = (Split(team), weights.pp("transformer"));
        let norm = |weights: VarBuilder| {
            let (scale, shift) = (weights.get(width, "weight")?, weights.get(width, "bias")?);
            Result::Ok(Norm { scale, shift, epsilon: sizes.epsilon })
        };
        // The first matrix has `groups` times `inner` columns, and this rank has `own` of each group.
        let branch = |weights: &VarBuilder, names: [&str; 3], groups, inner, own: Range<usize>| {
            let [first, second] = [names[1], names[2]].map(|name| weights.pp(name));
            let columns =
                Vec::from_iter((0..groups).map(|it| it * inner + own.start..it * inner + own.end));
            Result::Ok(Branch {
                norm: norm(weights.pp(names[0]))?,
                first: [
                    split.keep(first.get((width, groups * inner), "weight")?, 1, &columns)?,
                    split.keep(first.get(groups * inner, "bias")?, 0, &columns)?,
                ],
                second: [
                    split.keep(second.get((inner, width), "weight")?, 0, &[own])?,
                    second.get(width, "bias")?,
                ],
            })
        };
        let (head_width, hidden) = (width / sizes.heads, sizes.hidden.unwrap_or(4 * width));
        let heads = split.share(sizes.heads);
        let layers = (0..sizes.layers).map(|layer| {
            let weights = weights.pp("h").pp(layer);
            let own = heads.start * head_width..heads.end * head_width;
            Ok(Layer {
                attention: branch(&weights, ["ln_1", "attn.c_attn", "attn.c_proj"], 3, width, own)?,
                perceptron: branch(
                    &weights,
                    ["ln_2", "mlp.c_fc", "mlp.c_proj"],
                    1,
                    hidden,
                    split.share(hidden),
                )?,
            })
        });
        let vocabulary = split.share(sizes.vocabulary);
        let tokens = weights.get((sizes.vocabulary, width), "wte.weight")?;
        Ok(Gpt2 {
            tokens: split.keep(tokens, 0, std::slice::from_ref(&vocabulary))?,
            positions: weights.get((sizes.positions, width), "wpe.weight")?,
            layers: layers.collect::<Result<_>>()?,
            last_norm: norm(weights.pp("ln_f"))?,
            vocabulary,
            head_width,
            split,
        })
    }

    /// The mean loss of predicting each token from those before it, in windows of one length. The
    /// model must not be divided among ranks.
    pub fn loss(&self, windows: &[&[u32]]) -> Result<Tensor> {
        let len = windows[0].len() - 1;
        let inputs =
            Vec::from_iter(windows.iter().flat_map(|it| it[..len].iter().copied().zip(0..)));
        let targets = windows.iter().flat_map(|window| window[1..].iter().copied());
        let rows = self.run(&inputs, |_, rows| {
            let [queries, keys, values] = self.by_head(rows, windows.len())?;
            attend(&queries, &keys, &values)
        })?;
        let targets = Tensor::from_iter(targets, self.device())?;
        candle_nn::loss::cross_entropy(&self.scores(&rows)?, &targets)
    }

    /// Feeds each sequence its new tokens. It gives a row of scores for the token after each,
    /// over this rank's part of the vocabulary.
    pub fn advance(&self, sequences: &mut [(&[u32], Cache)]) -> Result<Tensor> {
        let (mut inputs, mut last_rows) = (Vec::new(), Vec::new());
        for (tokens, cache) in &mut *sequences {
            inputs.extend(tokens.iter().copied().zip(cache.len as u32..));
            last_rows.push(inputs.len() as u32 - 1);
            cache.len += tokens.len();
        }
        let rows = self.run(&inputs, |layer, rows| {
            let attended = sequences.iter_mut().zip(&last_rows).map(|((tokens, cache), &last)| {
                let own = rows.narrow(0, last as usize + 1 - tokens.len(), tokens.len())?;
                let [queries, keys, values] = self.by_head(&own, 1)?;
                let [keys, values] = cache.extend(layer, [keys, values])?;
                attend(&queries, keys, values)
            });
            Tensor::cat(&attended.collect::<Result<Vec<_>>>()?, 0)
        })?;
        self.scores(&rows.index_select(&Tensor::new(last_rows, self.device())?, 0)?)
    }

    /// All layers, on tokens with their positions. `attention` gets a layer's number and its
    /// queries, keys and values.
    fn run(
        &self,
        inputs: &[(u32, u32)],
        mut attention: impl FnMut(usize, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let positions = Tensor::from_iter(inputs.iter().map(|it| it.1), self.device())?;
        let mut rows = (self.embed(inputs)? + self.positions.embedding(&positions)?)?;
        for (number, layer) in self.layers.iter().enumerate() {
            rows = layer.attention.add_to(&rows, &self.split, |it| attention(number, it))?;
            rows = layer.perceptron.add_to(&rows, &self.split, Tensor::gelu)?;
        }
        Ok(rows)
    }

    /// One rank has each token's row, and the others add zeros to it.
    fn embed(&self, inputs: &[(u32, u32)]) -> Result<Tensor> {
        let (places, is_own): (Vec<u32>, Vec<f32>) = inputs
            .iter()
            .map(|&(token, _)| match self.vocabulary.contains(&(token as usize)) {
                true => (token - self.vocabulary.start as u32, 1.0),
                false => (0, 0.0),
            })
            .unzip();
        let rows = self.tokens.embedding(&Tensor::new(places, self.device())?)?;
        self.split.sum(&rows.broadcast_mul(&Tensor::new(is_own, self.device())?.unsqueeze(1)?)?)
    }

    fn scores(&self, rows: &Tensor) -> Result<Tensor> {
        self.split.replicate(&self.last_norm.of(rows)?)?.matmul(&self.tokens.t()?)
    }

    /// The queries, keys and values in the rows of so many equally long sequences, each by
    /// sequence, head and token.
    fn by_head(&self, rows: &Tensor, sequences: usize) -> Result<[Tensor; 3]> {
        let all = rows.reshape((sequences, rows.dim(0)? / sequences, 3, (), self.head_width))?;
        let one = |kind| all.get_on_dim(2, kind)?.transpose(1, 2)?.contiguous();
        Ok([one(0)?, one(1)?, one(2)?])
    }

    fn device(&self) -> &Device {
        self.tokens.device()
    }
}

/// Causal attention, with a row for each query. The queries are those of the last keys.
fn attend(queries: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
    let (sequences, _, new, head_width) = queries.dims4()?;
    let all = keys.dim(2)?;
    let row = |query| (0..all).map(move |key| if key <= query { 0.0 } else { f32::NEG_INFINITY });
    let mask = Tensor::from_iter((all - new..all).flat_map(row), queries.device())?;
    let scores = (queries.matmul(&keys.t()?)? / (head_width as f64).sqrt())?;
    let weights = softmax(&scores.broadcast_add(&mask.reshape((new, all))?)?, D::Minus1)?;
    weights.matmul(values)?.transpose(1, 2)?.reshape((sequences * new, ()))
}

impl Branch {
    fn add_to(
        &self,
        rows: &Tensor,
        split: &Split,
        between: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let input = split.replicate(&self.norm.of(rows)?)?;
        let inner = between(&input.matmul(&self.first[0])?.broadcast_add(&self.first[1])?)?;
        rows + split.sum(&inner.matmul(&self.second[0])?)?.broadcast_add(&self.second[1])?
    }
}

impl Norm {
    fn of(&self, rows: &Tensor) -> Result<Tensor> {
        // No gradient flows through candle's fused layer norm.
        layer_norm_slow(rows, &self.scale, &self.shift, self.epsilon)
    }
}

impl Cache {
    fn extend(&mut self, layer: usize, new: [Tensor; 2]) -> Result<&[Tensor; 2]> {
        match self.layers.get_mut(layer) {
            None => self.layers.push(new),
            Some(old) => {
                for (old, new) in old.iter_mut().zip(&new) {
                    *old = Tensor::cat(&[&*old, new], 2)?;
                }
            }
        }
        Ok(&self.layers[layer])
    }
}

/// The ranks that share the model, if any do.
struct Split(Option<TensorParallel>);

impl Split {
    /// This rank's part of `0..len`. Parts differ in length by one at most.
    fn share(&self, len: usize) -> Range<usize> {
        let Some(team) = &self.0 else { return 0..len };
        team.rank() * len / team.size()..(team.rank() + 1) * len / team.size()
    }

    /// A copy of this rank's parts along `dim`, which lets the rest be freed.
    fn keep(&self, whole: Tensor, dim: usize, parts: &[Range<usize>]) -> Result<Tensor> {
        if self.0.is_none() {
            return Ok(whole);
        }
        let parts = parts.iter().map(|part| whole.narrow(dim, part.start, part.len()));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, dim)?.force_contiguous()
    }

    fn replicate(&self, whole: &Tensor) -> Result<Tensor> {
        self.0.as_ref().map_or_else(|| Ok(whole.clone()), |team| team.replicate(whole))
    }

    fn sum(&self, term: &Tensor) -> Result<Tensor> {
        self.0.as_ref().map_or_else(|| Ok(term.clone()), |team| team.sum(term))
    }
}
