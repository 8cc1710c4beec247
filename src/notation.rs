//! Words, sizes and times as people write them.

use std::time::Duration;

/// The longest time that is read. It stands for no limit, and cannot overflow an `Instant`.
const LONGEST_TIME: Duration = Duration::from_hours(1_000_000);

/// Strips what files of environment variables leave around a value: spaces, line ends, a byte-order
/// mark, and a pair of quotes that no shell has removed.
pub fn bare(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim();
    let unquoted = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    ['"', '\''].into_iter().find_map(unquoted).map_or(text, str::trim)
}

/// Reads a size in bytes. Units are binary, so `64M`, `64MB` and `64MiB` are the same.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new().with_binary().parse_size(bare(text)).ok();
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or("write a size such as 512, 64K or 4MiB")
}

/// Writes a size in the largest unit that keeps it exact.
pub fn show_size(bytes: usize) -> String {
    let units = [(30, "G"), (20, "M"), (10, "K")];
    match units.into_iter().find(|&(bits, _)| bytes > 0 && bytes.trailing_zeros() >= bits) {
        Some((bits, unit)) => format!("{}{unit}", bytes >> bits),
        None => bytes.to_string(),
    }
}

/// Reads a time with its unit, such as `500ms` or `2h`.
pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    // humantime would read a capital M as months.
    match humantime::parse_duration(&bare(text).to_ascii_lowercase()) {
        Ok(time) => Ok(time.min(LONGEST_TIME)),
        Err(_) => Err("write a time with its unit, such as 500ms, 30s or 2h"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_matching_pair_of_quotes_is_removed() {
        for (text, word) in [("\u{feff} \" a b \"\r\n", "a b"), ("''", ""), ("'a\"", "'a\"")] {
            assert_eq!(bare(text), word);
        }
    }

    #[test]
    fn sizes_are_binary_and_read_back() {
        for text in ["64M", "64MiB", "64 mb", "'65536k'\r", "0.0625G", "67108864"] {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        for text in ["", "-1", "1,5G", "4q", "99999e"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        for text in ["0", "1000", "1536K", "3M", "1024G"] {
            assert_eq!(show_size(parse_size(text).unwrap()), text);
        }
    }

    #[test]
    fn a_capital_m_is_a_minute_and_no_time_overflows_a_clock() {
        for text in ["2M", "2 Minutes", "120S", "1m 60s", "\"2m\"\r"] {
            assert_eq!(parse_time(text), Ok(Duration::from_secs(120)), "{text}");
        }
        assert_eq!(parse_time("500000000000y"), Ok(LONGEST_TIME));
        assert!(parse_time("30").is_err());
    }
}
