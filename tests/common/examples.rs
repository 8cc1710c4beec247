//! The examples' programs.

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

/// An example, built afresh as these tests were: a filtered `cargo test` builds none.
pub fn program(name: &str) -> PathBuf {
    // scripts/test-gpu puts it beside the tests, for a machine without cargo.
    let beside = std::env::current_exe().unwrap().with_file_name(name);
    if beside.exists() {
        return beside;
    }
    static BUILD: Once = Once::new();
    BUILD.call_once(|| {
        let features = [
            ("candle", cfg!(feature = "candle")),
            ("candle-cuda", cfg!(feature = "candle-cuda")),
            ("compression", cfg!(feature = "compression")),
            ("cuda", cfg!(feature = "cuda")),
            ("gpt2", cfg!(feature = "gpt2")),
        ];
        let mut cargo = assert_cmd::Command::new(env!("CARGO"));
        // Cargo sets these for a test. Build scripts that watch them would run again, in turns.
        for (name, _) in std::env::vars_os() {
            let is_like = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
            if ["CARGO_MANIFEST_", "CARGO_PKG_", "OUT_DIR"].into_iter().any(is_like) {
                cargo.env_remove(name);
            }
        }
        cargo
            .args(["build", "--examples"])
            .args(features.iter().filter(|it| it.1).map(|it| format!("--features={}", it.0)))
            .args((!cfg!(debug_assertions)).then_some("--release"))
            .timeout(Duration::from_secs(1200))
            .assert()
            .success();
    });
    Path::new(env!("CARGO_BIN_EXE_unisono")).with_file_name("examples").join(name)
}
