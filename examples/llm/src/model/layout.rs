//! A model as a list of layers and a list of weights, and which part of each weight a tensor rank has.
//!
//! As in Megatron-LM, the ranks divide the heads, the hidden units and the vocabulary. A rank has some
//! outputs of a branch's first matrices and the same inputs of its second, so what lies between them
//! needs no communication, and one sum joins the results.

use std::ops::Range;

use crate::config::{Config, Family};

/// The name of the tokens' embeddings, in the order of [`Family`].
pub const EMBEDDINGS: [&str; 2] = ["transformer.wte.weight", "model.embed_tokens.weight"];
/// The name of the matrix that scores the tokens, unless that is tied to their embeddings.
pub const HEAD: &str = "lm_head.weight";

/// A box of a tensor: a range of indices along each dimension.
pub type Bounds = Vec<Range<usize>>;

pub struct Layout {
    pub weights: Vec<Weight>,
    pub layers: Vec<Layer>,
    /// Each rank's query heads.
    pub(super) heads: Vec<Range<usize>>,
    /// Each rank's heads of keys and values. `None` if there are too few, and all ranks have all.
    pub(super) key_heads: Option<Vec<Range<usize>>>,
}

/// A box of one of the tensors in a model's files. Most are the whole tensor. But GPT-2 stores its
/// queries, keys and values as one, and training takes the vocabulary in blocks.
#[derive(Clone, PartialEq)]
pub struct Weight {
    pub name: String,
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    pub bounds: Bounds,
    /// The dimension that the ranks divide, and each rank's range, counted from the box's start.
    pub division: Option<(usize, Vec<Range<usize>>)>,
}

pub struct Layer {
    pub(super) kind: Kind,
    /// The transformer block that it is in, or is next to.
    pub block: usize,
    /// Its weights, as places in [`Layout::weights`]. `kind` names them by their places in this list.
    pub weights: Vec<usize>,
}

pub(super) enum Kind {
    /// Adds the embeddings of these tokens, which are in each rank's part of a block of the vocabulary.
    Embeddings(Vec<Range<usize>>),
    /// Joins the ranks' embeddings, and adds those of the positions if it has such a weight.
    Positions,
    Attention(Branch),
    Perceptron(Branch),
    LastNorm(Affine),
    /// Scores these tokens, which are as for `Embeddings`.
    Scores(Vec<Range<usize>>),
    Loss,
}

pub(super) struct Branch {
    pub norm: Affine,
    pub first: Vec<Affine>,
    pub second: Affine,
}

#[derive(Clone, Copy)]
pub(super) struct Affine {
    pub weight: usize,
    pub bias: Option<usize>,
}

impl Layout {
    /// The layers that give scores, for `ranks` that have passed [`Config::check_tensor_ranks`].
    pub fn for_serving(config: &Config, ranks: usize) -> Layout {
        Layout::new(config, ranks, 1)
    }

    /// The layers that give a loss. The vocabulary is taken in blocks of about a perceptron's size, as
    /// a sharded rank would otherwise need more memory to gather it than for all of its own state.
    pub fn for_training(config: &Config, ranks: usize) -> Layout {
        let mut layout = Layout::new(config, ranks, config.vocabulary.div_ceil(2 * config.hidden));
        layout.layers.push(Layer {
            kind: Kind::Loss,
            block: config.layers - 1,
            weights: Vec::new(),
        });
        layout
    }

