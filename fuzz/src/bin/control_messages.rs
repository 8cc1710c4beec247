//! `cargo +nightly fuzz run control_messages`
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unisono::fuzzing::control_messages(bytes));
