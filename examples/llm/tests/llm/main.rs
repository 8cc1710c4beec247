//! `finetune` and `serve`, run as users run them, on a tiny GPT-2 with random weights.
//!
//! The figures from PyTorch are what reference.py prints for the model that these tests leave in
//! target/tmp, with the arguments `target/tmp/tiny-gpt2 story.txt 32 3 0.01 "Once upon" 24`.

mod finetune;
mod hub;
mod serve;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use common::{assert_close, programs};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use unisono::train::candle::TensorParallel;
use unisono_llm::model::{Cache, Gpt2, Sizes};

const STORY: &str = include_str!("story.txt");
/// The tokens are bytes, and these first ones are the visible ones of ASCII.
const VISIBLE: usize = 94;

fn finetune() -> PathBuf {
    programs::binary(env!("CARGO_BIN_EXE_finetune"))
}

fn serve() -> PathBuf {
    programs::binary(env!("CARGO_BIN_EXE_serve"))
}

fn unisono() -> PathBuf {
    programs::unisono_command(env!("CARGO_BIN_EXE_serve"))
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().and_then(|it| it.to_vec1()).unwrap()
}

fn config(width: usize, heads: usize, layers: usize) -> serde_json::Value {
    json!({
        "model_type": "gpt2", "vocab_size": 257, "n_positions": 256, "eos_token_id": 256,
        "n_embd": width, "n_head": heads, "n_layer": layers, "layer_norm_epsilon": 1e-5,
    })
}

/// Weights that are the same in every release, and that favour visible tokens.
fn weights(sizes: Sizes) -> Result<HashMap<String, Tensor>> {
    let map = VarMap::new();
    Gpt2::new(sizes, &VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu), None)?;
    let variables = map.data().lock().unwrap().clone();
    let filled = variables.into_iter().map(|(name, variable)| {
        let mut bytes = vec![0; variable.elem_count()];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
        let value = |(index, byte): (usize, u8)| match f32::from(byte) / 256.0 - 0.5 {
            noise if name.contains("ln_") && name.ends_with("weight") => 1.0 + noise,
            noise if name.contains("wte") && index >= VISIBLE * sizes.width => noise / 4.0,
            noise if name.ends_with("bias") => noise / 4.0,
            noise => noise,
        };
        let values = Vec::from_iter(bytes.into_iter().enumerate().map(value));
        Ok((name, Tensor::from_vec(values, variable.shape(), &Device::Cpu)?))
    });
    filled.collect()
}

fn write_model(folder: &Path, config: &serde_json::Value) {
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
    let weights = weights(serde_json::from_value(config.clone()).unwrap()).unwrap();
    candle_core::safetensors::save(&weights, folder.join("model.safetensors")).unwrap();
}

/// The folder of a model with six heads.
fn tiny() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tiny-gpt2");
        write_model(&folder, &config(24, 6, 2));
        folder
    })
}

/// The processes that `parent` has started, by rank.
fn ranks_of(parent: u32) -> Vec<u32> {
    let ranks = common::process::entries("/proc").into_iter().filter_map(|process| {
        let status = fs::read_to_string(process.join("status")).ok()?;
        status.contains(&format!("\nPPid:\t{parent}\n")).then_some(())?;
        let variables =
            String::from_utf8_lossy(&fs::read(process.join("environ")).ok()?).into_owned();
        let rank = variables.split('\0').find_map(|it| it.strip_prefix("RANK="))?;
        Some((rank.parse::<u32>().ok()?, process.file_name()?.to_str()?.parse().ok()?))
    });
    std::collections::BTreeMap::from_iter(ranks).into_values().collect()
}

fn signal(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

#[track_caller]
fn assert_all_end(processes: &[u32]) {
    let is_running = |id: &u32| {
        fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|it| !it.contains(") Z "))
    };
    common::process::eventually("the ranks end", || !processes.iter().any(is_running));
}

#[test]
fn a_divided_model_with_caches_scores_as_the_whole_one_does_without() {
    let compare = async |comm| {
        let sizes: Sizes = serde_json::from_value(config(24, 6, 2)).unwrap();
        let weights = VarBuilder::from_tensors(weights(sizes)?, DType::F32, &Device::Cpu);
        let whole = Gpt2::new(sizes, &weights, None)?;
        let part = Gpt2::new(sizes, &weights, Some(TensorParallel::new(comm)))?;
        let texts: [&[u32]; 2] = [&[5, 200, 7, 256, 0], &[90, 91, 3]];

        let mut sequences =
            [(&texts[0][..3], Cache::default()), (&texts[1][..2], Cache::default())];
        part.advance(&mut sequences)?;
        (sequences[0].0, sequences[1].0) = (&texts[0][3..], &texts[1][2..]);
        let got = part.advance(&mut sequences)?;
        for (row, text) in texts.into_iter().enumerate() {
            let expected = whole.advance(&mut [(text, Cache::default())])?.get(0)?;
            let own = expected.narrow(0, part.vocabulary.start, part.vocabulary.len())?;
            let got = got.get(row)?;
            assert_eq!((got.dims(), got.dtype()), (own.dims(), own.dtype()));
            assert!(got.device().same_device(own.device()));
            assert_close(&values(&got), &values(&own), 1e-4);
        }
        // The loss of a window of two is that of the scores after its first token.
        let scores = whole.advance(&mut [(&[5], Cache::default())])?;
        let loss =
            candle_nn::loss::cross_entropy(&scores, &Tensor::new(&[200_u32], &Device::Cpu)?)?;
        assert_close(&values(&whole.loss(&[&[5, 200]])?), &values(&loss), 1e-5);
        Result::Ok(())
    };
    common::threads::ranks(4, compare).into_iter().for_each(Result::unwrap);
}
