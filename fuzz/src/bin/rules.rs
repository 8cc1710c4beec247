//! `cargo +nightly fuzz run rules`
#![no_main]

use unisono::Rules;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let from_text = String::from_utf8_lossy(bytes).parse().ok();
    // Ranks compare their rules as text, so the text must say all.
    for rules in [Rules::from_file(&file).ok(), from_text].into_iter().flatten() {
        assert_eq!(rules.to_string().parse::<Rules>().unwrap(), rules);
    }
});
