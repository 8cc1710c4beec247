//! The tiny models, and the tests of the library that reads and computes them.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Tensor};
use common::{assert_close, assert_says};
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use unisono::Comm;
use unisono::train::candle::TensorParallel;
use unisono_llm::config::Config;
use unisono_llm::model::layout::Layout;
use unisono_llm::model::{Cache, Model};
use unisono_llm::pretrained::Pretrained;
use unisono_llm::tokenizer::Tokenizer;

use crate::values;

/// The tokens are bytes, and these first ones are the visible ones of ASCII.
const VISIBLE: usize = 94;

/// Six heads.
pub static GPT2: Tiny = Tiny::new("tiny-gpt2", || config(24, 6, 2));

/// Six heads in three groups, a head of its own, Llama 3's rotary scaling, and `bf16` in several files.
pub static LLAMA: Tiny = Tiny::new("tiny-llama", || {
    json!({
        "model_type": "llama", "vocab_size": 257, "max_position_embeddings": 256,
        "eos_token_id": [256, 255], "hidden_size": 18, "head_dim": 8, "intermediate_size": 37,
        "num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 3,
        "rms_norm_eps": 1e-5, "torch_dtype": "bfloat16", "rope_theta": 100.0,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    })
});

/// One head of keys, biases, a tied head, linear rotary scaling, and the letter e for padding.
pub static QWEN: Tiny = Tiny::new("tiny-qwen", || {
    json!({
        "model_type": "qwen2", "vocab_size": 260, "max_position_embeddings": 256,
        "eos_token_id": 256, "pad_token_id": 68, "hidden_size": 12, "intermediate_size": 50,
        "num_attention_heads": 3, "num_key_value_heads": 1, "num_hidden_layers": 2,
        "tie_word_embeddings": true,
        "rope_parameters": { "rope_type": "linear", "factor": 2.0, "rope_theta": 50.0 },
    })
});

/// A sliding window as long as the tests' sequences, and dynamic rotary scaling.
pub static MISTRAL: Tiny = Tiny::new("tiny-mistral", || {
    json!({
        "model_type": "mistral", "vocab_size": 257, "max_position_embeddings": 64,
        "eos_token_id": 256, "hidden_size": 16, "intermediate_size": 24, "sliding_window": 33,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2,
        "rope_theta": 30.0, "rope_scaling": { "type": "dynamic", "factor": 4.0 },
    })
});

pub struct Tiny {
    name: &'static str,
    config: fn() -> Value,
    folder: OnceLock<PathBuf>,
    /// See [`Place::unbroken`](crate::place::Place::unbroken).
    pub unbroken: OnceLock<(Vec<f32>, Vec<f32>)>,
}

impl Tiny {
    const fn new(name: &'static str, config: fn() -> Value) -> Tiny {
        Tiny { name, config, folder: OnceLock::new(), unbroken: OnceLock::new() }
    }

    pub fn folder(&self) -> &Path {
        self.folder.get_or_init(|| {
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(self.name);
            write_model(&folder, &(self.config)());
            folder
        })
    }
}

/// A GPT-2.
pub fn config(width: usize, heads: usize, layers: usize) -> Value {
    json!({
        "model_type": "gpt2", "vocab_size": 257, "n_positions": 256, "eos_token_id": 256,
        "n_embd": width, "n_head": heads, "n_layer": layers, "layer_norm_epsilon": 1e-5,
    })
}

/// Weights that are the same in every release, and that favour visible tokens.
fn weights(config: &Config) -> BTreeMap<String, Tensor> {
    let filled = Layout::for_serving(config, 1).weights.into_iter().map(|weight| {
        let (name, mut bytes) = (weight.name, vec![0; weight.shape.iter().product()]);
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
        let (is_vector, is_by_token) =
            (weight.shape.len() == 1, weight.shape[0] == config.vocabulary);
        let value = |(index, byte): (usize, u8)| match f32::from(byte) / 256.0 - 0.5 {
            noise if is_vector && name.ends_with("weight") => 1.0 + noise,
            noise if is_vector || is_by_token && index >= VISIBLE * config.width => noise / 4.0,
            noise => noise,
        };
        let values = Vec::from_iter(bytes.into_iter().enumerate().map(value));
        (name, Tensor::from_vec(values, weight.shape, &Device::Cpu).unwrap())
    });
    filled.collect()
}

