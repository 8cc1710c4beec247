//! `cargo +nightly fuzz run tcp_frames`
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unisono::fuzzing::tcp_frames(bytes));
