//! GPT-2 and the Llama family without dropout, layer by layer.
//!
//! A layer is a function of its weights and its input, so it knows nothing of shards, stages or
//! replicas. Along the tensor axis it only says where a tensor is a rank's term of a sum, or the input
//! of a rank's own work. Activations are `f32`, and have a row for each token, so one pass can take
//! sequences of different lengths.

pub mod layout;
mod ops;

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use unisono::train::candle::TensorParallel;

use self::layout::{Affine, Branch, Kind, Layer, Layout};
use crate::config::{Config, Family};

/// What one tensor rank computes. It holds no weights.
pub struct Model {
    pub layout: Layout,
    config: Config,
    split: Split,
    device: Device,
    /// The type in which matrices are multiplied.
    dtype: DType,
    /// For each of this rank's query heads, the place of its keys among those that the rank has.
    key_places: Option<Tensor>,
}

/// The tokens of one pass.
pub struct Batch {
    tokens: Vec<u32>,
    positions: Tensor,
    /// The cosines and sines of each token's rotary angles.
    rotation: Option<[Tensor; 2]>,
    /// In training, the token after each, and the number of the equally long sequences.
    targets: Option<(Vec<u32>, usize)>,
}

/// The keys and values of a sequence so far, for each block and for this rank's heads.
#[derive(Default)]
pub struct Cache {
    len: usize,
    blocks: Vec<[Tensor; 2]>,
}

impl Model {
    /// `layout` is [`Layout::for_serving`] or [`Layout::for_training`].
    pub fn new(
        config: &Config,
        layout: fn(&Config, usize) -> Layout,
        team: TensorParallel,
        device: &Device,
        dtype: DType,
    ) -> Result<Model> {
        let (layout, rank) = (layout(config, team.size()), team.rank());
        let first = layout.key_heads.as_ref().map_or(0, |it| it[rank].start);
        let group = config.heads / config.key_heads;
        let places = layout.heads[rank].clone().map(|head| (head / group - first) as u32);
        let key_places = (group > 1).then(|| Tensor::from_iter(places, device)).transpose()?;
        let split = Split { rank, team: (team.size() > 1).then_some(team) };
        Ok(Model {
            layout,
            config: config.clone(),
            split,
            device: device.clone(),
            dtype,
            key_places,
        })
    }

    /// For learning to predict each token from those before it, in windows of one length.
    pub fn batch(&self, windows: &[&[u32]]) -> Result<Batch> {
        let inputs = windows.iter().flat_map(|it| it[..it.len() - 1].iter().copied().zip(0..));
        let targets = windows.iter().flat_map(|window| window[1..].iter().copied()).collect();
        Ok(Batch { targets: Some((targets, windows.len())), ..self.place(inputs)? })
    }

    /// Computes one layer of a batch. The last gives the mean loss.
    pub fn train(
        &self,
        layer: &Layer,
        weights: &[Tensor],
        input: Option<&Tensor>,
        batch: &Batch,
    ) -> Result<Tensor> {
        let sequences = batch.targets.as_ref().map_or(1, |it| it.1);
        self.compute(layer, weights, input, batch, |heads| {
            let [queries, keys, values] = by_sequence(heads, sequences)?;
            self.attend(&queries, [&keys, &values])
        })
    }

    /// Feeds each sequence its new tokens. It gives a row of scores for the token after each, over
    /// this rank's [`vocabulary`](Self::vocabulary). `weights` has the rank's part of every weight.
    pub fn advance(&self, weights: &[Tensor], sequences: &mut [(&[u32], Cache)]) -> Result<Tensor> {
        let (mut inputs, mut last_rows) = (Vec::new(), Vec::new());
        for (tokens, cache) in &mut *sequences {
            inputs.extend(tokens.iter().copied().zip(cache.len as u32..));
            last_rows.push(inputs.len() as u32 - 1);
            cache.len += tokens.len();
        }
        let (batch, mut rows) = (self.place(inputs.into_iter())?, None::<Tensor>);
        for layer in &self.layout.layers {
            if let (Kind::LastNorm(_), Some(all)) = (&layer.kind, &rows) {
                rows = Some(all.index_select(&Tensor::new(&last_rows[..], &self.device)?, 0)?);
            }
            let weights = Vec::from_iter(layer.weights.iter().map(|&it| weights[it].clone()));
            rows = Some(self.compute(layer, &weights, rows.as_ref(), &batch, |heads| {
                let attended =
                    sequences.iter_mut().zip(&last_rows).map(|((tokens, cache), &last)| {
                        let start = last as usize + 1 - tokens.len();
                        let own = each(&heads, |it| it.narrow(0, start, tokens.len()))?;
                        let [queries, keys, values] = by_sequence(own, 1)?;
                        self.attend(&queries, cache.extend(layer.block, [keys, values])?.each_ref())
                    });
                Tensor::cat(&attended.collect::<Result<Vec<_>>>()?, 0)
            })?);
        }
        Ok(rows.expect("a model has layers"))
    }

