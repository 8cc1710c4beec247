//! `cargo +nightly fuzz run launcher`
#![no_main]
#![allow(unused, reason = "only the parsers of the command are called")]

#[path = "../../../src/bin/unisono/os/mod.rs"]
mod os;
#[path = "../../../src/bin/unisono/run/mod.rs"]
mod run;
#[path = "../../../src/bin/unisono/topology.rs"]
mod topology;

fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(future)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| run::fuzz(bytes));