    fn new(config: &Config, ranks: usize, vocabulary_blocks: usize) -> Layout {
        let key_heads = (ranks <= config.key_heads).then(|| shares(config.key_heads, ranks));
        let heads = match &key_heads {
            Some(key_heads) => scaled(key_heads, config.heads / config.key_heads),
            None => shares(config.heads, ranks),
        };
        let layout = Layout { weights: Vec::new(), layers: Vec::new(), heads, key_heads };
        let mut builder = Builder { config, ranks, layout, listed: Vec::new() };
        let embeddings = EMBEDDINGS[config.family as usize];
        let last_norm = match config.family {
            Family::Gpt2 => "transformer.ln_f",
            Family::Llama => "model.norm",
        };
        let (blocks, last) = (shares(config.vocabulary, vocabulary_blocks), config.layers - 1);
        for tokens in &blocks {
            builder.layer(0, |it| Kind::Embeddings(it.vocabulary(embeddings, tokens)));
        }
        builder.layer(0, Builder::positions);
        for block in 0..config.layers {
            builder.layer(block, |it| Kind::Attention(it.attention(block)));
            builder.layer(block, |it| Kind::Perceptron(it.perceptron(block)));
        }
        builder.layer(last, |it| Kind::LastNorm(it.norm(last_norm)));
        let head = if config.is_tied { embeddings } else { HEAD };
        for tokens in &blocks {
            builder.layer(last, |it| Kind::Scores(it.vocabulary(head, tokens)));
        }
        builder.layout
    }
}

impl Weight {
    fn whole(name: String, shape: &[usize]) -> Weight {
        let bounds = shape.iter().map(|&len| 0..len).collect();
        Weight { name, shape: shape.into(), bounds, division: None }
    }

    /// The box of the whole tensor that a tensor rank has.
    pub fn bounds_on(&self, rank: usize) -> Bounds {
        let mut bounds = self.bounds.clone();
        if let Some((dimension, ranges)) = &self.division {
            bounds[*dimension] = shifted(&ranges[rank], bounds[*dimension].start);
        }
        bounds
    }
}

struct Builder<'a> {
    config: &'a Config,
    ranks: usize,
    layout: Layout,
    /// The weights of the layer that is being built.
    listed: Vec<usize>,
}

/// The outputs of one of a branch's first matrices.
struct Outputs<'a> {
    /// Their range among those of the stored matrix, and the number of all those.
    within: (Range<usize>, usize),
    division: Option<&'a [Range<usize>]>,
}