    /// The tokens that this rank scores when it serves.
    pub fn vocabulary(&self) -> Range<usize> {
        self.layout.weights[0].bounds_on(self.split.rank).remove(0)
    }

    /// A batch of tokens with their positions.
    fn place(&self, inputs: impl Iterator<Item = (u32, u32)>) -> Result<Batch> {
        let (tokens, positions): (Vec<_>, Vec<_>) = inputs.unzip();
        let frequencies = &self.config.frequencies;
        let of_angles = |function: fn(f32) -> f32| {
            let row = |&at: &u32| frequencies.iter().map(move |it| function(at as f32 * it));
            let all = Tensor::from_iter(positions.iter().flat_map(row), &self.device)?;
            all.reshape((tokens.len(), 1, frequencies.len()))
        };
        let rotation = match self.config.family {
            Family::Gpt2 => None,
            Family::Llama => Some([of_angles(f32::cos)?, of_angles(f32::sin)?]),
        };
        Ok(Batch {
            tokens,
            positions: Tensor::new(positions, &self.device)?,
            rotation,
            targets: None,
        })
    }

    /// `attend` gets the queries, keys and values, each by token and head.
    fn compute(
        &self,
        layer: &Layer,
        weights: &[Tensor],
        input: Option<&Tensor>,
        batch: &Batch,
        attend: impl FnOnce([Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let rows = || input.expect("only the first layer has no input");
        match &layer.kind {
            Kind::Embeddings(tokens) => {
                let own = self.embed(&weights[0], &tokens[self.split.rank], batch)?;
                input.map_or_else(|| Ok(own.clone()), |earlier| earlier + &own)
            }
            Kind::Positions => weights.iter().try_fold(self.split.sum(rows())?, |rows, it| {
                rows + it.embedding(&batch.positions)?.to_dtype(DType::F32)?
            }),
            Kind::Attention(branch) => {
                let attended = attend(self.heads(branch, weights, rows(), batch)?)?;
                self.add_branch(branch, weights, rows(), &attended)
            }
            Kind::Perceptron(branch) => {
                let input = self.split.replicate(&self.norm(branch.norm, weights, rows())?)?;
                let first = |place: usize| self.affine(branch.first[place], weights, &input);
                let hidden = match self.config.family {
                    Family::Gpt2 => first(0)?.gelu()?,
                    Family::Llama => (first(0)?.silu()? * first(1)?)?,
                };
                self.add_branch(branch, weights, rows(), &hidden)
            }
            Kind::LastNorm(norm) => self.split.replicate(&self.norm(*norm, weights, rows())?),
            Kind::Scores(tokens) => {
                self.score(&weights[0], &tokens[self.split.rank], rows(), batch)
            }
            Kind::Loss => self.loss(rows()),
        }
    }

    /// The rows of those of the batch's tokens that are `own`, and zeros for the others.
    fn embed(&self, embeddings: &Tensor, own: &Range<usize>, batch: &Batch) -> Result<Tensor> {
        let (places, is_own) = self.locate(&batch.tokens, own)?;
        let rows = embeddings.embedding(&places)?.to_dtype(DType::F32)?.broadcast_mul(&is_own)?;
        let Some(padding) = self.config.padding.filter(|it| batch.tokens.contains(it)) else {
            return Ok(rows);
        };
        let (_, is_padding) =
            self.locate(&batch.tokens, &(padding as usize..padding as usize + 1))?;
        &rows - (&rows - rows.detach())?.broadcast_mul(&is_padding)?
    }

    /// Each token's place in `range`, and a column with 1 for those that are in it and 0 for the others.
    fn locate(&self, tokens: &[u32], range: &Range<usize>) -> Result<(Tensor, Tensor)> {
        let located = tokens.iter().map(|&token| match range.contains(&(token as usize)) {
            true => (token - range.start as u32, 1.0),
            false => (0, 0.0),
        });
        let (places, is_in): (Vec<u32>, Vec<f32>) = located.unzip();
        Ok((Tensor::new(places, &self.device)?, Tensor::new(is_in, &self.device)?.unsqueeze(1)?))
    }

    /// This rank's queries, keys and values, each by token and head.
    fn heads(
        &self,
        branch: &Branch,
        weights: &[Tensor],
        rows: &Tensor,
        batch: &Batch,
    ) -> Result<[Tensor; 3]> {
        let whole = self.norm(branch.norm, weights, rows)?;
        let input = self.split.replicate(&whole)?;
        each(&[0, 1, 2], |&kind| {
            let rows = match kind == 0 || self.layout.key_heads.is_some() {
                true => self.affine(branch.first[kind], weights, &input)?,
                false => {
                    self.split.replicate(&self.affine(branch.first[kind], weights, &whole)?)?
                }
            };
            let heads = rows.reshape((batch.tokens.len(), (), self.config.head_width))?;
            let rotation = batch.rotation.as_ref().filter(|_| kind < 2);
            rotation.map_or_else(|| Ok(heads.clone()), |it| ops::rotate(&heads, it))
        })
    }

    fn attend(&self, queries: &Tensor, keys_and_values: [&Tensor; 2]) -> Result<Tensor> {
        let [keys, values] = each(&keys_and_values, |&it| match &self.key_places {
            Some(places) => it.contiguous()?.index_select(places, 1),
            None => Ok(it.clone()),
        })?;
        ops::attend(queries, &keys, &values)
    }

    /// In serving, the scores of the `own` tokens. Training needs only two numbers of each row, and
    /// appends them to it: the log of the sum of the scores' exponentials, and the target's score.
    fn score(
        &self,
        head: &Tensor,
        own: &Range<usize>,
        rows: &Tensor,
        batch: &Batch,
    ) -> Result<Tensor> {
        let scores = self.multiply(&rows.narrow(1, 0, self.config.width)?, head, Family::Llama)?;
        let Some((targets, _)) = &batch.targets else { return Ok(scores) };
        let (places, is_own) = self.locate(targets, own)?;
        let target = (scores.gather(&places.unsqueeze(1)?, 1)? * is_own)?;
        Tensor::cat(&[rows, &ops::log_sum_exp(&scores)?, &target], 1)
    }

    /// The mean cross-entropy, from what `score` has appended for each block on each rank.
    fn loss(&self, rows: &Tensor) -> Result<Tensor> {
        let ((len, columns), width) = (rows.dims2()?, self.config.width);
        let pairs = self.split.gather(&rows.narrow(1, width, columns - width)?)?;
        let [sums, targets] = each(&[0, 1], |&it| pairs.reshape((len, (), 2))?.get_on_dim(2, it))?;
        (ops::log_sum_exp(&sums)? - targets.sum_keepdim(1)?)?.mean_all()
    }

    fn add_branch(
        &self,
        Branch { second, .. }: &Branch,
        weights: &[Tensor],
        rows: &Tensor,
        inner: &Tensor,
    ) -> Result<Tensor> {
        let term = self.multiply(inner, &weights[second.weight], self.config.family)?;
        rows + add_bias(self.split.sum(&term)?, *second, weights)?
    }

    fn affine(&self, affine: Affine, weights: &[Tensor], rows: &Tensor) -> Result<Tensor> {
        add_bias(self.multiply(rows, &weights[affine.weight], self.config.family)?, affine, weights)
    }

    /// The product with a matrix that is stored as this family stores them.
    fn multiply(&self, rows: &Tensor, matrix: &Tensor, family: Family) -> Result<Tensor> {
        let (rows, matrix) = (rows.to_dtype(self.dtype)?, matrix.to_dtype(self.dtype)?);
        let product = match family {
            Family::Gpt2 => rows.matmul(&matrix)?,
            Family::Llama => ops::times_transposed(&rows, &matrix)?,
        };
        product.to_dtype(DType::F32)
    }

    fn norm(
        &self,
        Affine { weight, bias }: Affine,
        weights: &[Tensor],
        rows: &Tensor,
    ) -> Result<Tensor> {
        ops::norm(rows, &weights[weight], bias.map(|it| &weights[it]), self.config.epsilon)
    }
}

fn add_bias(rows: Tensor, affine: Affine, weights: &[Tensor]) -> Result<Tensor> {
    affine.bias.into_iter().try_fold(rows, |rows, bias| rows.broadcast_add(&weights[bias]))
}

/// From tensors by token and head to ones by sequence, head and token, for equally long sequences.
fn by_sequence(heads: [Tensor; 3], sequences: usize) -> Result<[Tensor; 3]> {
    each(&heads, |it| {
        let (_, heads, head_width) = it.dims3()?;
        it.reshape((sequences, (), heads, head_width))?.transpose(1, 2)?.contiguous()
    })
}

/// `array::try_map`, which is not stable yet.
fn each<T, const N: usize>(
    all: &[T; N],
    map: impl FnMut(&T) -> Result<Tensor>,
) -> Result<[Tensor; N]> {
    Ok(all.iter().map(map).collect::<Result<Vec<_>>>()?.try_into().expect("it has that length"))
}

impl Cache {
    fn extend(&mut self, block: usize, new: [Tensor; 2]) -> Result<&[Tensor; 2]> {
        match self.blocks.get_mut(block) {
            None => self.blocks.push(new),
            Some(old) => {
                for (old, new) in old.iter_mut().zip(&new) {
                    *old = Tensor::cat(&[&*old, new], 2)?;
                }
            }
        }
        Ok(&self.blocks[block])
    }
}

/// The ranks that divide the layers, if several do.
struct Split {
    rank: usize,
    team: Option<TensorParallel>,
}

impl Split {
    fn replicate(&self, whole: &Tensor) -> Result<Tensor> {
        self.team.as_ref().map_or_else(|| Ok(whole.clone()), |team| team.replicate(whole))
    }

    fn sum(&self, term: &Tensor) -> Result<Tensor> {
        self.team.as_ref().map_or_else(|| Ok(term.clone()), |team| team.sum(term))
    }

    fn gather(&self, columns: &Tensor) -> Result<Tensor> {
        self.team.as_ref().map_or_else(|| Ok(columns.clone()), |team| team.gather(columns, 1))
    }
}
