//! `cargo +nightly fuzz run sizes_and_times`
#![no_main]

use std::time::Instant;

use unisono::internal::{parse_size, parse_time, show_size};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(size) = parse_size(text) {
        assert_eq!(parse_size(&show_size(size)), Ok(size));
    }
    if let Ok(time) = parse_time(text) {
        assert!(Instant::now().checked_add(time).is_some());
    }
});
