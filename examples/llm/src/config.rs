//! A `config.json` of GPT-2 or of the Llama family, as `transformers` understands it.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// Layer norms, learnt positions and GELU.
    Gpt2,
    /// RMS norms, rotary positions and SwiGLU. Mistral and Qwen2 belong here too.
    Llama,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub vocabulary: usize,
    /// The most tokens in a sequence.
    pub positions: usize,
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// The heads of the keys and values, each of which serves a group of query heads.
    pub key_heads: usize,
    pub head_width: usize,
    /// The hidden units of a perceptron.
    pub hidden: usize,
    pub epsilon: f32,
    /// Whether the tokens are scored with their embeddings.
    pub is_tied: bool,
    pub biases: Biases,
    /// The angle for each position, by which each pair of a head's elements turns. GPT-2 has none.
    pub frequencies: Vec<f32>,
    /// The token whose embedding does not learn from being looked up.
    pub padding: Option<u32>,
    /// The token that stands for an empty prompt.
    pub start_of_text: u32,
    pub ends_of_text: Vec<u32>,
}

/// Which matrices have a bias.
#[derive(Clone, Copy, Debug)]
pub struct Biases {
    pub attention_input: bool,
    pub attention_output: bool,
    pub perceptron: bool,
}

impl Config {
    /// Fails on a setting that this crate does not implement, so that no model is silently another.
    pub fn of(json: &Value) -> Result<Config> {
        let mut config = match need::<String>(json, "model_type")?.as_str() {
            "gpt2" => gpt2(json)?,
            kind @ ("llama" | "mistral" | "qwen2") => llama(json, kind)?,
            other => bail!("its model_type is {other:?}, not gpt2, llama, mistral or qwen2"),
        };
        require(json, "quantization_config", Value::Null)?;
        config.ends_of_text = ends_of_text(json)?.context("it has no eos_token_id")?;
        let is_known = |token: &u32| (*token as usize) < config.vocabulary;
        let end = config.ends_of_text.iter().copied().find(is_known);
        let end = end.context("its eos_token_id is not in its vocabulary")?;
        config.start_of_text = get(json, "bos_token_id")?.filter(is_known).unwrap_or(end);
        Ok(config)
    }

    /// Checks that each of so many ranks gets a part of every layer.
    pub fn check_tensor_ranks(&self, ranks: usize) -> Result<()> {
        let counts =
            [(self.heads, "heads"), (self.hidden, "hidden units"), (self.vocabulary, "tokens")];
        for (count, what) in counts {
            ensure!(
                ranks <= count,
                "the model has only {count} {what} to share among {ranks} ranks"
            );
        }
        Ok(())
    }
}

/// The one or several `eos_token_id` of a `config.json` or a `generation_config.json`.
pub fn ends_of_text(json: &Value) -> Result<Option<Vec<u32>>> {
    match json["eos_token_id"].is_array() {
        true => get(json, "eos_token_id"),
        false => Ok(get(json, "eos_token_id")?.map(|token| vec![token])),
    }
}

fn gpt2(json: &Value) -> Result<Config> {
    require(json, "activation_function", json!("gelu_new"))?;
    require(json, "scale_attn_weights", json!(true))?;
    require(json, "scale_attn_by_inverse_layer_idx", json!(false))?;
    let (width, heads) = (count(json, "n_embd", None)?, count(json, "n_head", None)?);
    ensure!(width.is_multiple_of(heads), "{heads} heads cannot share a width of {width}");
    Ok(Config {
        family: Family::Gpt2,
        vocabulary: count(json, "vocab_size", None)?,
        positions: count(json, "n_positions", None)?,
        width,
        layers: count(json, "n_layer", None)?,
        heads,
        key_heads: heads,
        head_width: width / heads,
        hidden: count(json, "n_inner", Some(4 * width))?,
        epsilon: get(json, "layer_norm_epsilon")?.unwrap_or(1e-5),
        is_tied: get(json, "tie_word_embeddings")?.unwrap_or(true),
        biases: Biases { attention_input: true, attention_output: true, perceptron: true },
        frequencies: Vec::new(),
        padding: None,
        start_of_text: 0,
        ends_of_text: Vec::new(),
    })
}

