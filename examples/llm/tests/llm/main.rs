//! `finetune` and `serve`, run as users run them, on tiny models with random weights.
//!
//! The figures from PyTorch are what reference.py prints for the models that these tests leave in
//! target/tmp, with arguments such as `target/tmp/tiny-gpt2 story.txt 32 3 0.01 "Once upon" 24`.

mod finetune;
mod hub;
mod meshes;
mod models;
mod place;
mod serve;

use std::fs;
use std::path::PathBuf;

use candle_core::Tensor;
use common::programs;
use rustix::process::{Pid, Signal, kill_process};

const STORY: &str = include_str!("story.txt");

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