impl Builder<'_> {
    fn layer(&mut self, block: usize, kind: impl FnOnce(&mut Self) -> Kind) {
        let (kind, weights) = (kind(self), std::mem::take(&mut self.listed));
        self.layout.layers.push(Layer { kind, block, weights });
    }

    /// Lists a weight for the present layer, and gives its place there. A tied one is there already.
    fn add(&mut self, weight: Weight) -> usize {
        let weights = &mut self.layout.weights;
        self.listed.push(weights.iter().position(|it| *it == weight).unwrap_or_else(|| {
            weights.push(weight);
            weights.len() - 1
        }));
        self.listed.len() - 1
    }

    /// Lists a block of the vocabulary, and gives each rank's tokens in it.
    fn vocabulary(&mut self, name: &str, tokens: &Range<usize>) -> Vec<Range<usize>> {
        let mut weight = Weight::whole(name.into(), &[self.config.vocabulary, self.config.width]);
        weight.bounds[0] = tokens.clone();
        weight.division = Some((0, shares(tokens.len(), self.ranks)));
        let own = Vec::from_iter((0..self.ranks).map(|rank| weight.bounds_on(rank).remove(0)));
        self.add(weight);
        own
    }

    fn positions(&mut self) -> Kind {
        let Config { family, positions, width, .. } = *self.config;
        if family == Family::Gpt2 {
            self.add(Weight::whole("transformer.wpe.weight".into(), &[positions, width]));
        }
        Kind::Positions
    }

    fn attention(&mut self, block: usize) -> Branch {
        let Config { family, width, heads, key_heads, head_width, biases, .. } = *self.config;
        let queries = scaled(&self.layout.heads, head_width);
        let keys = self.layout.key_heads.as_ref().map(|it| scaled(it, head_width));
        let divisions = [Some(&queries[..]), keys.as_deref(), keys.as_deref()];
        let names = match family {
            Family::Gpt2 => ["ln_1", "attn.c_attn", "attn.c_attn", "attn.c_attn", "attn.c_proj"],
            Family::Llama => [
                "input_layernorm",
                "self_attn.q_proj",
                "self_attn.k_proj",
                "self_attn.v_proj",
                "self_attn.o_proj",
            ],
        };
        let [norm, first @ .., second] = names.map(|name| self.in_block(block, name));
        let norm = self.norm(&norm);
        let first = (0..3).map(|kind| {
            let len = head_width * if kind == 0 { heads } else { key_heads };
            let within = match family {
                Family::Gpt2 => (kind * width..(kind + 1) * width, 3 * width),
                Family::Llama => (0..len, len),
            };
            let outputs = Outputs { within, division: divisions[kind] };
            self.first(&first[kind], outputs, biases.attention_input)
        });
        let first = first.collect();
        Branch { norm, first, second: self.second(&second, queries, biases.attention_output) }
    }

    fn perceptron(&mut self, block: usize) -> Branch {
        let Config { family, hidden, biases, .. } = *self.config;
        let (norm, first, second): (_, &[_], _) = match family {
            Family::Gpt2 => ("ln_2", &["mlp.c_fc"], "mlp.c_proj"),
            Family::Llama => {
                ("post_attention_layernorm", &["mlp.gate_proj", "mlp.up_proj"], "mlp.down_proj")
            }
        };
        let (norm, units) = (self.norm(&self.in_block(block, norm)), shares(hidden, self.ranks));
        let first = Vec::from_iter(first.iter().map(|name| {
            let outputs = Outputs { within: (0..hidden, hidden), division: Some(&units) };
            self.first(&self.in_block(block, name), outputs, biases.perceptron)
        }));
        let second = self.second(&self.in_block(block, second), units, biases.perceptron);
        Branch { norm, first, second }
    }

    fn norm(&mut self, name: &str) -> Affine {
        let weight = self.add(Weight::whole(format!("{name}.weight"), &[self.config.width]));
        Affine { weight, bias: (self.config.family == Family::Gpt2).then(|| self.whole_bias(name)) }
    }

    fn first(&mut self, name: &str, outputs: Outputs, has_bias: bool) -> Affine {
        let (Outputs { within: (range, len), division }, along) =
            (outputs, self.output_dimension());
        let mut shape = [self.config.width; 2];
        shape[along] = len;
        let mut add = |suffix: &str, shape: &[usize], dimension: usize| {
            let mut weight = Weight::whole(format!("{name}.{suffix}"), shape);
            weight.bounds[dimension] = range.clone();
            weight.division = division.map(|it| (dimension, it.into()));
            self.add(weight)
        };
        Affine {
            weight: add("weight", &shape, along),
            bias: has_bias.then(|| add("bias", &[len], 0)),
        }
    }

    fn second(&mut self, name: &str, inputs: Vec<Range<usize>>, has_bias: bool) -> Affine {
        let (mut shape, along) = ([self.config.width; 2], 1 - self.output_dimension());
        shape[along] = inputs.iter().map(Range::len).sum();
        let whole = Weight::whole(format!("{name}.weight"), &shape);
        let weight = self.add(Weight { division: Some((along, inputs)), ..whole });
        Affine { weight, bias: has_bias.then(|| self.whole_bias(name)) }
    }

    fn whole_bias(&mut self, name: &str) -> usize {
        self.add(Weight::whole(format!("{name}.bias"), &[self.config.width]))
    }

    /// GPT-2's matrices have a column for each output, and Llama's a row.
    fn output_dimension(&self) -> usize {
        usize::from(self.config.family == Family::Gpt2)
    }

    fn in_block(&self, block: usize, name: &str) -> String {
        match self.config.family {
            Family::Gpt2 => format!("transformer.h.{block}.{name}"),
            Family::Llama => format!("model.layers.{block}.{name}"),
        }
    }
}

/// `0..len` in so many parts, which differ in length by one at most.
fn shares(len: usize, parts: usize) -> Vec<Range<usize>> {
    (0..parts).map(|part| part * len / parts..(part + 1) * len / parts).collect()
}

fn scaled(ranges: &[Range<usize>], factor: usize) -> Vec<Range<usize>> {
    ranges.iter().map(|it| it.start * factor..it.end * factor).collect()
}

pub fn shifted(range: &Range<usize>, offset: usize) -> Range<usize> {
    range.start + offset..range.end + offset
}