pub fn write_model(folder: &Path, config: &Value) {
    let mut alphabet = Vec::from_iter(ByteLevel::alphabet());
    alphabet.sort();
    let vocabulary = HashMap::<_, _>::from_iter(alphabet.into_iter().zip(0..));
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let tokenizer = json!({
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
        "pre_tokenizer": bytes, "decoder": bytes,
        "added_tokens": [{
            "id": 256, "content": "<|endoftext|>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
    });
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let weights = weights(&Config::of(config).unwrap());
    if config["torch_dtype"] != "bfloat16" {
        let weights = HashMap::from_iter(weights);
        return candle_core::safetensors::save(&weights, folder.join("model.safetensors")).unwrap();
    }
    let (mut files, mut index) = (HashMap::<_, HashMap<_, _>>::new(), BTreeMap::new());
    for (number, (name, weight)) in weights.into_iter().enumerate() {
        let file = format!("model-0000{}-of-00003.safetensors", 1 + number % 3);
        index.insert(name.clone(), file.clone());
        files.entry(file).or_default().insert(name, weight.to_dtype(DType::BF16).unwrap());
    }
    for (file, weights) in files {
        candle_core::safetensors::save(&weights, folder.join(file)).unwrap();
    }
    let index = json!({ "metadata": {}, "weight_map": index });
    fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
}

fn open(folder: &Path) -> anyhow::Result<Pretrained> {
    unisono_llm::runtime()?.block_on(Pretrained::open(folder))
}

/// This rank's part of a model.
fn load(pretrained: &Pretrained, comm: Comm) -> anyhow::Result<(Model, Vec<Tensor>)> {
    let (rank, team, stored) = (comm.rank(), TensorParallel::new(comm), pretrained.weights()?);
    let model =
        Model::new(&pretrained.config, Layout::for_serving, team, &Device::Cpu, DType::F32)?;
    let weights = model
        .layout
        .weights
        .iter()
        .map(|it| stored.read(&it.name, &it.bounds_on(rank), DType::F32));
    let weights = weights.collect::<anyhow::Result<_>>()?;
    Ok((model, weights))
}

#[test]
fn a_divided_model_with_caches_scores_as_the_whole_one_does_without() {
    for (tiny, ranks) in [(&GPT2, 4), (&LLAMA, 2), (&LLAMA, 5), (&QWEN, 2)] {
        let pretrained = Arc::new(open(tiny.folder()).unwrap());
        let compare = async move |comm| {
            let (whole, all) = load(&pretrained, Comm::local(1)?.remove(0))?;
            let (part, own) = load(&pretrained, comm)?;
            let texts: [&[u32]; 2] = [&[5, 200, 7, 256, 0], &[90, 91, 3]];

            let mut sequences =
                [(&texts[0][..3], Cache::default()), (&texts[1][..2], Cache::default())];
            part.advance(&own, &mut sequences)?;
            (sequences[0].0, sequences[1].0) = (&texts[0][3..], &texts[1][2..]);
            let got = part.advance(&own, &mut sequences)?;
            for (row, text) in texts.into_iter().enumerate() {
                let expected = values(&whole.advance(&all, &mut [(text, Cache::default())])?);
                assert_close(&values(&got.get(row)?), &expected[part.vocabulary()], 1e-4);
            }
            anyhow::Ok(())
        };
        common::threads::ranks(ranks, compare).into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn a_model_that_would_be_computed_wrongly_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path(), &(LLAMA.config)());
    let refusal = || format!("{:#}", open(folder.path()).err().unwrap());
    for (key, value, word) in [
        ("rope_scaling", json!({ "type": "yarn", "factor": 4.0 }), "yarn"),
        ("rope_scaling", json!({ "rope_type": "llama3", "factor": 4.0 }), "no low_freq_factor"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("quantization_config", json!({}), "quantization_config"),
        ("num_key_value_heads", json!(4), "6 heads cannot share 4"),
        ("num_key_value_heads", json!(2), "shape mismatch"),
        ("num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("mlp_bias", json!(true), "gate_proj.bias"),
    ] {
        let mut config = (LLAMA.config)();
        config[key] = value;
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert_says(refusal(), &[word]);
    }
    fs::remove_file(folder.path().join("model-00002-of-00003.safetensors")).unwrap();
    assert_says(refusal(), &["no model-00002-of-00003.safetensors"]);
    let index = json!({ "weight_map": { "lm_head.weight": "../model.safetensors" } });
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_says(refusal(), &["not in the model's folder"]);
}

#[test]
fn a_tied_model_may_have_only_its_head_and_a_configuration_from_windows() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = (QWEN.config)();
    write_model(folder.path(), &config);
    let mut tensors = HashMap::from_iter(weights(&Config::of(&config).unwrap()));
    let embeddings = tensors.remove("model.embed_tokens.weight").unwrap();
    tensors.insert("lm_head.weight".into(), embeddings);
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    fs::write(folder.path().join("config.json"), format!("\u{feff}{config:#}\r\n")).unwrap();
    let [renamed, usual] = [folder.path(), QWEN.folder()].map(|folder| {
        let (_, weights) = load(&open(folder).unwrap(), Comm::local(1).unwrap().remove(0)).unwrap();
        Vec::from_iter(weights.iter().map(values))
    });
    assert!(renamed == usual);

    config["tie_word_embeddings"] = false.into();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    assert_says(
        format!("{:#}", open(folder.path()).err().unwrap()),
        &["no tensor", "embed_tokens"],
    );
}

/// Llama 2's tokenizer begins a text with a token and a space, and drops that space when it decodes.
#[test]
fn a_tokenizer_that_begins_with_a_space_gets_it_once() {
    let (start, space) = (json!({ "SpecialToken": { "id": "<s>", "type_id": 0 } }), "\u{2581}");
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let json = json!({
        "model": { "type": "BPE", "vocab": { "<s>": 0, space: 1, "a": 2, "b": 3 }, "merges": [] },
        "normalizer": { "type": "Sequence", "normalizers": [
            { "type": "Prepend", "prepend": space },
            { "type": "Replace", "pattern": { "String": " " }, "content": space },
        ] },
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text], "pair": [start, text],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } },
        },
        "decoder": { "type": "Sequence", "decoders": [
            { "type": "Replace", "pattern": { "String": space }, "content": " " },
            { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] },
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json.to_string()).unwrap();
    let tokenizer = Tokenizer::read(file.path(), 4).unwrap();
    // This text is encoded in two pieces.
    let tokens = tokenizer.encode(&["ab"; 23_000].join(" ")).unwrap();
    assert!(tokens == [vec![0], [1, 2, 3].repeat(23_000)].concat());
    assert_eq!(tokenizer.decode_after(&[0, 1, 2], &[1, 3]).unwrap(), " b");
}
