//! Finds the programs that tests run, and builds those that `cargo test` does not.
//!
//! Cargo builds a package's own binaries for its tests, but not its examples if the run is
//! filtered, and never the binaries of another package. So a test that needs such a program runs
//! `cargo build` itself, unless one of the scripts has provided the program:
//!
//! - scripts/test-gpu copies the programs beside the test binaries, for a machine without cargo.
//! - scripts/test builds the whole workspace first, and sets `TEST_PROGRAMS_ARE_BUILT`. A second
//!   build of one package would resolve other features, and compile the library and candle again.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

/// The path of an example of the root package, built with the features of the calling test.
#[macro_export]
macro_rules! example {
    ($name:expr) => {
        $crate::programs::example(
            $name,
            env!("CARGO_BIN_EXE_unisono"),
            &[
                ("candle", cfg!(feature = "candle")),
                ("candle-cuda", cfg!(feature = "candle-cuda")),
                ("compression", cfg!(feature = "compression")),
                ("cuda", cfg!(feature = "cuda")),
            ],
        )
    };
}

/// The path of a binary of the test's own package, given cargo's `CARGO_BIN_EXE_*` for it.
pub fn binary(built_by_cargo: &str) -> PathBuf {
    let path = Path::new(built_by_cargo);
    beside_the_test(path.file_name().unwrap()).unwrap_or_else(|| path.into())
}

/// The path of the `unisono` command, for the tests of another package. `own_binary` is any of that
/// package's `CARGO_BIN_EXE_*`.
pub fn unisono_command(own_binary: &str) -> PathBuf {
    static BUILD: Once = Once::new();
    beside_the_test("unisono").unwrap_or_else(|| {
        BUILD.call_once(|| build(["--bin=unisono".into()]));
        Path::new(own_binary).with_file_name("unisono")
    })
}

/// The implementation of [`example!`].
pub fn example(name: &str, command: &str, features: &[(&str, bool)]) -> PathBuf {
    static BUILD: Once = Once::new();
    beside_the_test(name).unwrap_or_else(|| {
        let features = features.iter().filter(|it| it.1).map(|it| format!("--features={}", it.0));
        BUILD.call_once(|| build(features.chain(["--examples".into()])));
        Path::new(command).with_file_name("examples").join(name)
    })
}

fn beside_the_test(name: impl AsRef<std::ffi::OsStr>) -> Option<PathBuf> {
    Some(env::current_exe().unwrap().with_file_name(name)).filter(|path| path.exists())
}

fn build(arguments: impl IntoIterator<Item = String>) {
    if env::var_os("TEST_PROGRAMS_ARE_BUILT").is_some() {
        return;
    }
    let mut cargo = assert_cmd::Command::new(env!("CARGO"));
    // Cargo sets these variables for a test. Build scripts that watch them would run again here,
    // and once more in the next build outside a test.
    for (name, _) in env::vars_os() {
        let starts_with = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
        if ["CARGO_MANIFEST_", "CARGO_PKG_", "OUT_DIR"].into_iter().any(starts_with) {
            cargo.env_remove(name);
        }
    }
    cargo
        .args(["build", "--package=unisono"])
        .args(arguments)
        .args((!cfg!(debug_assertions)).then_some("--release"))
        .timeout(Duration::from_secs(1200))
        .assert()
        .success();
}
