//! `cargo +nightly fuzz run checkpoint_index`
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unisono::fuzzing::checkpoint_index(bytes));