fn llama(json: &Value, kind: &str) -> Result<Config> {
    require(json, "hidden_act", json!("silu"))?;
    let width = count(json, "hidden_size", None)?;
    let heads = count(json, "num_attention_heads", None)?;
    let key_heads = count(json, "num_key_value_heads", Some(heads))?;
    ensure!(heads.is_multiple_of(key_heads), "{heads} heads cannot share {key_heads} of keys");
    let head_width = count(json, "head_dim", Some(width / heads))?;
    ensure!(head_width.is_multiple_of(2), "a head of {head_width} elements cannot turn in pairs");

    let flag = |key| anyhow::Ok(get(json, key)?.unwrap_or(false));
    // In a sequence that is no longer than the window, sliding attention is full attention.
    let window = match kind == "mistral" || kind == "qwen2" && flag("use_sliding_window")? {
        true if json.get("sliding_window").is_none() => 4096,
        true => count(json, "sliding_window", Some(usize::MAX))?,
        false => usize::MAX,
    };
    let attention_output = kind == "llama" && flag("attention_bias")?;
    Ok(Config {
        family: Family::Llama,
        vocabulary: count(json, "vocab_size", None)?,
        positions: count(json, "max_position_embeddings", Some(2048))?.min(window),
        width,
        layers: count(json, "num_hidden_layers", None)?,
        heads,
        key_heads,
        head_width,
        hidden: count(json, "intermediate_size", None)?,
        epsilon: get(json, "rms_norm_eps")?.unwrap_or(1e-6),
        is_tied: flag("tie_word_embeddings")?,
        biases: Biases {
            attention_input: attention_output || kind == "qwen2",
            attention_output,
            perceptron: kind == "llama" && flag("mlp_bias")?,
        },
        frequencies: frequencies(json, head_width)?,
        // Some models give -1 for none.
        padding: json["pad_token_id"].as_u64().and_then(|it| it.try_into().ok()),
        start_of_text: 0,
        ends_of_text: Vec::new(),
    })
}

/// Up to version 4, `transformers` wrote `rope_theta` and `rope_scaling`. Now it writes `rope_parameters`.
fn frequencies(json: &Value, head_width: usize) -> Result<Vec<f32>> {
    let is_old = json["rope_scaling"].as_object().is_some_and(|it| !it.is_empty());
    let rope = &json[if is_old { "rope_scaling" } else { "rope_parameters" }];
    for settings in [json, rope] {
        let part = get(settings, "partial_rotary_factor")?.unwrap_or(1.0_f64);
        ensure!(part == 1.0, "its partial_rotary_factor is {part}, and only 1 is supported");
    }
    let base: f32 = get(rope, "rope_theta")?.or(get(json, "rope_theta")?).unwrap_or(1e4);
    let plain = (0..head_width).step_by(2).map(|it| 1.0 / base.powf(it as f32 / head_width as f32));
    let kind: Option<String> = get(rope, "rope_type")?.or(get(rope, "type")?);
    let frequencies = match kind.as_deref() {
        // Dynamic scaling begins only beyond the model's positions.
        None | Some("default" | "dynamic") => Vec::from_iter(plain),
        Some("linear") => {
            let factor: f32 = need(rope, "factor")?;
            plain.map(|it| it / factor).collect()
        }
        Some("llama3") => {
            let (factor, low, high): (f32, f32, f32) = (
                need(rope, "factor")?,
                need(rope, "low_freq_factor")?,
                need(rope, "high_freq_factor")?,
            );
            let key = "original_max_position_embeddings";
            let positions: f32 = get(json, key)?.map_or_else(|| need(rope, key), Ok)?;
            let scaled = |frequency: f32| {
                let kept = ((positions * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            plain.map(scaled).collect()
        }
        Some(other) => bail!("its rope_type is {other:?}, not default, dynamic, linear or llama3"),
    };
    ensure!(frequencies.iter().all(|it| it.is_finite()), "its rope settings give no finite angles");
    Ok(frequencies)
}

/// A missing setting and `null` both give `None`.
fn get<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Option<T>> {
    serde_json::from_value(json[key].clone()).with_context(|| format!("its {key} is {}", json[key]))
}

fn need<T: DeserializeOwned>(json: &Value, key: &str) -> Result<T> {
    get(json, key)?.with_context(|| format!("it has no {key}"))
}

fn count(json: &Value, key: &str, default: Option<usize>) -> Result<usize> {
    let count = get::<u32>(json, key)?.map(|it| it as usize).or(default);
    let count = count.with_context(|| format!("it has no {key}"))?;
    ensure!(count > 0, "its {key} is 0");
    Ok(count)
}

fn require(json: &Value, key: &str, supported: Value) -> Result<()> {
    let value = json.get(key).unwrap_or(&supported);
    ensure!(*value == supported, "its {key} is {value}, and only {supported} is supported");
    Ok(())
}
